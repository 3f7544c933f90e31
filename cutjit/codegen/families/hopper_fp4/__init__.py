"""FP4 weights on Hopper, which has no FP4 tensor cores: they are decoded in registers into wgmma."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import fp4_products
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families.hopper_fp4 import cost, shortlist
from cutjit.codegen.families.hopper_fp4.plan import (
    MAX_SPLIT_K,
    MAX_STAGES,
    PLAIN_WIDTHS,
    TILE_K,
    TILES,
    Plan,
    can_narrow,
    has_expander,
    mma_widths,
)
from cutjit.codegen.family import (
    Alignment,
    Estimator,
    Family,
    Legal,
    Rule,
    Shape,
    float_outputs,
    groupings,
    only,
)
from cutjit.codegen.formats import DATA_LAYOUTS, FORMATS, FP4_FORMATS, HALF_DTYPES, SCALE_LAYOUTS
from cutjit.codegen.gpus import Gpu

_MAX_ROWS = (1 << 31) - 1024
_MAX_K = 1 << 27


def _quantize_a(config: KernelConfig) -> Legal | None:
    if config.a not in HALF_DTYPES:
        return None
    if (config.a, config.b) == ("float16", "mxfp4"):
        return Legal(["fused"], "float16 lacks the range of mxfp4's scales, so A has to be quantised too")
    return Legal([False, "fused"], "A is multiplied as it is, or quantised within the kernel")


def _b_layout(config: KernelConfig) -> Legal:
    keeps_order = config.schedule == "decode" or config.a_layout == "indexed"
    if config.a in HALF_DTYPES and not config.quantize_a and keeps_order:
        return fp4_products.ANY_DATA_LAYOUT
    return Legal(
        ["row_major", "aiter"],
        "packed data runs along K, and is prepared only for a 16-bit A, which needs a prepass only if it is "
        "indexed",
    )


def _tile(config: KernelConfig) -> Legal:
    # The expander's warpgroup takes registers that these tiles' consumers would need.
    too_large = {(256, 128), (128, 192), (96, 192)} if has_expander(config) else set()
    return Legal(
        [(m, n, k) for m, n, k in TILES if (m, n) not in too_large],
        f"M is a width of wgmma, N is 64, 128, 192 or 256, K is {TILE_K}, and the sums must fit in "
        "registers: M x N is at most 32768, and 256x128, like N=192 with M above 64, needs decode_prepass or "
        "prepared weights",
    )


def _split_k(config: KernelConfig) -> Legal:
    assert config.cluster is not None
    return Legal(
        [config.cluster[2]], "K is split over the blocks of a cluster, so split_k is the cluster's K"
    )


def _tile_scheduler(config: KernelConfig) -> Legal | None:
    if config.split_k != 1:
        return None
    return Legal(
        ["persistent", "stream_k"], "blocks take whole tiles in turn, or equal shares of all tiles' K"
    )


SHARING_RULES: Mapping[str, Rule] = {
    "cluster": only(
        *((1, 1, k) for k in range(1, MAX_SPLIT_K + 1)),
        because=f"a cluster splits K alone, over at most {MAX_SPLIT_K} blocks",
    ),
    "split_k": _split_k,
    "tile_scheduler": _tile_scheduler,
}
"""How blocks share a tile's K."""


def stages_of(plan: Plan) -> Legal:
    return Legal(
        plan.stage_counts(),
        f"a pipeline has 2 to {MAX_STAGES} stages, and at {plan.stage_bytes} bytes each they must fit in "
        "shared memory",
    )


def shared_context(config: KernelConfig, plan: Plan, widths: list[int]) -> dict[str, Any]:
    """What the template of any product on this kernel needs."""
    assert config.b and config.out_dtype and config.b_layout and config.b_scale_layout
    return {
        "plan": plan,
        "can_narrow": can_narrow(config),
        "widths": widths,
        "format": FORMATS[config.b].cpp_type,
        "weight_layout": DATA_LAYOUTS[config.b_layout].cpp_tag,
        "weight_scale_layout": SCALE_LAYOUTS[config.b_scale_layout].cpp_tag,
        "output": FORMATS[config.out_dtype].cpp_type,
        "grouping": "k" + (config.grouping or "none").capitalize(),
    }


