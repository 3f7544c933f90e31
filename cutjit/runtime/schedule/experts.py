"""An expert layer's steps: those of two grouped products, between a sort of its slots and their sum.

A slot is a token and one of its experts. With `offsets`, the slots are sorted by expert, so that an expert's
weights are read once. With `ids`, each slot finds its own weights, which spares a few tokens the sort.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig, unchecked_replace
from cutjit.codegen.epilogue import configs, is_gated, operands_of, with_biased_sums
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.formats import BLOCK_FORMATS, OUT_DTYPES
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.legality import Resolved, resolve
from cutjit.errors import ConfigError
from cutjit.runtime.kernel import Kernel, LayerKernels
from cutjit.runtime.schedule import selection
from cutjit.runtime.schedule.calls import Call, Task, described
from cutjit.runtime.schedule.options import Schedule, libraries_of
from cutjit.runtime.schedule.sequencing import routing_steps
from cutjit.runtime.schedule.steps import Step
from cutjit.runtime.schedule.winners import Winners

DEFAULT_ACTIVATION = "silu(gate) * up"

MOST_UNSORTED_SLOTS = 128
"""Beyond this, sorting costs little beside reading the weights, and `ids` is not weighed."""

_UNTUNED = Winners.none()

Way = tuple[Call, Call]
"""The two products, with one grouping."""


@dataclass(frozen=True)
class LayerSchedule:
    """All that a call of `moe` runs."""

    products: tuple[Schedule, Schedule]
    router: Resolved
    estimate_us: float

    @property
    def sorts(self) -> bool:
        return self.products[0].call.task.stored.grouping == "offsets"

    @property
    def steps(self) -> tuple[Step, ...]:
        """Each product's have that product's names for its values."""
        sort, combine = routing_steps(self.router)
        return (*[sort] * self.sorts, *self.products[0].steps, *self.products[1].steps, combine)

    @property
    def builds(self) -> tuple[Kernel, ...]:
        return tuple(map(Kernel, libraries_of(self.steps)))

    @property
    def kernel(self) -> LayerKernels:
        return LayerKernels(self.products[0].kernel, self.products[1].kernel, self.builds)

    def __str__(self) -> str:
        return "; ".join(map(str, self.steps))


def checked(layer: KernelConfig) -> KernelConfig:
    """A layer's config with its defaults. Raises `ConfigError` for what no layer computes."""
    activation = layer.epilogue or DEFAULT_ACTIVATION
    if not is_gated(activation) or operands_of(activation):
        raise ConfigError(
            f"The activation {activation!r} must be a function of gate and up alone, such as "
            f"{DEFAULT_ACTIVATION!r}. Biases are given as gate_up_bias."
        )
    if layer.a in BLOCK_FORMATS:
        raise ConfigError(
            f"a={layer.a} is refused: a layer's tokens are a plain tensor. Give their dtype as a, and "
            f"a_format={layer.a} to have them rounded."
        )
    configs.check_rows_stay_apart(layer)
    out_dtype = layer.out_dtype or (layer.a if layer.a in OUT_DTYPES else "bfloat16")
    defaults = {"gating": layer.gating or "halves", "out_dtype": out_dtype}
    quantize_a = layer.quantize_a or bool(layer.a_format) or None
    return unchecked_replace(layer, epilogue=activation, quantize_a=quantize_a, **defaults)


