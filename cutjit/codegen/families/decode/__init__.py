"""The exact decoding of a narrow operand to 16 bits, in front of a dense product, on every target."""

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import fp4_products, warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.decoding import DECODED_DTYPES
from cutjit.codegen.family import Alignment, Estimator, Family, Legal, Rule, Shape
from cutjit.codegen.formats import (
    BLOCK_FORMATS,
    DATA_LAYOUTS,
    FORMATS,
    FP4_FORMATS,
    FP8_DTYPES,
    SCALE_LAYOUTS,
)
from cutjit.codegen.gpus import ARCHS, Gpu

# Derived, not fitted: a kernel that mostly writes is taken to reach this share of the rate of one that reads.
_WRITING_EFFICIENCY = 0.85
_LAUNCH_US = 2.5


def _out_dtype(config: KernelConfig) -> Legal:
    return Legal(DECODED_DTYPES[str(config.a)], f"these hold every value of {config.a}")


def _a_layout(config: KernelConfig) -> Legal:
    is_packed = config.a in FP4_FORMATS
    return fp4_products.ANY_DATA_LAYOUT if is_packed else Legal(["row_major"], "fp8 is read along its rows")


def _a_scale_layout(config: KernelConfig) -> Legal | None:
    if config.out_dtype in BLOCK_FORMATS:
        return None  # The product reads the scales.
    if FORMATS[str(config.a)].has_float_scales:
        return Legal(["row_major"], "float32 scales have no other layout")
    return fp4_products.scale_layouts(config.a, config.a_layout)


def _cpp_row(config: KernelConfig) -> str:
    """Among those of templates/decode/formats.cuh."""
    format = FORMATS[str(config.a)]
    if config.a in FP8_DTYPES:
        return f"PlainRow<Fp8Codes<{format.cpp_type}>>"
    if config.out_dtype in BLOCK_FORMATS:
        return f"PlainRow<Fp4Codes<{DATA_LAYOUTS[str(config.a_layout)].cpp_tag}>>"
    if format.has_float_scales:
        return "ScaledRow"
    layout, scales = DATA_LAYOUTS[str(config.a_layout)], SCALE_LAYOUTS[str(config.a_scale_layout)]
    if format.has_global_scale:
        return f"Nvfp4Row<{layout.cpp_tag}, {scales.cpp_tag}>"
    codes = f"Fp4Codes<{layout.cpp_tag}>" if config.a in FP4_FORMATS else "Fp8Codes<__nv_fp8_e4m3>"
    return f"MxRow<{codes}, {scales.cpp_tag}>"


class Decode(Family):
    name = "decode"
    archs = ARCHS
    rules: Mapping[str, Rule] = {
        "out_dtype": _out_dtype,
        "a_layout": _a_layout,
        "a_scale_layout": _a_scale_layout,
    }

    def serves(self, config: KernelConfig) -> bool:
        return config.op == "decode" and config.a in DECODED_DTYPES

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemm = KernelConfig(op="gemm", arch=arch, decoding="separate", schedule="multistage")
        grouped = gemm.replace(op="grouped_gemm")
        return [
            gemm.replace(a="bfloat16", b="nvfp4", b_layout="prepared"),
            gemm.replace(a="mxfp8", b="mxfp4", a_scale_layout="128x4", b_scale_layout="aiter"),
            gemm.replace(a="float8_e4m3fn", b="float8_e5m2"),
            grouped.replace(a="float16", b="fp8_rowwise", epilogue="silu(gate) * up", gating="halves"),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        element = FORMATS[FORMATS[str(config.out_dtype)].element_dtype]
        return warp.common_context(config) | {"row": _cpp_row(config), "output": element.cpp_type}

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        tile = DATA_LAYOUTS[str(config.a_layout)]
        if shape.k % (multiple := max(tile.columns, FORMATS[str(config.a)].k_multiple)):
            return f"K={shape.k} must be a multiple of {multiple}"
        if shape.m % tile.rows:
            return f"M={shape.m} must be a multiple of {tile.rows}"
        return warp.extent_refusal(shape)

    def alignment(self, config: KernelConfig) -> Alignment:
        return Alignment(a_bytes=8 if config.a_layout == "row_major" else 16)

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        element_bytes = sum(FORMATS[str(each)].element_bytes for each in (config.a, config.out_dtype))
        element_us = warp.memory_us(element_bytes, gpu) / _WRITING_EFFICIENCY
        return lambda shape: _LAUNCH_US + shape.batch * shape.m * shape.k * element_us


FAMILY = Decode()
