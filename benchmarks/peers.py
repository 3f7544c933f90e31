"""The contenders that cutjit is measured against.

On FP4 problems they get A decoded to bf16 for free; cuBLAS gets decoded weights and Humming repacked ones.
"""

import dataclasses
import itertools
import json
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.contender import Contender, WrongResultError, peer
from benchmarks.suites import Case
from cutjit import BlockScaled
from cutjit.codegen.formats import BLOCK_FORMATS, FP8_DTYPES
from cutjit.deploy import timing
from cutjit.deploy.probes import Probe, ProductProbe, relaid

_TRACING = threading.Lock()


def _decoded(case: Case, probe: ProductProbe) -> tuple[torch.Tensor, torch.Tensor]:
    """The activations and the weights in bf16, which holds FP4 values exactly."""
    a, b = (values.bfloat16() for values in probe.factors())
    return (b.unsqueeze(-2), a) if case.op == "gemv" else (a, b)


def _compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Contenders are built in threads, and torch refuses a compiled call while it traces another."""
    compiled = torch.compile(function, dynamic=False)

    def alone(*arguments: object) -> torch.Tensor:
        with _TRACING:
            return compiled(*arguments)

    return alone


@_compiled
def _swiglu(sums: torch.Tensor, is_interleaved: bool) -> torch.Tensor:
    gate, up = (sums[..., ::2], sums[..., 1::2]) if is_interleaved else sums.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _gated(case: Case, product: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A peer's product and, if the case is gated, one fused kernel for the activation."""
    torch._dynamo.config.recompile_limit = 64
    return (
        (lambda *weights: _swiglu(product(*weights), case.gating == "interleaved"))
        if case.gating
        else product
    )


def _stored(probe: ProductProbe) -> BlockScaled:
    """The weights in row-major layouts, a pair's one after the other."""
    if not isinstance(probe.weights, tuple):
        return relaid(probe.weights)
    gate, up = map(relaid, probe.weights)
    return BlockScaled(torch.cat([gate.data, up.data]), torch.cat([gate.scales, up.scales]), gate.format)


def cublas(case: Case, probe: ProductProbe) -> Contender:
    if case.a in FP8_DTYPES:
        x, weights = probe.operands
        scales = probe.keywords["alpha"], torch.ones((), device="cuda")
        product = _gated(case, lambda w: torch._scaled_mm(x, w.mT, *scales, out_dtype=torch.bfloat16))
        return peer(probe, product, torch.cat(weights) if isinstance(weights, tuple) else weights)
    if case.b == "fp8_128x128":
        a, b = probe.operands
        x, x_scales = a.data.view(torch.float8_e4m3fn), a.scales.T.contiguous().T
        return peer(
            probe,
            lambda w, scales: torch._scaled_mm(x, w.mT, x_scales, scales.mT, out_dtype=torch.bfloat16),
            b.data.view(torch.float8_e4m3fn),
            b.scales,
        )
    x, weights = _decoded(case, probe)
    if case.op == "grouped_gemm":
        return peer(probe, lambda w: torch._grouped_mm(x, w.mT, offs=probe.keywords["offsets"]), weights)
    multiply = torch.bmm if case.batch > 1 else torch.mm
    out = multiply(x, weights.mT)
    return peer(probe, _gated(case, lambda w: multiply(x, w.mT, out=out)), weights)


def _humming_weights(format: str) -> dict[str, object]:
    if format == "fp8_128x128":
        return {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128}
    scale_dtype = "float8e4m3" if format == "nvfp4" else "float8e8m0"
    return {"dtype": "float4e2m1", "scale_dtype": scale_dtype, "group_size": BLOCK_FORMATS[format].block}