class HopperFp4(Family):
    name = "hopper_fp4"
    archs = ("sm_90a",)
    priority = 10
    rules: Mapping[str, Rule] = {
        "schedule": only(
            "decode",
            "decode_prepass",
            because="FP4 weights are decoded into wgmma, and A is expanded in the same kernel or before it",
        ),
        "quantize_a": _quantize_a,
        "scale_rounding": fp4_products.scale_rounding,
        "out_dtype": float_outputs,
        "epilogue": only("acc", because="any epilogue will do"),
        "grouping": groupings,
        "a_layout": fp4_products.a_layouts,
        "b_layout": _b_layout,
        "a_scale_layout": lambda config: fp4_products.scale_layouts(config.a, config.a_layout),
        "b_scale_layout": lambda config: fp4_products.scale_layouts(config.b, config.b_layout),
        "tile": _tile,
        **SHARING_RULES,
        "stages": lambda config: stages_of(Plan.of(config)),
    }

    def serves(self, config: KernelConfig) -> bool:
        return config.operation.has_n and config.b in FP4_FORMATS and config.a in (config.b, *HALF_DTYPES)

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemm = KernelConfig(op="gemm", arch=arch, schedule="decode")
        grouped = gemm.replace(op="grouped_gemm")
        return [
            gemm.replace(a="nvfp4", b="nvfp4", out_dtype="float16"),
            gemm.replace(a="mxfp4", b="mxfp4", a_scale_layout="128x4", b_scale_layout="128x4"),
            gemm.replace(a="float16", b="nvfp4"),
            gemm.replace(a="bfloat16", b="nvfp4", b_layout="prepared"),
            gemm.replace(
                a="bfloat16", b="mxfp4", quantize_a="fused", b_layout="aiter", b_scale_layout="aiter"
            ),
            gemm.replace(a="nvfp4", b="nvfp4", schedule="decode_prepass", split_k=2),
            grouped.replace(a="bfloat16", b="mxfp4", grouping="offsets"),
            grouped.replace(a="bfloat16", b="nvfp4", b_layout="prepared", a_layout="indexed"),
            grouped.replace(a="nvfp4", b="nvfp4", grouping="list", out_dtype="float32"),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        element = _multiplied_type(config)
        return shared_context(config, Plan.of(config), mma_widths(config)) | {
            "needs_extended_shapes": not set(mma_widths(config)) <= set(PLAIN_WIDTHS),
            "tokens": _cpp_tokens(config),
            "element": FORMATS[element].cpp_type,
            "mma_type": "F16" if element == "float16" else "BF16",
        }

    def fusion_refusal(self, config: KernelConfig) -> str | None:
        return None

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        if max(shape.m, shape.n * (2 if config.gating else 1)) > _MAX_ROWS or shape.k > _MAX_K:
            return f"M and N may be at most {_MAX_ROWS}, and K at most {_MAX_K}"
        return fp4_products.layout_refusal(config, shape, loads_by_tiles=True)

    def alignment(self, config: KernelConfig) -> Alignment:
        return Alignment(
            a_bytes=8 if config.a in FP4_FORMATS else 16, b_bytes=8 if config.b_layout == "row_major" else 16
        )

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return shortlist.shortlist(config)

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        return cost.Model(config, gpu).estimate_us


def _multiplied_type(config: KernelConfig) -> str:
    """A's own type if it is multiplied as it is; else the cheapest that holds B's format exactly."""
    if config.a in HALF_DTYPES and not config.quantize_a:
        return config.a
    return "float16" if config.b == "nvfp4" else "bfloat16"


def _cpp_tokens(config: KernelConfig) -> str:
    assert config.a is not None
    if config.a_scale_layout:
        return f"PackedTokens<{SCALE_LAYOUTS[config.a_scale_layout].cpp_tag}>"
    if config.quantize_a:
        rounding = (config.scale_rounding or "even").capitalize()
        return f"QuantizedTokens<{FORMATS[config.a].cpp_type}, ScaleRounding::k{rounding}>"
    return "WideTokens"


FAMILY = HopperFp4()
