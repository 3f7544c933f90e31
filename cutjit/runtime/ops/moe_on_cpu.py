"""An expert layer in torch, for checking models without a GPU. It decodes each expert that has tokens."""

from collections.abc import Mapping
from typing import Any

import torch

from cutjit.codegen.formats import has_global_scale, suited_to
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.experts.checks import GLOBAL_SCALES, SECOND_OF_PAIR, Layer, halves
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.ops.quantize import as_multiplied, quantize
from cutjit.runtime.tensors import epilogues, quantize_torch


def _experts_of_slots(values: Values, count: int) -> torch.Tensor:
    """-1 for a slot that has none."""
    ids: torch.Tensor = values["expert_ids"].flatten().long()
    if (mapping := values.get("expert_map")) is not None:
        ids = torch.where((ids >= 0) & (ids < len(mapping)), mapping[ids.clamp(0, len(mapping) - 1)], -1)
    return torch.where((ids >= 0) & (ids < count), ids, -1)


def _rounded_format(layer: Layer, weights: Any) -> str | None:
    return (layer.config.a_format or suited_to(weights.format)) if layer.config.quantize_a else None


def _decoded(layer: Layer, weights: Any, expert: int) -> torch.Tensor:
    own = weights[expert]
    if isinstance(own, BlockScaled):
        return as_multiplied(own, _rounded_format(layer, own)).dequantize()
    values: torch.Tensor = own.float()
    return values


def _rounded(
    format: str | None, rows: Mapping[int, torch.Tensor], whole: torch.Tensor, scale: Any
) -> dict[int, torch.Tensor]:
    """Each expert's rows of A, as they are multiplied. The global scale is by default `whole`'s."""
    if not format:
        return {expert: own.float() for expert, own in rows.items()}
    if scale is None and has_global_scale(format):
        scale = quantize_torch.global_scale_of(whole)
    is_by_expert = isinstance(scale, torch.Tensor) and scale.numel() > 1
    return {
        expert: quantize(own, format, global_scale=scale[expert] if is_by_expert else scale).dequantize()
        for expert, own in rows.items()
    }


def _activations(layer: Layer, values: Values, expert: int, tokens: torch.Tensor) -> torch.Tensor:
    matrices = [values[name] for name in ("gate_up", SECOND_OF_PAIR) if name in values]
    sums = torch.cat([tokens @ _decoded(layer, each, expert).T for each in matrices], dim=1)
    if "gate_up_bias" in values:
        sums += values["gate_up_bias"][expert]
    gate, up = halves(sums, layer.config.gating)
    result = epilogues.evaluate(str(layer.config.epilogue), {"gate": gate, "up": up})
    dtype = torch.float32 if layer.config.quantize_a else values["x"].dtype
    if dtype.itemsize == 1:
        result = result.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return result.to(dtype)


def compute(layer: Layer, values: Values) -> torch.Tensor:
    x, top_k, (first_scale, second_scale) = values["x"], layer.shape.top_k, map(values.get, GLOBAL_SCALES)
    chosen = _experts_of_slots(values, layer.shape.groups)
    slots = {expert: (chosen == expert).nonzero()[:, 0] for expert in set(chosen.tolist()) if expert >= 0}
    terms = torch.zeros(len(chosen), x.shape[1], dtype=torch.float32, device=x.device)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        tokens = {expert: x[own // top_k] for expert, own in slots.items()}
        tokens = _rounded(_rounded_format(layer, values["gate_up"]), tokens, x, first_scale)
        hidden = {expert: _activations(layer, values, expert, own) for expert, own in tokens.items()}
        whole = torch.cat([*hidden.values()]) if hidden else x
        hidden = _rounded(_rounded_format(layer, values["down"]), hidden, whole, second_scale)
        for expert, own in hidden.items():
            result = own @ _decoded(layer, values["down"], expert).T
            if "down_bias" in values:
                result += values["down_bias"][expert]
            terms[slots[expert]] = result * values["expert_weights"].flatten()[slots[expert], None].float()
        sums = values["residual"].float() if "residual" in values else terms.new_zeros(x.shape)
        for choice in range(top_k):
            sums = sums + terms[choice::top_k]
        out: torch.Tensor = (
            values["out"].copy_(sums) if "out" in values else sums.to(layer.out_dtype).contiguous()
        )
    return out
