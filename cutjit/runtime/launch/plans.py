"""The warm path. A plan holds all that calls with one signature share, and no tensor or value of theirs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.kernel import Kernel
from cutjit.runtime.launch import binding, copies, gradients, overlap, signatures
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.launch.matrices import DTYPES
from cutjit.runtime.launch.planner import Decision, Description, Origin, decide_rewriting, describe
from cutjit.runtime.launch.running import Runner
from cutjit.runtime.launch.signatures import OUT, Arguments

MOST_PLANS = 4096
"""Beyond this the oldest are dropped. A list counts once for each of its groups."""

_READING_ERRORS = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)
# What `torch.autograd.graph.increment_version` wraps. It tells autograd that a saved tensor is spoilt.
note_writes = torch._C._increment_version


def _values(a: Any, b: Any, out: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    values = {"a": a, "b": b} if out is None else {"a": a, "b": b, "out": out}
    return values | {name: v for name, v in named.items() if v is not None} if named else values


class _Product:
    """What all plans share. A schedule of one step is bound here, and needs no `Runner`."""

    def __init__(self, decision: Decision, groups: Sequence[Values]) -> None:
        self._groups = checked = decision.groups
        self._device, self._out_dtype = checked[0].device, DTYPES.get(str(decision.stored.out_dtype))
        self._further_outputs = [operand.key for operand in checked[0].further_outputs]
        self.tracks_gradient = any(group.tracks_gradient for group in checked)
        self._slots = [signatures.slots(values) for values in groups]
        self._launch = None
        self._run: Callable[[Sequence[dict[str, Any]]], None] | None = None
        if not (schedule := decision.schedule):
            self._run = functools.partial(copies.finish_empty, decision.stored, checked)
        elif len(schedule.steps) == 1:
            launcher, self._packers = binding.bind(schedule.resolved.product, checked, self._slots)
            # Python calls a bound method faster than it calls an object.
            self._launch = launcher.__call__
        else:
            self._run = Runner(schedule, self._device.index, len(checked), decision.is_folded)

    def with_gradient_refused(self, compute: Callable[[], list[Any]], groups: Sequence[Values]) -> list[Any]:
        if "out" in groups[0] or self._further_outputs:
            gradients.refuse_out()
        if self._out_dtype:
            return gradients.refused(compute, groups)
        with torch.no_grad():  # As from `quantize`, a block-scaled result carries no gradient.
            return compute()


class Plan(_Product):
    """One product with one result, which is a tensor."""

    def __init__(self, decision: Decision, values: Values) -> None:
        super().__init__(decision, [values])
        self._out_shape = self._groups[0].out_shape
        inputs = dict(self._groups[0].footprints)
        self._out = inputs.pop("out")
        # An input's span meets the output's if the distance between their addresses is within these bounds.
        self._hazards = [
            (self._slots[0][name], -footprint.span_bytes, self._out.span_bytes, footprint)
            for name, footprint in inputs.items()
            if footprint.span_bytes and self._out.span_bytes
        ]

    def compute(self, arguments: Arguments, a: Any, b: Any, out: Any, named: Mapping[str, Any]) -> Any:
        result = out
        if out is None:
            result = torch.empty(*self._out_shape, dtype=self._out_dtype, device=self._device)
            arguments[OUT] = result.data_ptr()
        else:
            address = arguments[OUT]
            for slot, low, high, footprint in self._hazards:
                if low < arguments[slot] - address < high:
                    overlap.check_pair((address, self._out), (arguments[slot], footprint))
            note_writes((out,))
        if launch := self._launch:
            layouts, pick, pack = self._packers[0]
            arguments += layouts
            launch(pack(*pick(arguments)))
        elif self._run:
            self._run([_values(a, b, result, named)])
        return result


class ListPlan(_Product):
    """Any products, with any results."""

    def compute_all(self, arguments: Sequence[Arguments], groups: Sequence[dict[str, Any]]) -> list[Any]:
        """Adds each result, and any temporaries, to its group's values."""
        if written := ["out"] * ("out" in groups[0]) + self._further_outputs:
            overlap.check_groups(
                [
                    [(own[slots[name]], each) for name, each in group.footprints.items()]
                    for own, group, slots in zip(arguments, self._groups, self._slots, strict=True)
                ]
            )
            note_writes([values[name] for values in groups for name in written])
        if self._out_dtype and "out" not in groups[0]:
            for own, group, values in zip(arguments, self._groups, groups, strict=True):
                values["out"] = torch.empty(*group.out_shape, dtype=self._out_dtype, device=self._device)
                own[OUT] = values["out"].data_ptr()
        if self._launch:
            self._launch(b"".join([pack(own) for pack, own in zip(self._packers, arguments, strict=True)]))
        elif self._run:
            self._run(groups)
        return [values["out"] for values in groups]

    def compute(self, arguments: Arguments, a: Any, b: Any, out: Any, named: Mapping[str, Any]) -> Any:
        return self.compute_all([arguments], [_values(a, b, out, named)])[0]