def humming_layer(stored: BlockScaled, *, n_multiple: int = 128, a_format: str | None = None) -> Any:
    """Row-major weights, or a stack of them, repacked for an A that is 16-bit or in `a_format`."""
    from humming.layer import HummingLayer

    fp8_input = {"dtype": "float8e4m3", "group_size": 128 if a_format == "fp8_1x128" else 0}
    with torch.device("cuda"):
        layer = HummingLayer(
            shape_n=stored.shape[-2],
            shape_k=stored.shape[-1],
            weight_config=_humming_weights(stored.format),
            input_config=fp8_input if a_format else None,
            num_experts=stored.shape[0] if stored.ndim == 3 else None,
            pad_n_to_multiple=n_multiple,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
    scales = stored.scales.view(layer.weight_scale.dtype)
    layer.load_from_tensors({"weight": stored.data.view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer


def humming(case: Case, probe: ProductProbe, use_pdl: bool, has_m_major_scales: bool = False) -> Contender:
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    stored = _stored(probe)
    x, input_scale, a_format = _decoded(case, probe)[0].reshape(-1, case.k), None, case.a_format
    if a_format:
        x = probe.operands[0]  # Humming rounds it within the call, as cutjit does.
    elif case.a == "fp8_1x128":
        x, scales, a_format = (
            probe.operands[0].data.view(torch.float8_e4m3fn),
            probe.operands[0].scales,
            case.a,
        )
        input_scale = scales.T.contiguous() if has_m_major_scales else scales
    # A batched GEMV is groups of one row.
    group_rows = case.m if isinstance(case.m, tuple) else (1,) * case.batch if case.batch > 1 else ()
    layer = humming_layer(stored, a_format=a_format)

    compute = {
        "gemm_type": "grouped_contiguous" if group_rows else "dense",
        "use_m_major_input_scale": has_m_major_scales,
    }
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(x), **compute)
    starts = list(itertools.accumulate(group_rows, initial=0))
    forward = partial(
        humming_forward,
        layer.humming_config,
        x,
        outputs=x.new_empty(len(x), stored.shape[-2], dtype=torch.bfloat16),
        input_scale=input_scale,
        use_pdl=use_pdl,
        weight_scale_2=getattr(layer, "weight_scale_2", None),
        expert_layout=torch.tensor(starts, device="cuda") if group_rows else None,
        compute_config=json.dumps(compute),
        tuning_config=json.dumps(tuning | {"use_pdl": use_pdl}),
    )
    contender = peer(
        probe,
        _gated(case, lambda weight, weight_scale, locks: forward(weight, weight_scale, locks=locks)),
        layer.weight.data,
        layer.weight_scale.data,
        layer.locks,
    )
    return dataclasses.replace(contender, describe=lambda: f"block_shape={tuning['block_shape']}")


def _linear_gelu_add(x: torch.Tensor, bias: torch.Tensor, c: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.linear(x, w, bias)) + c


def torch_gelu(case: Case, probe: ProductProbe, is_compiled: bool) -> Contender:
    function = _compiled(_linear_gelu_add) if is_compiled else _linear_gelu_add
    x, weights = probe.operands
    return peer(probe, partial(function, x, probe.keywords["bias"].to(x.dtype), probe.keywords["c"]), weights)


def copy(case: Case, probe: Probe) -> Contender:
    """A copy that moves as many bytes as the quantisation does, so that times compare as bandwidths."""
    moved_bytes = probe.weight_bytes + probe.out.data.nbytes + probe.out.scales.nbytes
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device="cuda")
    out = torch.zeros_like(source)

    def check() -> float:
        if not torch.equal(out.copy_(source), source):
            raise WrongResultError("the copy differs")
        return 0.0

    copies = range(timing.cold_copies(source.nbytes))
    return Contender([partial(out.copy_, source.clone()) for _ in copies], check)


def peers_of(case: Case) -> dict[str, Callable[..., Contender]]:
    """Each takes the case and its probe."""
    if case.op == "quantize":
        return {"copy": copy}
    if any(operand.result for operand in case.config.operands):
        return {}
    if "gelu" in (case.epilogue or ""):
        return {name: partial(torch_gelu, is_compiled=name == "compiled") for name in ("eager", "compiled")}
    if case.b not in BLOCK_FORMATS:
        return {"cuBLAS": cublas}
    modes = {"": False} | ({" M-major": True} if case.a == "fp8_1x128" else {})
    return {"cuBLAS": cublas} | {
        f"Humming{'+PDL' * use_pdl}{mode}": partial(humming, use_pdl=use_pdl, has_m_major_scales=is_m_major)
        for mode, is_m_major in modes.items()
        for use_pdl in (False, True)
    }
