"""The cold path: checks a call in full, describes it, and has it scheduled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import Gpu
from cutjit.errors import OperandError
from cutjit.runtime import devices
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.kernel import Kernel
from cutjit.runtime.launch import checks, loading, problems, requests
from cutjit.runtime.launch.checks import Checked, Values
from cutjit.runtime.launch.matrices import read_matrix
from cutjit.runtime.launch.overlap import Footprint
from cutjit.runtime.launch.requests import Request
from cutjit.runtime.schedule.calls import Call, Task, is_foldable
from cutjit.runtime.schedule.options import Schedule

Origin = tuple[Any, ...]
"""What was called: the fields of a `Request`."""


class Decision(NamedTuple):
    groups: Sequence[Checked]
    """As they are computed, so with a batch folded if it is."""
    stored: KernelConfig
    schedule: Schedule | None
    """`None` if every result is empty."""
    is_folded: bool = False


def _check_alike(configs: Sequence[KernelConfig], groups: Sequence[Checked]) -> None:
    first = configs[0].to_dict() | {"device": groups[0].device}
    for number, (config, group) in enumerate(zip(configs, groups, strict=True)):
        this = config.to_dict() | {"device": group.device}
        for name in (name for name in first if first[name] != this.get(name)):
            raise OperandError(
                f"Group {number} has {name}={this.get(name)} and group 0 has {name}={first[name]}, but one "
                "kernel computes all groups. Make them alike, or make two calls."
            )


def _has_work(group: Checked) -> bool:
    return 0 not in (*group.out_shape, group.problem.batch)


class Description(NamedTuple):
    """A call that has passed its checks."""

    groups: Sequence[Checked]
    task: Task
    gpu: Gpu
    call: Call | None = None
    """`None` if every result is empty."""
    folded: Checked | None = None

    def decided(self, schedule: Schedule | None) -> Decision:
        if self.folded and self.call and schedule and schedule.call.shape != self.call.shape:
            return Decision([self.folded], self.task.stored, schedule, is_folded=True)
        return Decision(self.groups, self.task.stored, schedule)

    def loaded(self) -> Decision:
        """Schedules the call and loads its libraries."""
        return self.decided(loading.loaded(self.call, self.gpu) if self.call else None)

    def suits_any_m(self, values: Values) -> bool:
        """Whether it is of one product whose M shows only in the rows of A and of the result."""
        stored, checked = self.task.stored, self.groups[0]
        scales = [values.get(name) for name in ("a_global_scale", "out_global_scale")]
        return (
            self.call is not None
            and stored.operation.has_n
            and stored.grouping is None
            and stored.a_layout == "row_major"
            and len(checked.out_shape) == 2
            and not any("m" in operand.axes for operand in checked.layouts)
            and not any(isinstance(scale, torch.Tensor) and scale.numel() > 1 for scale in scales)
        )

    def at_m_of(self, values: Values) -> Description:
        """For operands that differ from its own in M alone, if it `suits_any_m`. Both M are at least 2."""
        (checked,), call = self.groups, self.call
        assert call
        m, n, k, footprints = values["a"].shape[0], call.shape.n, call.shape.k, checked.footprints
        if "a" in footprints:
            footprints = footprints | {"a": Footprint.of("a", values["a"])}
        if "out" in values:
            footprints = footprints | {"out": Footprint.of("out", values["out"], True, True)}
            footprints["out"].check_writable()
        shape, problem = Shape(m, n, k), checked.problem._replace(m=m)
        checked = checked._replace(problem=problem, shape=shape, out_shape=(m, n), footprints=footprints)
        return Description([checked], self.task, self.gpu, call._replace(shape=shape))


def describe(origin: Origin, groups: Sequence[Values], is_list: bool) -> Description:
    """Raises `OperandError`, `ConfigError` or `LaunchError` for a call that cannot be made."""
    request = Request(*origin)
    config = requests.requested_config(request)
    configs, checked = [], []
    for index, values in enumerate(groups):
        try:
            requests.check_names(config, values, is_list)
            a, b = checks.read_matrices(config, values)
            configs.append(requests.stored_config(config, values, a, b, request.pinned is not None))
            checked.append(checks.check(configs[-1], values, a, b))
        except OperandError as error:
            raise (OperandError(f"Group {index}: {error}") if is_list else error) from None
    if is_list:
        _check_alike(configs, checked)
    first = checked[0]
    gpu = devices.gpu_of(first.device.index)
    devices.check_runs_on(config.arch or gpu.arch, first.device.index)
    pinned = request.pinned.resolved if request.pinned else None
    task = requests.task_of(config, configs[0], config.arch or gpu.arch, pinned)
    if not (busy := [group for group in checked if _has_work(group)]):
        return Description(checked, task, gpu)

    folded = problems.folded(first) if is_foldable(task.stored) else None
    is_by_group = "offsets" in groups[0] and first.problem.a.global_scale.batch
    call = Call(
        task,
        *(problems.summary(busy) if is_list else (first.shape, (), first.alignments)),
        can_fold=folded is not None,
        a_global_scale=None if "a_global_scale" not in groups[0] else "by_group" if is_by_group else "other",
        has_tiled_vectors=b.are_vectors and b.is_tiled,
    )
    return Description(checked, task, gpu, call, folded)


def decide_rewriting(kernel: Kernel, x: torch.Tensor | BlockScaled, has_global_scale: bool) -> Schedule:
    """For a kernel that quantises `x`, or changes its layouts."""
    matrix = read_matrix("x", x)
    device = matrix.tensors[""].get_device()
    devices.check_runs_on(str(kernel.config.arch), device)
    call = Call(
        Task(kernel.config, (kernel.resolved,)),
        Shape(matrix.rows, 1, matrix.shape[-1], matrix.batch or 1),
        alignments={"a": 0 if matrix.layout == "column_major" else matrix.alignments[""]},
        a_global_scale="other" if has_global_scale else None,
    )
    return loading.loaded(call, devices.gpu_of(device))