def product_fields(layer: KernelConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a `checked` layer's products compute. The activation is rounded once, to what the second reads."""
    shared = {"op": "grouped_gemm", "quantize_a": layer.quantize_a, "a_format": layer.a_format}
    # A float32 A is quantised by a kernel of its own, whatever the way of the first product.
    first = {
        "out_dtype": "float32" if layer.quantize_a else layer.a,
        "epilogue": with_biased_sums(str(layer.epilogue)),
        "gating": layer.gating,
    }
    second = {
        "out_dtype": "float32",
        "epilogue": "acc",
        "gating": None,
        "quantize_a": bool(layer.quantize_a) or None,
    }
    return shared | first, shared | second


def router_of(layer: KernelConfig, shape: LayerShape) -> Resolved:
    """Raises `ConfigError` for a layer past the routing's limits."""
    router = resolve(KernelConfig(op="route", a="float32", out_dtype=layer.out_dtype, arch=layer.arch))
    if why := shortlist.refusal(router, Shape(shape.m, shape.k, shape.top_k, groups=shape.groups)):
        raise selection.NoKernelError(f"The layer is too large: {why}.")
    return router


def groupings(shape: LayerShape, fixed: str | None = None) -> tuple[str, ...]:
    """Those that are weighed. The first has the most kernels."""
    if fixed == "list":
        raise ConfigError("grouping=list is refused: a layer's products are grouped by offsets or by ids.")
    if fixed:
        return (fixed,)
    return ("offsets", "ids") if shape.m * shape.top_k <= MOST_UNSORTED_SLOTS else ("offsets",)


def _estimate_us(products: Sequence[Schedule], router: Resolved, shape: LayerShape, gpu: Gpu) -> float:
    routing = shortlist.estimator(router, gpu)
    time_us = routing(Shape(shape.m, shape.k, shape.top_k)) + sum(each.estimate_us for each in products)
    if products[0].call.task.stored.grouping == "ids":
        return time_us
    # A product's own estimate takes every row for another group's, but tokens choose some experts twice.
    unused = (1 - min(shape.top_k / shape.groups, 1)) ** shape.m
    used = max(round(shape.groups * (1 - unused)), 1)
    for each in products:
        kernel_us, own = shortlist.estimator(each.resolved, gpu), each.call.shape
        time_us += kernel_us(dataclasses.replace(own, groups=used)) - kernel_us(own)
    return time_us + routing(Shape(shape.m, 0, shape.top_k))


def rank(
    ways: Sequence[Way], router: Resolved, shape: LayerShape, gpu: Gpu, tuned_by: Winners
) -> list[LayerSchedule]:
    """The fastest first. Tuning changes a way's kernels, and not its place. Raises `NoKernelError`."""
    schedules, refusals = [], []
    for first, second in ways:
        try:
            untuned = [selection.schedule(call, gpu, _UNTUNED) for call in (first, second)]
        except selection.NoKernelError as error:
            refusals.append(error)
            continue
        products = selection.schedule(first, gpu, tuned_by), selection.schedule(second, gpu, tuned_by)
        schedules.append(LayerSchedule(products, router, _estimate_us(untuned, router, shape, gpu)))
    if not schedules:
        raise refusals[0]
    return sorted(schedules, key=lambda each: each.estimate_us)


@functools.lru_cache(maxsize=512)
def _tasks(layer: KernelConfig, grouping: str) -> tuple[Task, Task]:
    first, second = product_fields(layer)
    products = (
        unchecked_replace(
            layer, **first, grouping=grouping, a_layout="indexed" if grouping == "offsets" else None
        ),
        unchecked_replace(layer, **second, grouping=grouping, a=first["out_dtype"], a_layout=None),
    )
    for config in products:
        shortlist.shortlist(described(config))
    return Task(described(products[0])), Task(described(products[1]))


def _way(layer: KernelConfig, shape: LayerShape, grouping: str) -> Way:
    (first, second), slots = _tasks(layer, grouping), shape.m * shape.top_k
    return (
        Call(first, Shape(slots, shape.n, shape.k, groups=shape.groups)),
        Call(second, Shape(slots, shape.k, shape.n, groups=shape.groups)),
    )


def ranking(config: KernelConfig, shape: LayerShape, gpu: Gpu, tuned_by: Winners) -> list[LayerSchedule]:
    """`rank` for contiguous operands, and weights that are stored alike. Raises `ConfigError`."""
    layer = checked(unchecked_replace(config, arch=config.arch or gpu.arch))
    usual, *others = groupings(shape, layer.grouping)
    ways = [_way(layer, shape, usual)]
    for grouping in others:
        with contextlib.suppress(ConfigError):
            ways.append(_way(layer, shape, grouping))
    return rank(ways, router_of(layer, shape), shape, gpu, tuned_by)


def builds_of(
    config: KernelConfig, tokens: range, shape: LayerShape, gpu: Gpu, tuned_by: Winners
) -> Iterator[Kernel]:
    """All that a call with a count of tokens in `tokens` can launch."""
    first_of_many = max(tokens.start, MOST_UNSORTED_SLOTS // shape.top_k + 1)
    for m in (*range(tokens.start, min(first_of_many, tokens.stop)), tokens[-1]):
        last = ranking(config, dataclasses.replace(shape, m=m), gpu, tuned_by)[0]
        yield from last.builds
    slots = range(first_of_many * shape.top_k, tokens[-1] * shape.top_k + 1)
    for product in last.products if slots else ():
        for call in selection.calls_of(product.call.task, slots, product.call.shape, gpu, tuned_by):
            yield from selection.schedule(call, gpu, tuned_by).builds
