"""Which shapes a manifest has tuned, and which kernels are timed on each. Needs no torch."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutjit.codegen import shortlist, spelling
from cutjit.codegen.config import STEP_FIELDS, KernelConfig
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.legality import Resolved, completions
from cutjit.deploy.tuning.candidates import Candidates, Wanted, check_count, every_value, read_candidates
from cutjit.errors import ConfigError
from cutjit.manifests.manifest import Manifest, ManifestSource, errors_at, read_manifest
from cutjit.runtime.kernel import Kernel, LayerKernels
from cutjit.runtime.schedule import experts, selection
from cutjit.runtime.schedule.calls import Call, Task
from cutjit.runtime.schedule.options import Schedule, options_of, weigh
from cutjit.runtime.schedule.winners import Winners, settings_of, with_settings


@dataclass(frozen=True)
class Contest:
    """Kernels to time on one shape. The result will stand for M from `first_m` up to the shape's."""

    request: KernelConfig
    first_m: int
    shape: Shape
    group_rows: tuple[int, ...]
    candidates: tuple[Schedule, ...]
    """The first is what selection chooses untuned."""
    unselectable: frozenset[Kernel]
    """Those that no winner's settings lead to."""
    refused: tuple[tuple[KernelConfig, str], ...]

    @property
    def builds(self) -> list[Kernel]:
        return [kernel for candidate in self.candidates for kernel in candidate.builds]


def _stretches(span: range) -> Iterator[tuple[int, int]]:
    """Cuts a range of M after each power of two."""
    first = span.start
    while first < span.stop:
        last = min(1 << (first - 1).bit_length(), span[-1])
        yield first, last
        first = last + 1


def _promising(request: KernelConfig, shape: Shape, gpu: Gpu) -> Iterator[KernelConfig]:
    """The best of the shortlist and the best of all legal configs, in turn.

    The shortlist is varied, where the model's favourites among all configs tend to be near twins.
    """
    legal: dict[Resolved, None] = {}
    for resolved in shortlist.shortlist(request):
        # Each family sweeps in its own layouts and steps, with whatever the request has fixed.
        own = settings_of(resolved.requested, KernelConfig()).to_dict()
        opened = dict.fromkeys(own.keys() - STEP_FIELDS)
        fixed = settings_of(request, KernelConfig()).to_dict()
        legal |= dict.fromkeys(_sweep(resolved.requested.replace(**opened | fixed)))
    ranking = weigh(options_of(tuple(legal), request, gpu), Call(Task(request), shape))
    for pair in itertools.zip_longest(selection.rank(request, shape, gpu), ranking):
        yield from (settings_of(each.resolved.requested, request) for each in pair if each)


@functools.lru_cache(maxsize=16)
def _sweep(config: KernelConfig) -> tuple[Resolved, ...]:
    return tuple(completions(config))


def _joined(candidate: KernelConfig, request: KernelConfig) -> KernelConfig:
    """The request with a candidate's settings and flags. Its other fields, layouts aside, must agree."""
    settings = settings_of(candidate, request)
    for name in candidate.to_dict().keys() - {*settings.to_dict(), *shortlist.LAYOUT_FIELDS, "nvcc_flags"}:
        value, requested = getattr(candidate, name), getattr(request, name)
        if (value or None) != requested:
            raise ConfigError(
                f"A candidate has {name}={spelling.shown(value)}, but the workload has "
                f"{spelling.shown(requested)}. Candidates may differ only in how they compute."
            )
    return with_settings(request, settings).replace(nvcc_flags=candidate.nvcc_flags or request.nvcc_flags)


class _Entries:
    """The candidates for one shape, each once, in the order in which they are named."""

    def __init__(self, request: KernelConfig, shape: Shape, gpu: Gpu) -> None:
        self._request, self._shape, self._gpu = request, shape, gpu
        default = self._untuned(request)
        self.accepted = {default.kernel: default}
        self.refused: dict[KernelConfig, str] = {}

    def _schedule(self, task: Task) -> Schedule:
        """Raises `ConfigError` with the reason, if no kernel of the task computes the shape."""
        return selection.schedule(Call(task, self._shape), self._gpu, Winners.none())

    def _untuned(self, config: KernelConfig) -> Schedule:
        return self._schedule(selection.task_of(config, self._gpu))

    def _add(self, config: KernelConfig, pinned: Kernel | None = None) -> None:
        try:
            task = Task(self._request, (pinned.resolved,)) if pinned else selection.task_of(config, self._gpu)
            schedule = self._schedule(task)
        except ConfigError as error:
            self.refused[config] = str(error)
        else:
            self.accepted.setdefault(schedule.kernel, schedule)

    def add(self, candidate: Kernel | Wanted) -> None:
        config = _joined(candidate.config, self._request)
        if isinstance(candidate, Kernel):
            return self._add(candidate.config, candidate)
        try:
            configs = every_value(config, candidate.swept, self._shape) if candidate.swept else [config]
        except ConfigError as error:
            configs, self.refused[config] = [], str(error)
        if candidate.swept:
            check_count(len(self.accepted) - 1 + len(configs))
        for each in configs:
            self._add(each)
        return None

    def fill_to(self, count: int) -> None:
        for settings in _promising(self._request, self._shape, self._gpu) if count > 1 else ():
            self._add(with_settings(self._request, settings))
            if len(self.accepted) == count:
                break
        self.refused.clear()

    def is_selectable(self, kernel: Kernel) -> bool:
        """Whether a call would launch this very kernel if its settings won."""
        config = with_settings(self._request, settings_of(kernel.config, self._request))
        try:
            return self._untuned(config).kernel == kernel
        except ConfigError:
            return False


