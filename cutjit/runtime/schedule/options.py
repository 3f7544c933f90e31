"""The kernels that may serve a task, and the schedule that each makes of a call."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.decoding import MOST_OPTIONAL_BYTES
from cutjit.codegen.family import Estimator, Shape
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.legality import Resolved, needs_decoding
from cutjit.runtime.kernel import Kernel
from cutjit.runtime.schedule.calls import Call, Placement
from cutjit.runtime.schedule.sequencing import steps_for
from cutjit.runtime.schedule.steps import Decode, Launch, Step, copies_us, is_encoding

_BUCKET_BITS = 6
_SMALLEST_TILE_STEP = 8
# Decoding takes memory and two more builds, so where it is a choice it must win by more than models may err.
_DECODING_HANDICAP = 1.1


def bucket(m: int) -> int:
    """The M that is estimated in place of `m`: near enough to rank alike, and one of few."""
    if m <= 2 * _SMALLEST_TILE_STEP:
        return m
    step = max(1 << max((m - 1).bit_length() - _BUCKET_BITS, 0), _SMALLEST_TILE_STEP)
    return -(-m // step) * step


def libraries_of(steps: Iterable[Step]) -> tuple[Resolved, ...]:
    """One kernel for each library that the steps launch, the last step's first."""
    return tuple(dict.fromkeys([step.kernel.library for step in steps if isinstance(step, Launch)][::-1]))


@dataclass(frozen=True)
class Schedule:
    """All that a call runs."""

    call: Call
    """As it is computed, so with its batch folded if it is."""
    resolved: Resolved
    steps: tuple[Step, ...]
    estimate_us: float

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.resolved)

    @property
    def builds(self) -> tuple[Kernel, ...]:
        return tuple(map(Kernel, libraries_of(self.steps)))

    @property
    def is_one_product(self) -> bool:
        """Whether all other steps only decode operands or quantise the result, so that a batch may fold."""
        return sum(not (isinstance(step, Decode) or is_encoding(step)) for step in self.steps) == 1

    def __str__(self) -> str:
        return "; ".join(map(str, self.steps))


class Option:
    """One kernel for one task on one GPU, with all that does not depend on the extents worked out."""

    def __init__(self, resolved: Resolved, stored: KernelConfig, gpu: Gpu) -> None:
        self.resolved = resolved
        self._stored, self._gpu = stored, gpu
        self._decodes_by_choice = bool(resolved.decoding) and not needs_decoding(stored)
        kernel_us = shortlist.estimator(resolved, gpu)
        self._kernel_us: Estimator = (
            (lambda shape: _DECODING_HANDICAP * kernel_us(shape)) if self._decodes_by_choice else kernel_us
        )
        self._steps: dict[Placement, tuple[Step, ...]] = {}
        self._estimators: dict[Placement, Estimator] = {}

    def refusal(self, shapes: Iterable[Shape]) -> str | None:
        """Why the kernel cannot compute one of the shapes."""
        if self.resolved.requested.a_layout == "indexed" and self._stored.a_layout != "indexed":
            return "it reads A through a_rows, which the call does not give"
        for shape in shapes:
            if why := shortlist.refusal(self.resolved, shape) or self._memory_refusal(shape):
                return why
        return None

    def _memory_refusal(self, shape: Shape) -> str | None:
        if not (self.resolved.decoding and self._decodes_by_choice):
            return None
        if self._stored.grouping == "list":
            return "a list is decoded only where it must be, or with decoding=separate"
        size_bytes = self.resolved.decoding.size_bytes(dataclasses.replace(shape, m=bucket(shape.m)))
        if size_bytes > MOST_OPTIONAL_BYTES:
            return (
                f"the decoded operands would take {size_bytes >> 20} MiB, and over "
                f"{MOST_OPTIONAL_BYTES >> 20} they need decoding=separate"
            )
        return None

    def steps(self, placement: Placement) -> tuple[Step, ...]:
        steps = self._steps.get(placement)
        if steps is None:
            steps = self._steps[placement] = steps_for(self.resolved, self._stored, placement)
        return steps

    def library_names(self, placement: Placement) -> list[str]:
        """They stand for the libraries where many are compared, as a string keeps its hash."""
        return [library.config_json for library in libraries_of(self.steps(placement))]

    def estimator(self, placement: Placement) -> Estimator:
        """The time of the kernel, and of the copies that it needs of operands that lie so."""
        estimator = self._estimators.get(placement)
        if estimator is None:
            estimator = self._estimators[placement] = self._with_copies(self.steps(placement))
        return estimator

    def _with_copies(self, steps: Iterable[Step]) -> Estimator:
        kernel_us, stored, gpu = self._kernel_us, self._stored, self._gpu
        copies = [step for step in steps if step.moved_bytes(stored, Shape(1, 1, 1)) is not None]
        if not copies:
            return kernel_us
        return lambda shape: kernel_us(shape) + copies_us(copies, stored, shape, gpu)

    def schedule(self, call: Call, estimate_us: float) -> Schedule:
        return Schedule(call, self.resolved, self.steps(call.placement), estimate_us)


@functools.lru_cache(maxsize=512)
def options_of(kernels: tuple[Resolved, ...], stored: KernelConfig, gpu: Gpu) -> tuple[Option, ...]:
    return tuple(Option(resolved, stored, gpu) for resolved in kernels)


@functools.lru_cache(maxsize=512)
def shortlisted(config: KernelConfig, stored: KernelConfig, gpu: Gpu) -> tuple[Option, ...]:
    return options_of(shortlist.shortlist(config), stored, gpu)


@functools.lru_cache(maxsize=4096)
def _ranked(options: tuple[Option, ...], placement: Placement, *extents: int) -> list[tuple[float, Option]]:
    """Without the views that need an extent of 1 where the shape has another."""
    shape = Shape(*extents)
    timed = [
        (option.estimator(placement)(shape), option)
        for option in options
        if not (view := option.resolved.view) or getattr(shape, view.unit_extent) == 1
    ]
    return sorted(timed, key=operator.itemgetter(0))


def _ranking(options: tuple[Option, ...], call: Call) -> list[tuple[float, Option]]:
    # Strides and addresses add copies, but never change the kernel, so that a workload foresees every call.
    shape = call.shape
    return _ranked(
        options, call.dense_placement, bucket(shape.m), shape.n, shape.k, shape.batch, shape.groups
    )


def weigh(options: tuple[Option, ...], call: Call) -> list[Schedule]:
    """The schedules of those that can compute the call, the fastest first. Ties keep their order."""
    ranking = _ranking(options, call)
    return [option.schedule(call, us) for us, option in ranking if option.refusal(call.shapes) is None]


def fastest(options: tuple[Option, ...], call: Call) -> Schedule | None:
    """The first of `weigh`."""
    for us, option in _ranking(options, call):
        if option.refusal(call.shapes) is None:
            return option.schedule(call, us)
    return None
