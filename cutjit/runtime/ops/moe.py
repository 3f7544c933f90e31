"""`moe`: a whole expert layer, and the `torch.library` operators that its traced calls go through."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.experts import checks
from cutjit.runtime.experts.plan import GpuPlan
from cutjit.runtime.kernel import KernelLike, LayerKernels
from cutjit.runtime.launch import gradients, overlap, plans, signatures
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.launch.requests import Request, config_key, requested_config
from cutjit.runtime.ops import flattening, moe_on_cpu, operators
from cutjit.runtime.schedule.experts import DEFAULT_ACTIVATION

Matrix = Tensor | BlockScaled
Factor = float | Tensor | None

# No request's text holds one. A new line would end the comment in which inductor quotes the arguments.
_BETWEEN_REQUESTS = "\t"


def _is_on_cpu(layer: checks.Layer) -> bool:
    return layer.device.type == "cpu"


class _Plan:
    """What every device's calls have in common."""

    def __init__(self, request: Request, configs: Sequence[KernelLike], values: Values) -> None:
        self._layer = layer = checks.check(requested_config(request), values)
        self._footprints = checks.footprints(values) if "out" in values else []
        self._compute: Callable[[Values], Tensor]
        if _is_on_cpu(layer):
            self._compute = lambda values: moe_on_cpu.compute(layer, values)
        elif layer.shape.m:
            self._compute = GpuPlan(layer, configs, values)
        else:
            self._compute = lambda values: values.get(
                "out", values["x"].new_empty(0, layer.shape.k, dtype=layer.out_dtype)
            )

    def __call__(self, values: Values) -> Tensor:
        tracks_gradient = self._layer.tracks_gradient and torch.is_grad_enabled()
        if self._footprints:
            if tracks_gradient:
                gradients.refuse_out()
            addresses = [tensor.data_ptr() for tensor in checks.tensors_of(values).values()]
            overlap.check_groups([list(zip(addresses, self._footprints, strict=True))])
            plans.note_writes((values["out"],))
        if tracks_gradient:
            return gradients.refused(lambda: [self._compute(values)], [values])[0]
        return self._compute(values)


def _run(name: Hashable, request: Request, configs: Sequence[KernelLike], values: Values) -> Tensor:
    try:
        key = (name, *values, *map(signatures.of_value, values.values()))
        hash(key)
    except (TypeError, RuntimeError) as error:
        requested_config(request)
        raise OperandError(f"An operand is not a plain strided tensor: {error}") from None
    plan: _Plan = plans.kept(key, lambda: _Plan(request, configs, values))
    return plan(values)


def _untraced(values: Values, texts: str) -> Tensor:
    request, *products = map(flattening.read_request, texts.split(_BETWEEN_REQUESTS))
    with torch.no_grad():
        return _run(texts, request, [each.config for each in products], values)


@torch.library.custom_op("cutjit::moe", mutates_args=())
def _returning(tensors: list[Tensor], numbers: list[float], operands: str, request: str) -> list[Tensor]:
    return [_untraced(flattening.unflatten(tensors, numbers, operands)[0], request)]


@_returning.register_fake
def _(tensors: list[Tensor], numbers: list[float], operands: str, request: str) -> list[Tensor]:
    x = tensors[0]
    return [x.new_empty(x.shape, dtype=x.dtype if x.dtype.itemsize > 1 else torch.bfloat16)]


operators.refuse_gradients_of(_returning)


@torch.library.custom_op("cutjit::moe_out", mutates_args=("out",))
def _writing(out: Tensor, tensors: list[Tensor], numbers: list[float], operands: str, request: str) -> None:
    _untraced(flattening.unflatten(tensors, numbers, operands)[0] | {"out": out}, request)


def _traced(request: Request, configs: Sequence[KernelLike], values: Values) -> Tensor:
    products = [Request("grouped_gemm", None, None, None, config) for config in configs]
    texts = _BETWEEN_REQUESTS.join([flattening.request_text(each) for each in (request, *products)])
    tensors, numbers, operands = flattening.flatten([values])
    if "out" not in values:
        result: Tensor = _returning(tensors, numbers, operands, texts)[0]
        return result
    out: Tensor = values["out"]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in [out, *tensors]):
        gradients.refuse_out()
    _writing(out, tensors, numbers, operands, texts)
    return out


def _pair(name: str, value: Any, meaning: str) -> tuple[Any, Any]:
    if value is None:
        return None, None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        found = f"{len(value)} items" if isinstance(value, (tuple, list)) else quoted(type(value).__name__)
        raise OperandError(f"{name} must be a pair, {meaning}, not {found}.")
    return value[0], value[1]


def moe(
    x: Tensor,
    gate_up: Matrix | tuple[Matrix, Matrix],
    down: Matrix,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = DEFAULT_ACTIVATION,
    gating: str = "halves",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    expert_map: Tensor | None = None,
    quantize_a: bool | str = False,
    a_format: str | None = None,
    a_global_scale: tuple[Factor, Factor] | None = None,
    out: Tensor | None = None,
    config: tuple[KernelLike, KernelLike] | LayerKernels | None = None,
) -> Tensor:
    """A layer of gated experts for the tokens `x`, [T, H], on the current stream. It never waits for the GPU.

    `y[t]` is `residual[t]` plus the sum over j of `expert_weights[t, j] * (down[e] @ activation(gate, up) +
    down_bias[e])`, where e is `expert_ids[t, j]`, or what `expert_map` makes of that, and `gate` and `up` are
    `gate_up[e] @ x[t] + gate_up_bias[e]`. An e that is no expert's adds nothing.

    `gate_up` is [E, 2I, H], in `halves` or `interleaved`, or a pair of [E, I, H]; `down` is [E, H, I].
    `quantize_a` and `a_format` round both products' activations, as in `gemm`.
    `config` and `a_global_scale` are pairs, with an item for each product.

    Raises `OperandError` or `ConfigError`, with nothing written, for a call that cannot be made.
    """
    values = {
        "x": x,
        "gate_up": gate_up,
        "down": down,
        "expert_ids": expert_ids,
        "expert_weights": expert_weights,
    }
    if isinstance(gate_up, (tuple, list)):
        values["gate_up"], values[checks.SECOND_OF_PAIR] = _pair("gate_up", gate_up, "(gate, up)")
    scales = _pair("a_global_scale", a_global_scale, "one for each product")
    optional = {
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        "residual": residual,
        "expert_map": expert_map,
        checks.GLOBAL_SCALES[0]: scales[0],
        checks.GLOBAL_SCALES[1]: scales[1],
        "out": out,
    }
    given: dict[str, Any] = {
        **values,
        **{name: value for name, value in optional.items() if value is not None},
    }
    request = Request("moe", None, activation, quantize_a, None, gating, a_format=a_format)
    pair = config.products if isinstance(config, LayerKernels) else config
    configs = _pair("config", pair, "one for each product")
    if is_compiling():
        return _traced(request, configs, given)
    return _run((request, *map(config_key, configs)), request, configs, given)