def _contest(
    request: KernelConfig,
    first_m: int,
    shape: Shape,
    group_rows: tuple[int, ...],
    gpu: Gpu,
    wanted: int | Sequence[Kernel | Wanted],
) -> Contest:
    entries = _Entries(request, shape, gpu)
    if isinstance(wanted, int):
        entries.fill_to(wanted)
    else:
        for candidate in wanted:
            entries.add(candidate)
    unselectable = frozenset(itertools.filterfalse(entries.is_selectable, entries.accepted))
    accepted, refused = tuple(entries.accepted.values()), tuple(entries.refused.items())
    return Contest(request, first_m, shape, group_rows, accepted, unselectable, refused)


def _as_select_reads(entry: Any) -> Any:
    """In a manifest, a list beside `groups` is of totals. To `select`, one M for each group is theirs."""
    rows = entry.get("m") if isinstance(entry, Mapping) else None
    if (
        not isinstance(rows, list | tuple)
        or "top_k" in entry
        or any(isinstance(each, str | range) for each in rows)
    ):
        return entry
    return {**entry, "groups": None} if 1 < len(rows) == entry.get("groups") else entry


def read_workloads(source: ManifestSource) -> Manifest:
    """`read_manifest`, except that a program's own entry means what the same keywords mean to `select`."""
    if isinstance(source, Iterable) and not isinstance(source, str | os.PathLike | Mapping):
        return read_manifest(map(_as_select_reads, source))
    return read_manifest(_as_select_reads(source))


def _products(
    config: KernelConfig, first_m: int, shape: Shape, gpu: Gpu
) -> Iterator[tuple[KernelConfig, int, Shape]]:
    """The request, the least M and the shape of each product that calls with M up to the shape's make."""
    if not isinstance(shape, LayerShape):
        yield selection.described(config), first_m, shape
        return
    for tokens in (first_m, shape.m):
        for each in experts.ranking(config, replace(shape, m=tokens), gpu, Winners.none())[0].products:
            yield (
                each.call.task.stored,
                first_m * shape.top_k,
                replace(each.call.shape, m=shape.m * shape.top_k),
            )


def _computes(kernel: Kernel, request: KernelConfig) -> bool:
    try:
        _joined(kernel.config, request)
    except ConfigError:
        return False
    return True


def _among_products(
    wanted: Sequence[Kernel | Wanted], requests: Iterable[KernelConfig]
) -> dict[KernelConfig, list[Kernel | Wanted]]:
    """A layer's candidates: settings are tried on each product, and a kernel on those that it computes."""
    shares: dict[KernelConfig, list[Kernel | Wanted]] = {request: [] for request in requests}
    for given in wanted:
        for each in given.products if isinstance(given, LayerKernels) else (given,):
            own = [request for request in shares if isinstance(each, Wanted) or _computes(each, request)]
            if not own:
                raise ConfigError(
                    f"The candidate {each} computes no product of the layer at these extents. "
                    "cutjit.select gives kernels that do."
                )
            if isinstance(each, Wanted) and each.config.operation.is_layer:
                each = each._replace(config=each.config.replace(op=None))
            for request in own:
                shares[request].append(each)
    return shares


def plan(manifest: Manifest, gpu: Gpu, candidates: Candidates = None) -> list[Contest]:
    """The contests for a manifest's matrix workloads that run on `gpu`. Raises `ConfigError`."""
    wanted = read_candidates(candidates)
    contests: dict[tuple[KernelConfig, int, Shape, tuple[int, ...]], Contest] = {}
    for workload in manifest.workloads:
        if workload.config.arch not in (None, gpu.arch) or not workload.config.operation.multiplies:
            continue
        with errors_at(workload.place):
            config = workload.config.replace(arch=gpu.arch)
            products = dict.fromkeys(
                product
                for first_m, last_m in itertools.chain(*map(_stretches, workload.shapes.m))
                for shape in workload.shapes.with_rows([last_m])
                for product in _products(config, first_m, shape, gpu)
            )
            shares: dict[KernelConfig, list[Kernel | Wanted]] = {}
            if config.operation.is_layer and not isinstance(wanted, int):
                shares = _among_products(wanted, (request for request, _, _ in products))
            for product in products:
                problem = (*product, workload.shapes.group_rows)
                contests[problem] = _contest(*problem, gpu, shares.get(product[0], wanted))
    if not contests:
        raise ConfigError(
            f"There is nothing to tune: no [[workload]] entry is a matrix product for {gpu.arch}, this "
            "GPU's target. A workload has extents, such as m = 128, n = 7168 and k = 2048."
        )
    return list(contests.values())
