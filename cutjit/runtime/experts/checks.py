"""Checks an expert layer's operands against each other, under the names that `moe` has for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from cutjit.codegen.config import KernelConfig, unchecked_replace
from cutjit.codegen.family import LayerShape
from cutjit.codegen.formats import OUT_DTYPES, has_global_scale
from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError
from cutjit.runtime.launch.checks import Values, is_number
from cutjit.runtime.launch.matrices import DTYPE_NAMES, DTYPES, Matrix, check_indices, read_matrix
from cutjit.runtime.launch.overlap import Footprint
from cutjit.runtime.schedule import experts

SECOND_OF_PAIR = "gate_up[1]"
GLOBAL_SCALES = ("a_global_scale[0]", "a_global_scale[1]")
_TOKEN_MATRICES = ("x", "residual", "out")


@dataclass(frozen=True)
class Layer:
    """Operands that go together. It holds none of them."""

    config: KernelConfig
    """With the formats and layouts of `x` and `gate_up`."""
    shape: LayerShape
    device: torch.device
    tracks_gradient: bool

    @property
    def out_dtype(self) -> torch.dtype:
        dtype: torch.dtype = DTYPES[str(self.config.out_dtype)]
        return dtype


def _floats(name: str, value: Any, shape: tuple[int, ...] | None = None, meaning: str = "") -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise OperandError(f"{name} must be a tensor, not {quoted(type(value).__name__)}.")
    if not value.is_floating_point():
        raise OperandError(f"{name} has dtype {value.dtype}, but must be floating-point. Convert it.")
    if shape is not None and value.shape != shape:
        raise OperandError(
            f"{name} has shape {list(value.shape)}, but must be {meaning}, here {list(shape)}."
        )
    return value


def _weights(name: str, value: Any, meaning: str, shape: tuple[int | None, ...]) -> Matrix:
    if len(given := getattr(value, "shape", shape)) != 3 or any(
        needed not in (None, extent) or extent == 0 for needed, extent in zip(shape, given, strict=True)
    ):
        known = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise OperandError(
            f"{name} has shape {list(given)}, but must be {meaning}, here [{known}], and not empty."
        )
    return read_matrix(name, value)


def _read_weights(values: Values, hidden: int) -> tuple[dict[str, Matrix], int]:
    """By name, and the experts' width."""
    is_pair = SECOND_OF_PAIR in values
    first = _weights(
        "gate_up", values["gate_up"], "[E, I, H]" if is_pair else "[E, 2I, H]", (None, None, hidden)
    )
    count, rows, _ = first.shape
    matrices = {"gate_up": first}
    if is_pair:
        matrices[SECOND_OF_PAIR] = up = _weights(
            SECOND_OF_PAIR, values[SECOND_OF_PAIR], "[E, I, H]", first.shape
        )
        if (up.format, up.layout, up.scale_layout) != (first.format, first.layout, first.scale_layout):
            raise OperandError("The two weights of gate_up must have one format and the same layouts.")
    elif rows % 2:
        raise OperandError(f"gate_up has {rows} rows for each expert, but needs as many of up as of gate.")
    width = rows if is_pair else rows // 2
    return matrices | {"down": _weights("down", values["down"], "[E, H, I]", (count, hidden, width))}, width


def _gating(gating: str | None, is_pair: bool) -> str | None:
    if gating == ("interleaved" if is_pair else "pair"):
        raise OperandError(
            f"gate_up is {'a pair' if is_pair else 'one matrix'}, which gating={gating} is not for."
        )
    return "pair" if is_pair else gating


