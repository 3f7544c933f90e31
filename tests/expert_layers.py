"""Random expert layers, and what `cutjit.moe` should give for them, in float64."""

import bounded
import reference
import torch
from bounded import FP32_ULP, Expected
from reference import random_operand, random_tensor

import cutjit

CLAMPED = "g = min(gate, 1.5); out = g * sigmoid(1.702 * g) * (clamp(up, -1.5, 1.5) + 1)"


def _weights(format, *shape, by_row=False, **layouts):
    """Whose products with values near 1 are near 1. Each expert, or row, of nvfp4 has its global scale."""
    if format == "nvfp4":
        factors = (random_tensor("float32", shape[0], shape[1] if by_row else 1).abs() + 0.5) * shape[
            -1
        ] ** -0.5
        return random_operand(format, *shape, global_scale=factors, **layouts)
    if format in reference.BLOCKS | reference.FP8_BLOCKS:
        return random_operand(format, *shape, **layouts)
    return random_tensor(format, *shape) * shape[-1] ** -0.5


def random_routing(tokens, experts, top_k):
    weights, ids = random_tensor("float32", tokens, experts).topk(top_k)
    return {"expert_ids": ids, "expert_weights": weights.softmax(-1)}


def random_layer(
    tokens, experts, top_k, hidden, width, format="nvfp4", *, dtype="bfloat16", gating="halves", **layouts
):
    """`moe`'s operands, by name."""
    if gating == "pair":
        gate_up = tuple(_weights(format, experts, width, hidden, **layouts) for _ in range(2))
    else:
        gate_up = _weights(format, experts, 2 * width, hidden, by_row=True, **layouts)
    return {
        "x": random_tensor(dtype, tokens, hidden)
        * (hidden**-0.5 if format in ("mxfp4", *reference.FP8_BLOCKS) else 1),
        "gate_up": gate_up,
        "down": _weights(format, experts, hidden, width, **layouts),
        "gating": gating,
        **random_routing(tokens, experts, top_k),
    }


def with_biases(layer, dtype="bfloat16"):
    experts, hidden, width = layer["down"].shape
    shapes = {
        "gate_up_bias": (experts, 2 * width),
        "down_bias": (experts, hidden),
        "residual": layer["x"].shape,
    }
    return layer | {name: random_tensor(dtype, *shape) for name, shape in shapes.items()}


def _rounded(activations, rounding):
    """Only values within their slack of a tie may go either way."""
    values, slack = activations.values, activations.slack
    middle, low, high = (rounding(values + sign * slack * values.sign()).double() for sign in (0, -1, 1))
    return Expected(middle, torch.maximum((low - middle).abs(), (high - middle).abs()))


def _scale(given, expert):
    return given[expert] if torch.is_tensor(given) and given.numel() > 1 else given


def expected(
    x, gate_up, down, expert_ids, expert_weights, *, activation="silu(gate) * up", gating="halves",
    gate_up_bias=None, down_bias=None, residual=None, expert_map=None, quantize_a=False,
    a_format=None, a_global_scale=(None, None), **how,
):  # fmt: skip
    matrices = gate_up if isinstance(gate_up, tuple) else [gate_up]
    if quantize_a and not a_format:
        a_format = "fp8_1x128" if down.format == "fp8_128x128" else down.format
    sum_ulp = 4 * reference.HOPPER_FP8_ULP * (a_format in reference.FP8_BLOCKS)
    top_k, chosen = expert_ids.shape[1], reference.experts_of(expert_ids, expert_map, down.shape[0])
    values, slack = (x.new_zeros(len(chosen), x.shape[1], dtype=torch.float64) for _ in range(2))
    for expert in set(chosen.tolist()) - {-1}:
        slots = (chosen == expert).nonzero()[:, 0]
        scales = [_scale(each, expert) for each in a_global_scale]
        tokens = reference.quantized(x, a_format, global_scale=scales[0]) if a_format else x
        first = torch.cat([reference.as_multiplied(each[expert], a_format) for each in matrices])
        sums = reference.accumulated(tokens[slots // top_k], first, sum_ulp)
        sums = sums if gate_up_bias is None else sums + gate_up_bias[expert]
        hidden = _rounded(
            bounded.program(bounded.gate_and_up(sums, gating), activation, {})[0],
            (lambda v, s=scales[1]: reference.quantized(v, a_format, global_scale=s))
            if a_format
            else (lambda v: v.to(x.dtype)),
        )
        second = reference.as_multiplied(down[expert], a_format)
        result = reference.accumulated(hidden.values, second, sum_ulp)
        result = Expected(result.values, result.slack + hidden.slack @ second.abs().T)
        result = result if down_bias is None else result + down_bias[expert]
        result = result * expert_weights.flatten()[slots, None].float()
        values[slots], slack[slots] = result.values, result.slack
    total = Expected(*(each.unflatten(0, (-1, top_k)) for each in (values, slack))).reduced("sum", (1,))
    if residual is None:
        return total
    return Expected(total.values, total.slack + top_k * FP32_ULP * residual.double().abs()) + residual


def check(layer, **keywords):
    """Calls the layer, holds its result to float64, and returns it."""
    wanted = expected(**layer | keywords)
    result = cutjit.moe(**layer | keywords)
    reference.assert_matches(result, wanted)
    return result
