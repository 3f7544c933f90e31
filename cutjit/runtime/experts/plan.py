"""An expert layer on a GPU: describes its products, has them scheduled, and runs the steps."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch

from cutjit import settings
from cutjit.codegen.config import KernelConfig, as_config, unchecked_replace
from cutjit.codegen.epilogue import operands_of
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.operands import UP
from cutjit.errors import CacheMissError, ConfigError, OperandError
from cutjit.runtime import builds, record
from cutjit.runtime.experts import router
from cutjit.runtime.experts.checks import GLOBAL_SCALES, SECOND_OF_PAIR, Layer, halves
from cutjit.runtime.kernel import Kernel, KernelLike
from cutjit.runtime.launch import loading, planner, plans, signatures
from cutjit.runtime.launch.checks import Absent, Values
from cutjit.runtime.launch.matrices import DTYPES
from cutjit.runtime.launch.requests import Request
from cutjit.runtime.schedule import experts, selection, winners
from cutjit.runtime.schedule.experts import LayerSchedule

_log = logging.getLogger("cutjit")

_NO_BIASES = (Absent(), Absent())
_BIASES = ("operands[gate_bias]", "operands[up_bias]")
_PRODUCTS = (
    "The first product, of x (a) and gate_up (b)",
    "The second product, of the activations (a) and down (b)",
)

Descriptions = tuple[planner.Description, planner.Description]


def _given(named: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if value is not None}


def _by_expert(scale: Any) -> Any:
    """As a column, which a product cannot take for a scale of each row."""
    return scale.reshape(-1, 1) if isinstance(scale, torch.Tensor) else scale


def _keywords(
    config: KernelConfig, values: Values, order: Sequence[torch.Tensor]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of each product. `order` is what the sort gives, or nothing."""
    second: dict[str, Any]
    if order:
        second = {"offsets": order[0]}
        first = second | {"a_rows": order[1]}
    else:
        first = second = {name: values.get(name) for name in ("expert_ids", "expert_map")}
    biases = halves(values["gate_up_bias"], config.gating) if "gate_up_bias" in values else _NO_BIASES
    used = {each.key for each in operands_of(experts.product_fields(config)[0]["epilogue"])}
    first = first | {name: bias for name, bias in zip(_BIASES, biases, strict=True) if name in used}
    first |= {UP: values.get(SECOND_OF_PAIR), "a_global_scale": _by_expert(values.get(GLOBAL_SCALES[0]))}
    return _given(first), _given(second | {"a_global_scale": _by_expert(values.get(GLOBAL_SCALES[1]))})