def _check_rounding(config: KernelConfig, values: Values, weights: dict[str, Matrix]) -> None:
    for name, matrix in zip(GLOBAL_SCALES, (weights["gate_up"], weights["down"]), strict=True):
        if config.quantize_a and not matrix.scale_layout:
            raise OperandError(
                f"quantize_a and a_format are for block-scaled weights, not for {matrix.format}."
            )
        if (scale := values.get(name)) is None:
            continue
        if not (config.quantize_a and has_global_scale(config.a_format or matrix.format)):
            raise OperandError(f"{name} is for quantize_a with nvfp4 weights; leave it out.")
        shapes = ((), (1,), matrix.shape[:1])
        if not is_number(scale) and (
            _floats(name, scale).dtype != torch.float32 or scale.shape not in shapes
        ):
            raise OperandError(f"{name} must be a number, or float32 with one value or one for each expert.")


def tensors_of(values: Values) -> dict[str, torch.Tensor]:
    """With each part of a block-scaled value."""
    parts = {
        name + suffix: part
        for name, value in values.items()
        for suffix, part in zip(
            ("", "'s scales", "'s global scale"), getattr(value, "held", [value]), strict=False
        )
    }
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def footprints(values: Values) -> list[Footprint]:
    """Of `tensors_of`. `out` may be `x` or `residual`, as no step that reads `x` runs after it is written."""
    return [
        Footprint.of(name, each, name in _TOKEN_MATRICES, name == "out")
        for name, each in tensors_of(values).items()
    ]


def check(request: KernelConfig, values: Values) -> Layer:
    """Raises `OperandError` or `ConfigError` for a call that cannot be made."""
    x = _floats("x", values["x"])
    if x.ndim != 2:
        raise OperandError(f"x has shape {list(x.shape)}, but must be [T, H]. Reshape it.")
    (tokens, hidden), format = x.shape, read_matrix("x", x).format
    weights, width = _read_weights(values, hidden)
    count, ids = weights["down"].shape[0], check_indices("expert_ids", values["expert_ids"], 2)
    if len(ids) != tokens or not ids.shape[1]:
        raise OperandError(
            f"expert_ids has shape {list(ids.shape)}, but must be [T, k], with T = {tokens} and k above 0."
        )
    _floats("expert_weights", values["expert_weights"], tuple(ids.shape), "[T, k]")
    optional = {
        "gate_up_bias": ((count, 2 * width), "[E, 2I]"),
        "down_bias": ((count, hidden), "[E, H]"),
        **dict.fromkeys(("residual", "out"), ((tokens, hidden), "[T, H]")),
    }
    for name in (name for name in optional if name in values):
        if DTYPE_NAMES.get(_floats(name, values[name], *optional[name]).dtype) not in OUT_DTYPES:
            raise OperandError(
                f"{name} has dtype {values[name].dtype}, but must be {' or '.join(OUT_DTYPES)}."
            )
    if "expert_map" in values and not len(check_indices("expert_map", values["expert_map"])):
        raise OperandError("expert_map is empty, but needs an item for each of the model's experts.")
    if "out" in values:
        Footprint.of("out", values["out"]).check_writable()
    tensors = tensors_of(values)
    for name, tensor in tensors.items():
        if tensor.device != x.device:
            raise OperandError(
                f"{name} is on {tensor.device} and x is on {x.device}. Move them to one device."
            )
        if tensor.is_neg():
            raise OperandError(
                f"{name} is a negated view, whose sign is not in its memory. Call .resolve_neg() on it."
            )
    first = weights["gate_up"]
    stored = {"a": format, "b": first.format, "b_layout": first.layout, "b_scale_layout": first.scale_layout}
    stored["out_dtype"] = DTYPE_NAMES[values["out"].dtype] if "out" in values else None
    config = experts.checked(
        unchecked_replace(request, **stored, gating=_gating(request.gating, SECOND_OF_PAIR in values))
    )
    _check_rounding(config, values, weights)
    shape = LayerShape(tokens, width, hidden, groups=count, top_k=ids.shape[1])
    return Layer(config, shape, x.device, any(tensor.requires_grad for tensor in tensors.values()))


def halves(rows: torch.Tensor, gating: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """What belongs to the gate and what to the up, of values that run along the last dimension."""
    if gating == "interleaved":
        return rows[..., ::2], rows[..., 1::2]
    gate, up = rows.chunk(2, dim=-1)
    return gate, up
