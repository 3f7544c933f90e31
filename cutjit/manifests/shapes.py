"""The extents that a manifest's workload covers: numbers, lists and, for `m`, ranges."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.spelling import quoted, whole_number
from cutjit.errors import ConfigError

EXTENTS = ("m", "n", "k", "batch", "groups", "top_k")
MAX_EXTENT = 2**31 - 1

_RANGE_MARK = re.compile(r"\.\.=?|-|\u2013")


def listed(value: Any) -> list[Any]:
    """A list's items, or a lone value as the only item."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _span(name: str, value: Any) -> range:
    ends = _RANGE_MARK.split(value, maxsplit=1) if isinstance(value, str) else [value]
    if isinstance(value, range) and value.step == 1:
        ends = [value.start, value.stop - 1]
    numbers = [whole_number(name, end) for end in ends]
    first, last = numbers[0], numbers[-1]
    if first is None or last is None or (len(ends) > 1 and name != "m"):
        forms = 'a range such as "1..4096", ' * (name == "m")
        raise ConfigError(
            f"{name}={quoted(value)} is not a whole number, {forms}or a list such as [64, 128]."
        )
    least = 0 if name == "k" or (name == "m" and last > 0) else 1
    if not (least <= first <= MAX_EXTENT and least <= last <= MAX_EXTENT):
        raise ConfigError(f"{name}={quoted(value)} is not between 1 and {MAX_EXTENT}.")
    if first > last:
        raise ConfigError(f'{name}={quoted(value)} runs backwards; write "{last}..{first}".')
    # A call with no rows launches nothing.
    return range(max(first, name == "m"), last + 1)


def merged(spans: Iterable[range]) -> tuple[range, ...]:
    """The same numbers in ascending order, as few ranges as possible."""
    result: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if result and span.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, span.stop))
        else:
            result.append(span)
    return tuple(result)


def _spans(name: str, value: Any) -> tuple[range, ...]:
    if not listed(value):
        raise ConfigError(f"{name} is an empty list; give it at least one number.")
    return merged(_span(name, item) for item in listed(value))


def summed_up(group_rows: Sequence[int], grouping: str | None) -> tuple[int, int]:
    """The M and the groups by which a call with these rows is scheduled. A list leaves out its empty ones."""
    groups = sum(map(bool, group_rows)) if grouping == "list" else len(group_rows)
    return sum(group_rows), max(groups, 1)


def _group_rows(given: Mapping[str, Any]) -> tuple[int, ...]:
    rows = [whole_number("m", each) for each in given["m"]]
    if any(each is None or each < 0 for each in rows) or not any(rows):
        raise ConfigError(
            f"m={quoted(given['m'])} is not each group's own M: whole numbers, of which some may be 0. "
            "For a list of totals, give groups."
        )
    if given.get("batch", 1) != 1:
        raise ConfigError("batch does not go with each group's own M. List every batch as a group.")
    return tuple(each or 0 for each in rows)


def _written(values: list[int | str]) -> Any:
    return values[0] if len(values) == 1 else values


@dataclass(frozen=True)
class ShapeSet:
    """Every combination of these extents."""

    m: tuple[range, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]
    batch: tuple[int, ...] = (1,)
    groups: tuple[int, ...] = (1,)
    top_k: tuple[int, ...] = ()
    """Only an expert layer has any."""
    group_rows: tuple[int, ...] = ()
    """Each group's own M, if they were given. Only a measurement depends on more than their sum and count."""

    @classmethod
    def read(cls, config: KernelConfig, given: Mapping[str, Any]) -> ShapeSet:
        """Reads the extents of a workload. Raises `ConfigError`."""
        op, has_n, is_grouped = config.op, config.operation.has_n, bool(config.operation.groupings)
        group_rows: tuple[int, ...] = ()
        is_layer = config.operation.is_layer
        if is_grouped and not is_layer and "groups" not in given and isinstance(given.get("m"), list | tuple):
            group_rows = _group_rows(given)
            m, groups = summed_up(group_rows, config.grouping)
            given = {**given, "m": m, "groups": groups}
        required = ["m", *["n"] * has_n, "k", *["groups"] * is_grouped, *["top_k"] * is_layer]
        if missing := [name for name in required if name not in given]:
            raise ConfigError(f"A workload of op={op} needs {' and '.join(missing)}.")
        others = {
            name: tuple(itertools.chain(*_spans(name, given.get(name, 1)))) for name in EXTENTS if name != "m"
        }
        if not has_n and others["n"] != (1,):
            raise ConfigError(f"op={op} has no n: its matrix is m by k.")
        if not is_grouped and others["groups"] != (1,):
            raise ConfigError(f"op={op} has no groups; use batch, or op=grouped_gemm.")
        if is_layer and (others["batch"] != (1,) or 0 in (*others["n"], *others["k"], *others["top_k"])):
            raise ConfigError(f"op={op} has no batch, and its n, k and top_k are at least 1.")
        if not is_layer and others.pop("top_k") != (1,):
            raise ConfigError(f"op={op} has no top_k; that is for op=moe.")
        return cls(_spans("m", given["m"]), **others, group_rows=group_rows)

    def to_dict(self) -> dict[str, Any]:
        """The extents as a manifest holds them."""
        rows: list[int | str] = [span[0] if len(span) == 1 else f"{span[0]}..{span[-1]}" for span in self.m]
        others = {name: list(getattr(self, name)) for name in EXTENTS if name != "m"}
        if self.group_rows:
            del others["groups"]
        return {"m": list(self.group_rows) or _written(rows)} | {
            name: _written(values) for name, values in others.items() if values
        }

    @property
    def combinations(self) -> int:
        """How many shapes there are, counting each range as one."""
        return math.prod(len(getattr(self, name)) or 1 for name in EXTENTS)

    def with_rows(self, rows: Iterable[int]) -> Iterator[Shape]:
        """The shapes whose `m` is one of `rows`."""
        extents = (rows, self.n, self.k, self.batch, self.groups)
        if self.top_k:
            return itertools.starmap(LayerShape, itertools.product(*extents, self.top_k))
        return itertools.starmap(Shape, itertools.product(*extents))
