"""fp8 tokens with float32 scales on Hopper's fp8 tensor cores, times such weights or FP4 ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import fp4_products
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families import hopper_fp4
from cutjit.codegen.families.hopper_fp4 import shortlist
from cutjit.codegen.families.hopper_fp4.plan import TILE_K
from cutjit.codegen.families.hopper_fp8 import cost
from cutjit.codegen.families.hopper_fp8.plan import TILES, Plan, mma_widths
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
from cutjit.codegen.formats import FLOAT_SCALED_FORMATS, FORMATS, FP4_FORMATS, OUT_DTYPES
from cutjit.codegen.gpus import Gpu

_TOKEN_FORMATS = ("fp8_rowwise", "fp8_1x128")
_FLOAT_SCALES = Legal(["row_major"], "float32 scales have no other layout")


def _a_layout(config: KernelConfig) -> Legal:
    can_gather = bool(config.quantize_a) and config.grouping == "offsets"
    return Legal(
        ["row_major", *["indexed"] * can_gather],
        "A is read with K contiguous, and is indexed only as it is rounded, and with offsets",
    )


def _b_layout(config: KernelConfig) -> Legal:
    return Legal(
        ["row_major", *["aiter"] * (config.b in FP4_FORMATS)],
        "data runs along K, and the prepared layout is for a 16-bit A; give prepare the a_format",
    )


def _b_scale_layout(config: KernelConfig) -> Legal | None:
    return fp4_products.scale_layouts(config.b, config.b_layout) if config.b in FP4_FORMATS else _FLOAT_SCALES


class HopperFp8(Family):
    name = "hopper_fp8"
    archs = ("sm_90a",)
    priority = 10
    rules: Mapping[str, Rule] = {
        "schedule": only("promote", because="each K tile's sums are promoted to float32 with its scales"),
        "quantize_a": lambda config: (
            Legal(["fused"], "a plain A is rounded") if config.a in OUT_DTYPES else None
        ),
        "a_format": lambda config: Legal(_TOKEN_FORMATS, "tokens are fp8") if config.a_format else None,
        "out_dtype": float_outputs,
        "epilogue": only("acc", because="any epilogue will do"),
        "grouping": groupings,
        "a_layout": _a_layout,
        "b_layout": _b_layout,
        "a_scale_layout": lambda config: None if config.quantize_a else _FLOAT_SCALES,
        "b_scale_layout": _b_scale_layout,
        "tile": only(
            *TILES,
            because=f"M is a width of wgmma, N is 64, 128 or 192, K is {TILE_K}, and the sums must fit in "
            "registers: beside N=192, M is at most 128",
        ),
        **hopper_fp4.SHARING_RULES,
        "stages": lambda config: hopper_fp4.stages_of(Plan.of(config)),
    }

    def serves(self, config: KernelConfig) -> bool:
        tokens = config.rounded_format if config.a in OUT_DTYPES else config.a
        takes_b = config.b in (*FLOAT_SCALED_FORMATS, *FP4_FORMATS)
        return config.operation.has_n and takes_b and tokens in _TOKEN_FORMATS

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemm = KernelConfig(op="gemm", arch=arch, schedule="promote")
        grouped, rounded = gemm.replace(op="grouped_gemm"), {"a": "bfloat16", "quantize_a": "fused"}
        return [
            gemm.replace(a="fp8_1x128", b="fp8_128x128"),
            gemm.replace(a="fp8_rowwise", b="fp8_rowwise", tile=(16, 128, 128), split_k=2),
            gemm.replace(**rounded, b="mxfp4", a_format="fp8_rowwise", b_scale_layout="128x4"),
            gemm.replace(a="fp8_rowwise", b="nvfp4", out_dtype="float16"),
            grouped.replace(**rounded, b="fp8_128x128", grouping="offsets"),
            grouped.replace(a="fp8_1x128", b="mxfp4", grouping="list", out_dtype="float32"),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        assert config.a is not None
        return hopper_fp4.shared_context(config, Plan.of(config), mma_widths(config)) | {
            "source": FORMATS[config.a if config.quantize_a else "float8_e4m3fn"].cpp_type,
            "token_format": FORMATS[config.rounded_format or config.a].cpp_type,
            "has_fp4": config.b in FP4_FORMATS,
        }

    def fusion_refusal(self, config: KernelConfig) -> str | None:
        return None

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        return hopper_fp4.FAMILY.refusal(config, shape)

    def alignment(self, config: KernelConfig) -> Alignment:
        return Alignment(b_bytes=8 if config.b in FP4_FORMATS and config.b_layout == "row_major" else 16)

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return shortlist.tiles_and_splits(config, has_expert_tiles=True)

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        return cost.Model(config, gpu, cost.COSTS).estimate_us


FAMILY = HopperFp8()