class _Plans(dict[Hashable, Any]):
    """Look-ups take no lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sizes: dict[Hashable, int] = {}
        self._total = 0

    def keep(self, key: Hashable, plan: object, groups: int = 1) -> None:
        with self._lock:
            if self.setdefault(key, plan) is plan:
                self._sizes[key] = groups
                self._total += groups
            while self._total > MOST_PLANS and len(self) > 1:
                del self[oldest := next(iter(self))]
                self._total -= self._sizes.pop(oldest)

    def forget(self) -> None:
        with self._lock:
            self.clear()
            self._sizes.clear()
            self._total = 0


_plans = _Plans()


def kept(key: Hashable, make: Callable[[], Any]) -> Any:
    """The plan under a signature, which is made if there is none."""
    plan = _plans.get(key)
    if plan is None:
        _plans.keep(key, plan := make())
    return plan


def forget() -> None:
    """Drops every plan, so that later calls select again."""
    _plans.forget()


def _unreadable(origin: Origin, groups: Sequence[Values], is_list: bool, error: Exception) -> OperandError:
    """Lets the full checks say what is wrong with operands that have no signature."""
    if isinstance(error, OperandError):
        return error
    if not isinstance(error, RuntimeError):
        describe(origin, groups, is_list).loaded()
    return OperandError(f"An operand is not a plain strided tensor or a number: {error}")


def _described(origin: Origin, values: Values, key: Hashable) -> Description:
    """A layer meets many M, and is checked in full for the first alone. `key` stands for all else."""
    known: Description | None = _plans.get(key)
    if known:
        return known.at_m_of(values)
    description = describe(origin, [values], is_list=False)
    if key and description.suits_any_m(values):
        _plans.keep(key, description)
    return description


def run(name: Hashable, origin: Origin, a: Any, b: Any, out: Any, named: Mapping[str, Any]) -> Any:
    """Computes one product. `name` stands for `origin` among the plans, and is cheap to hash."""
    try:
        signature, arguments = signatures.read(name, a, b, out, named)
        plan: Plan | ListPlan | None = _plans.get(signature)
    except _READING_ERRORS as error:
        raise _unreadable(origin, [_values(a, b, out, named)], False, error) from None
    if plan is None:
        values = _values(a, b, out, named)
        decision = _described(origin, values, signatures.at_any_m(signature, a, out)).loaded()
        is_plain = decision.stored.out_dtype in DTYPES and not decision.groups[0].further_outputs
        plan = Plan(decision, values) if is_plain else ListPlan(decision, [values])
        _plans.keep(signature, plan)
    if plan.tracks_gradient and torch.is_grad_enabled():
        values = _values(a, b, out, named)
        return plan.with_gradient_refused(lambda: [plan.compute(arguments, a, b, out, named)], [values])[0]
    return plan.compute(arguments, a, b, out, named)


def run_list(name: Hashable, origin: Origin, groups: Sequence[Values]) -> list[Any]:
    """Computes a list's products, given the operands of each."""
    try:
        readings = []
        for values in groups:
            named = dict(values)
            readings.append(
                signatures.read(name, named.pop("a"), named.pop("b"), named.pop("out", None), named)
            )
        key = tuple([signature for signature, _ in readings])
        plan: ListPlan | None = _plans.get(key)
    except _READING_ERRORS as error:
        raise _unreadable(origin, groups, True, error) from None
    if plan is None:
        plan = ListPlan(describe(origin, groups, is_list=True).loaded(), groups)
        _plans.keep(key, plan, len(groups))
    arguments, own_groups = [own for _, own in readings], [dict(values) for values in groups]
    if plan.tracks_gradient and torch.is_grad_enabled():
        return plan.with_gradient_refused(lambda: plan.compute_all(arguments, own_groups), groups)
    return plan.compute_all(arguments, own_groups)


def rewriting(
    kernel: Kernel, x: torch.Tensor | BlockScaled, global_scale: Any = None, out: BlockScaled | None = None
) -> Runner:
    """What quantises `a` under `a_global_scale`, or converts it, into `out`. Its library is loaded."""
    key = (
        kernel.config_json,
        signatures.of_value(x),
        signatures.of_value(global_scale),
        signatures.of_value(out),
    )
    runner: Runner = kept(
        key, lambda: Runner(decide_rewriting(kernel, x, global_scale is not None), x.device.index)
    )
    return runner