def _product_values(layer: Layer, values: Values, grouping: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """With temporaries that lie as a call's will."""
    shape, slots = layer.shape, layer.shape.m * layer.shape.top_k
    indices = torch.empty(shape.groups + slots, dtype=torch.int32, device=layer.device)
    order = indices.split_with_sizes([shape.groups, slots]) if grouping == "offsets" else ()
    first, second = _keywords(layer.config, values, order)
    dtype = DTYPES[experts.product_fields(layer.config)[0]["out_dtype"]]
    activations = torch.empty(slots, shape.n, dtype=dtype, device=layer.device)
    return {"a": values["x"], "b": values["gate_up"], **first}, {
        "a": activations,
        "b": values["down"],
        **second,
    }


def _describe(layer: Layer, configs: Sequence[KernelLike], operands: Sequence[Values]) -> Descriptions:
    described = []
    for name, fields, config, own in zip(
        _PRODUCTS, experts.product_fields(layer.config), configs, operands, strict=True
    ):
        try:
            # False, unlike None, is at odds with a config that would quantise.
            request = Request(config=config, **fields)._replace(quantize_a=fields["quantize_a"] or False)
            described.append(planner.describe(request, [own], is_list=False))
        except (OperandError, ConfigError) as error:
            raise type(error)(f"{name}: {error}") from None
    return described[0], described[1]


def _fixed_grouping(configs: Sequence[KernelLike]) -> str | None:
    named = ((each.config if isinstance(each, Kernel) else as_config(each)).grouping for each in configs)
    return next(filter(None, named), None)


def _record(layer: Layer, chosen: LayerSchedule, gpu: Gpu) -> None:
    foreseen: tuple[Kernel, ...] = ()
    if all(loading.is_open(each.call) for each in chosen.products):
        # A workload's weights are stored alike, so those that are not may have other kernels, or none.
        with contextlib.suppress(ConfigError):
            foreseen = experts.ranking(layer.config, layer.shape, gpu, winners.current())[0].builds
            record.note_workload(layer.config, layer.shape, gpu)
    for kernel in (kernel for kernel in chosen.builds if kernel not in foreseen):
        record.note_kernel(kernel.config, kernel.own_source)


def _loaded(ranking: Sequence[LayerSchedule], gpu: Gpu) -> LayerSchedule:
    """The first or, if that lacks a library, the first whose products have kernels that are present."""
    try:
        builds.load_all(ranking[0].builds)
    except CacheMissError:
        Kernel(ranking[0].router).load()
        for way in ranking:
            with contextlib.suppress(CacheMissError):
                first, second = (loading.or_present(each, each.call, gpu) for each in way.products)
                return dataclasses.replace(way, products=(first, second))
        raise
    return ranking[0]


class GpuPlan:
    """All that calls with one signature share, and no tensor of theirs."""

    def __init__(self, layer: Layer, configs: Sequence[KernelLike], values: Values) -> None:
        values = {**values, **router.readable(values)}
        usual, *others = experts.groupings(layer.shape, _fixed_grouping(configs))
        operands = {each: _product_values(layer, values, each) for each in (usual, *others)}
        ways = {usual: _describe(layer, configs, operands[usual])}
        for grouping in others:
            with contextlib.suppress(ConfigError, OperandError):
                ways[grouping] = _describe(layer, configs, operands[grouping])
        some = ways[usual][0]
        layer = dataclasses.replace(layer, config=unchecked_replace(layer.config, arch=some.task.stored.arch))
        calls = [(first.call, second.call) for first, second in ways.values() if first.call and second.call]
        try:
            routing = experts.router_of(layer.config, layer.shape)
            ranking = experts.rank(calls, routing, layer.shape, some.gpu, winners.current())
        except selection.NoKernelError as error:
            raise OperandError(str(error)) from None
        if settings.record_file():
            _record(layer, ranking[0], some.gpu)
        chosen = _loaded(ranking, some.gpu)
        _log.info("Each call of moe at %s %s.", layer.shape, chosen)

        grouping = str(chosen.products[0].call.task.stored.grouping)
        self._config, self._sorts = layer.config, chosen.sorts
        self._first, self._second = (
            plans.Plan(description.decided(schedule), own)
            for description, schedule, own in zip(
                ways[grouping], chosen.products, operands[grouping], strict=True
            )
        )
        out = values.get("out")
        self._writes_out = out is not None and (out.stride(1) == 1 or layer.shape.k == 1)
        out_row = values["out"].stride(0) if self._writes_out else layer.shape.k
        self._router = router.Router(
            routing, layer, some.groups[0].device.index, out_row * layer.out_dtype.itemsize
        )
        self._out_dtype = layer.out_dtype

    def __call__(self, values: Values) -> torch.Tensor:
        values, x = {**values, **router.readable(values)}, values["x"]
        order = self._router.sort(values) if self._sorts else ()
        first, second = _keywords(self._config, values, order)
        activations = _product(self._first, x, values["gate_up"], first)
        results = _product(self._second, activations, values["down"], second)
        out: torch.Tensor = values["out"] if self._writes_out else x.new_empty(x.shape, dtype=self._out_dtype)
        self._router.combine(values, results, order[2] if order else None, out)
        return out if self._writes_out or "out" not in values else values["out"].copy_(out)


def _product(plan: plans.Plan, a: torch.Tensor, b: Any, named: Values) -> torch.Tensor:
    result: torch.Tensor = plan.compute(signatures.read(None, a, b, None, named)[1], a, b, None, named)
    return result
