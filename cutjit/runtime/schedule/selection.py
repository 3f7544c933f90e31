"""`schedule`: from a call's description, a GPU and the tuned winners, to the steps that the call runs.

Calls, `select`, recording, prewarming and tuning all read its result, so none can disagree with another.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig, unchecked_replace
from cutjit.codegen.epilogue import configs
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import GPUS, Gpu, read_gpu_name, usual_gpus
from cutjit.errors import ConfigError
from cutjit.runtime import devices
from cutjit.runtime.schedule import winners
from cutjit.runtime.schedule.calls import Call, Task, is_foldable
from cutjit.runtime.schedule.calls import described as described
from cutjit.runtime.schedule.options import Option, Schedule, bucket, fastest, options_of, shortlisted, weigh
from cutjit.runtime.schedule.repertoire import repertoire


class NoKernelError(ConfigError):
    """No kernel that the task allows can compute the call's shape."""


def m_buckets(low: int, high: int) -> Iterator[int]:
    """Values of M from `low` to `high` that between them meet every untuned choice made in that range."""
    while low <= high:
        top = min(bucket(low), high)
        # Within a bucket, kernels differ only in the multiple that they need of M.
        multiples = {top - top % step - offset * step for step in (1, 8, 16) for offset in (0, 1)}
        yield from sorted(m for m in multiples if m >= low)
        low = top + 1


@functools.lru_cache(maxsize=512)
def _as_read(stored: KernelConfig) -> KernelConfig:
    """The config whose choice of a kernel this one shares.

    A quantised result is that of the very sums that the float32 one has. With a transposed A that every
    kernel needs a copy of, the choice is as with any other.
    """
    if configs.is_encoded(stored):
        return configs.without_encoder(stored)[0]
    is_copied = stored.a_layout == "column_major" and not any(
        each.requested.a_layout == "column_major" for each in shortlist.shortlist(stored)
    )
    return unchecked_replace(stored, a_layout="row_major") if is_copied else stored


def _untuned(call: Call, gpu: Gpu) -> Iterator[tuple[Option, ...]]:
    """The kernels to weigh: the layer's repertoire, and in case none of those will do, the shortlist."""
    stored, shape = call.task.stored, call.shape
    if stored.operation.has_n:
        yield repertoire(stored, shape.n, shape.k, shape.batch, shape.groups, gpu)
    yield shortlisted(stored, stored, gpu)


def _borrowed(twins: Sequence[Schedule], stored: KernelConfig, gpu: Gpu) -> tuple[Option, ...]:
    """The kernels of schedules for `_as_read(stored)`, as those of `stored`."""
    encoder = shortlist.shortlist(stored)[0].encoder
    return options_of(tuple(replace(twin.resolved, encoder=encoder) for twin in twins), stored, gpu)


def _best(call: Call, gpu: Gpu, tuned_by: winners.Winners) -> Schedule | None:
    stored, allowed = call.task
    if allowed is not None:
        return fastest(options_of(allowed, stored, gpu), call)
    tuned = None if configs.is_encoded(stored) else tuned_by.find(stored, call.shape, gpu)
    if tuned and (winner := fastest(shortlisted(tuned, stored, gpu), call)):
        return winner
    if (as_read := _as_read(stored)) != stored:
        twin = _best(Call(Task(as_read), call.shape, call.listed), gpu, tuned_by)
        return twin and fastest(_borrowed([twin], stored, gpu), call)
    for options in _untuned(call, gpu):
        if best := fastest(options, call):
            return best
    return None


def schedule(call: Call, gpu: Gpu, tuned_by: winners.Winners) -> Schedule:
    """The tuned or else the fastest way to compute a call. Raises `NoKernelError` if there is none."""
    if call.can_fold and (folded := _best(call.folded(), gpu, tuned_by)) and folded.is_one_product:
        return folded
    if best := _best(call, gpu, tuned_by):
        return best
    stored, allowed = call.task
    options = options_of(allowed or shortlist.shortlist(stored), stored, gpu)
    # A plain kernel's reason says more than that of a gemv, which only ever takes one row.
    likeliest = min(options, key=lambda option: option.resolved.view is not None)
    raise NoKernelError(
        f"The {likeliest.resolved.family.name} kernel for op={stored.op} on {stored.arch} cannot compute "
        f"this shape, and the config allows no other that can: {likeliest.refusal(call.shapes)}."
    )


def task_of(config: KernelConfig, gpu: Gpu) -> Task:
    """For a config whose layouts say how the operands are stored, and whose other fields are fixed."""
    return Task(described(config if config.arch else unchecked_replace(config, arch=gpu.arch)))


def choose(config: KernelConfig, shape: Shape, gpu: Gpu, tuned_by: winners.Winners | None = None) -> Schedule:
    """The schedule of a call with contiguous operands."""
    return schedule(Call(task_of(config, gpu), shape), gpu, tuned_by or winners.current())


def calls_of(task: Task, rows: range, layer: Shape, gpu: Gpu, tuned_by: winners.Winners) -> Iterator[Call]:
    """Calls that between them launch all that any call with M in `rows` can, whatever its strides."""
    alike = {task.stored, _as_read(task.stored), _as_read(_as_read(task.stored))}
    edges = {m for each in alike for m in tuned_by.m_edges(each, layer, gpu)}
    for first, end in itertools.pairwise(sorted({rows.start, rows.stop, *(m for m in edges if m in rows)})):
        yield from (Call(task, replace(layer, m=m)) for m in m_buckets(first, end - 1))
    if layer.batch > 1 and is_foldable(task.stored):
        folded_rows = range(rows[0] * layer.batch, rows[-1] * layer.batch + 1)
        for call in calls_of(task, folded_rows, replace(layer, batch=1), gpu, tuned_by):
            if _best(call, gpu, tuned_by):
                yield call


def rank(config: KernelConfig, shape: Shape, gpu: Gpu) -> list[Schedule]:
    """The schedules that are weighed for contiguous operands if nothing is tuned, the fastest first."""
    call = Call(task_of(config, gpu), shape)
    if configs.is_encoded(stored := call.task.stored):
        return weigh(_borrowed(rank(_as_read(stored), shape, gpu), stored, gpu), call)
    return next(filter(None, (weigh(options, call) for options in _untuned(call, gpu))), [])


def refusals(config: KernelConfig, shape: Shape, gpu: Gpu) -> list[tuple[KernelConfig, str]]:
    """The shortlisted kernels that cannot compute a shape, and why."""
    stored = task_of(config, gpu).stored
    reasons = ((each.resolved, each.refusal((shape,))) for each in shortlisted(stored, stored, gpu))
    return [(resolved.requested, why) for resolved, why in reasons if why]


def target_gpu(config: KernelConfig, gpu: Gpu | str | None) -> Gpu:
    if gpu is None:
        return usual_gpus(config.arch)[0] if config.arch else devices.current_gpu()
    model = gpu if isinstance(gpu, Gpu) else GPUS[read_gpu_name("gpu", gpu)]
    if config.arch not in (None, model.arch):
        raise ConfigError(f"gpu={model.name} is {model.arch}, not arch={config.arch}. Leave one of them out.")
    return model
