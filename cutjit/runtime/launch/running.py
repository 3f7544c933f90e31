"""Runs a schedule's steps, one after the other, on each group's values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cutjit.codegen.config import KernelConfig, unchecked_replace
from cutjit.codegen.operands import INDICES, UP
from cutjit.runtime import abi
from cutjit.runtime.launch import binding, checks, copies, problems, signatures
from cutjit.runtime.launch.checks import Checked
from cutjit.runtime.launch.launcher import Launcher
from cutjit.runtime.launch.rewriting import Decoder, Rewriting
from cutjit.runtime.schedule import steps
from cutjit.runtime.schedule.options import Schedule
from cutjit.runtime.tensors.layouts import byte_strides

Groups = Sequence[dict[str, Any]]


class _Multiplying:
    """Binds the product to the first operands that it meets, which earlier steps have made to suit it."""

    def __init__(self, step: steps.Multiply, config: KernelConfig, is_folded: bool = False) -> None:
        self._step, self._config, self._is_folded = step, config, is_folded
        names = ["a", "b", "offsets", *(operand.key for operand in config.operands)]
        names += INDICES * config.is_routed
        names += [UP] * config.takes_up + ["a_global_scale"] * bool(step.kernel.config.quantize_a)
        self._held = {name: step.replaced.get(name, name) for name in names} | {"out": step.target}
        self._bound: tuple[Launcher, list[binding.Packer]] | None = None
        self._unbound: list[Checked] = []

    def _given(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, held in self._held.items() if (value := values.get(held)) is not None}

    def _checked(self, values: dict[str, Any]) -> Checked:
        given = self._given(values)
        checked = checks.check(self._config, given, *checks.read_matrices(self._config, given))
        computed = problems.folded(checked) if self._is_folded else checked
        assert computed, "the call's own operands could be folded"
        return computed

    def _read(self, values: dict[str, Any]) -> signatures.Arguments:
        named = self._given(values)
        return signatures.read(None, named.pop("a"), named.pop("b"), named.pop("out"), named)[1]

    def __call__(self, groups: Groups) -> None:
        if self._step.target not in groups[0]:
            self._unbound = self._unbound or [self._checked(values) for values in groups]
            for values, group in zip(groups, self._unbound, strict=True):
                values[self._step.target] = copies.aligned_empty(group.out_shape, torch.float32, group.device)
        if self._bound is None:
            slots = [signatures.slots(self._given(values)) for values in groups]
            self._bound = binding.bind(self._step.kernel, [self._checked(values) for values in groups], slots)
        launch, packers = self._bound
        launch(b"".join([pack(self._read(values)) for pack, values in zip(packers, groups, strict=True)]))


class _Finishing(_Multiplying):
    """The operands are checked as the call's own, and the kernel reads sums in place of A and B."""

    def __init__(self, step: steps.Finish, stored: KernelConfig) -> None:
        own = step.kernel.config
        super().__init__(step, unchecked_replace(stored, out_dtype=own.out_dtype, dtypes=own.dtypes))
        self._held |= {"a": "a", "b": "b"} | ({UP: UP} if stored.takes_up else {})
        self._sums = step.source, step.replaced.get("b", step.source)

    def _checked(self, values: dict[str, Any]) -> Checked:
        checked, sums = super()._checked(values), values[self._sums[0]]
        matrix = sums if self._config.operation.has_n else sums.unsqueeze(-1)
        strides = abi.OperandStrides(abi.Strides(*byte_strides(matrix)))
        return checked._replace(problem=checked.problem._replace(a=strides, b=strides), up=None, indices=None)

    def _read(self, values: dict[str, Any]) -> signatures.Arguments:
        return super()._read(values | {"a": values[self._sums[0]], "b": values[self._sums[1]]})


def _launching(step: steps.Multiply, stored: KernelConfig, is_folded: bool) -> _Multiplying:
    return (
        _Finishing(step, stored)
        if isinstance(step, steps.Finish)
        else _Multiplying(step, step.kernel.requested, is_folded)
    )


def _computing(step: steps.Step, device: int) -> Callable[[dict[str, Any]], Any]:
    match step:
        case steps.Quantize():
            return Rewriting(step, device).quantize
        case steps.FindScale():
            return Rewriting(step, device).find_scale
        case steps.Convert():
            return Rewriting(step, device).convert
        case steps.Decode():
            return Decoder(step, device)
    return functools.partial(copies.run, step)


def _for_each_group(step: steps.Step, device: int, count: int) -> Callable[[Groups], None]:
    functions = [_computing(step, device) for _ in range(count)]

    def run(groups: Groups) -> None:
        for compute, values in zip(functions, groups, strict=True):
            values[step.target] = compute(values)

    return run


class Runner:
    """It holds no tensor: each call's temporaries go in that call's values."""

    def __init__(self, schedule: Schedule, device: int, groups: int = 1, is_folded: bool = False) -> None:
        stored = schedule.call.task.stored
        self._splits_vectors = stored.operation.has_vectors and not schedule.call.has_tiled_vectors
        self._steps = [
            _launching(step, stored, is_folded)
            if isinstance(step, steps.Multiply)
            else _for_each_group(step, device, groups)
            for step in schedule.steps
        ]

    def __call__(self, groups: Groups) -> None:
        if self._splits_vectors and (b := groups[0]["b"]).ndim == 2 and len(b) != 1:
            groups[0]["b"] = copies.as_matrices(b)
        for run in self._steps:
            run(groups)
