"""What a user asks to have tried: a count, kernels, or partial configs in which a field may be `all`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cutjit.codegen import shortlist, spelling
from cutjit.codegen.config import HOW_FIELDS, STEP_FIELDS, KernelConfig, as_config, unchecked_replace
from cutjit.codegen.family import Family, Shape
from cutjit.codegen.legality import completions
from cutjit.codegen.lowering import View
from cutjit.errors import ConfigError
from cutjit.runtime.kernel import Kernel, KernelLike

Candidates = int | KernelLike | Iterable[KernelLike]

DEFAULT_COUNT = 8
MAX_COMBINATIONS = 1024
"""That repeated values and `all` may stand for. Each is a build."""


class Wanted(NamedTuple):
    config: KernelConfig
    swept: tuple[str, ...] = ()
    """The fields that are to take every legal value."""


def _wanted(candidate: KernelLike) -> Kernel | Wanted:
    if isinstance(candidate, Kernel):
        return candidate
    if not isinstance(candidate, Mapping):
        return Wanted(as_config(candidate))
    swept = tuple(name for name in HOW_FIELDS if str(candidate.get(name)).strip().lower() == "all")
    return Wanted(as_config({**candidate, **dict.fromkeys(swept)}), swept)


def read_candidates(candidates: Candidates) -> int | list[Kernel | Wanted]:
    """Raises `ConfigError`."""
    if candidates is None:
        return DEFAULT_COUNT
    each = [candidates] if isinstance(candidates, Mapping | KernelConfig | Kernel) else candidates
    if isinstance(each, str) or not isinstance(each, Iterable):
        return spelling.count("candidates", each)
    return [_wanted(candidate) for candidate in each]


def check_count(count: int) -> None:
    if count > MAX_COMBINATIONS:
        raise ConfigError(
            f"The sweep has over {MAX_COMBINATIONS} combinations, each of which is a build. "
            "Give fewer values, or name some in place of `all`."
        )


def combinations(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """A candidate for each way to take one value of every field."""
    check_count(math.prod(map(len, values.values())))
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _legal(config: KernelConfig, swept: Sequence[str], shape: Shape) -> Iterator[KernelConfig]:
    """Each family sweeps in the layouts that it reads, fused if it can be, through each view that fits."""
    starts: dict[tuple[Family, KernelConfig, View | None], dict[str, Any]] = {}
    for resolved in shortlist.shortlist(config):
        view = resolved.view
        if not view or getattr(shape, view.unit_extent) == 1:
            given = view.lower(config) if view else config
            fixed = {name: getattr(given, name) for name in HOW_FIELDS if name not in STEP_FIELDS}
            steps = {name: getattr(resolved.requested, name) or getattr(config, name) for name in STEP_FIELDS}
            starts[resolved.family, resolved.config.replace(**fixed), view] = steps
    for (family, start, view), steps in starts.items():
        # What is legal for the other fields depends on these two.
        for each in completions(start, ("schedule", "tile_scheduler", *swept)):
            if each.family is family:
                yield unchecked_replace(view.lift(each.config) if view else each.config, **steps)


def every_value(config: KernelConfig, swept: Sequence[str], shape: Shape) -> list[KernelConfig]:
    """`config` with each legal combination of the `swept` fields. Raises `ConfigError` if it is refused."""
    for field in (name for name in STEP_FIELDS if name in swept):
        others, found, refusals = [name for name in swept if name != field], [], []
        for way in STEP_FIELDS[field]:
            try:
                found += every_value(config.replace(**{field: way}), others, shape)
            except ConfigError as error:  # The other ways are still worth a try.
                refusals.append(error)
        if not found:
            raise refusals[-1]
        return found
    names = (*swept, *STEP_FIELDS)
    values: dict[tuple[Any, ...], None] = {}
    for legal in _legal(config, swept, shape):
        values[tuple(getattr(legal, name) for name in names)] = None
        if len(values) > MAX_COMBINATIONS:
            break
    for place, name in enumerate(swept):
        if all(each[place] is None for each in values):
            raise ConfigError(f"{name}=all is refused: the field applies to no kernel of this candidate.")
    return [config.replace(**dict(zip(names, each, strict=True))) for each in values]
