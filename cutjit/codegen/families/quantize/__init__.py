"""Quantisation to the block-scaled formats, and conversions between their layouts, on every target."""

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Estimator, Family, Legal, Rule, Shape
from cutjit.codegen.formats import (
    BLOCK_FORMATS,
    BYTE_SCALED_FORMATS,
    DATA_LAYOUTS,
    ELEMENT_BITS,
    FLOAT_SCALED_FORMATS,
    FORMATS,
    FP4_FORMATS,
    OUT_DTYPES,
    SCALE_LAYOUTS,
    has_scale_rounding,
)
from cutjit.codegen.gpus import ARCHS, TARGETS, Gpu

_ROUNDINGS = ("even", "floor", "ceil")


def _converts(config: KernelConfig) -> bool:
    return config.a in BYTE_SCALED_FORMATS


def _out_dtype(config: KernelConfig) -> Legal:
    if _converts(config):
        return Legal([config.a], "a block-scaled a changes its layouts and keeps its format")
    return Legal(list(BLOCK_FORMATS), "a quantisation writes a block-scaled format")


def _scale_rounding(config: KernelConfig) -> Legal | None:
    if _converts(config) or not has_scale_rounding(config.out_dtype):
        return None
    return Legal(_ROUNDINGS, "these are the rules for power-of-two scales")


def _scale_layout(config: KernelConfig) -> Legal:
    if config.out_dtype in FLOAT_SCALED_FORMATS:
        return Legal(["row_major"], "float32 scales have no other layout")
    native = "128x4" if TARGETS[str(config.arch)].has_block_scaled_mma else "row_major"
    return Legal(sorted(SCALE_LAYOUTS, key=lambda name: name != native), "these are the layouts of scales")


def _data_layout(config: KernelConfig) -> Legal:
    if config.a in FP4_FORMATS:
        return Legal(list(DATA_LAYOUTS), "blocks run along K, which must be contiguous")
    return Legal(["row_major"], "only a conversion of 4-bit data reads or writes another layout")


def _encoder(config: KernelConfig) -> str:
    if config.out_dtype in FLOAT_SCALED_FORMATS:
        return FORMATS[config.out_dtype].cpp_type
    if config.scale_rounding is None:
        return "Nvfp4Encoder"
    return (
        f"MxEncoder<{ELEMENT_BITS[str(config.out_dtype)]}, ScaleRounding::k{config.scale_rounding.title()}>"
    )


class Quantize(Family):
    name = "quantize"
    archs = ARCHS
    rules: Mapping[str, Rule] = {
        "out_dtype": _out_dtype,
        "scale_rounding": _scale_rounding,
        "a_layout": _data_layout,
        "a_scale_layout": lambda config: _scale_layout(config) if _converts(config) else None,
        "out_layout": _data_layout,
        "out_scale_layout": _scale_layout,
    }

    def serves(self, config: KernelConfig) -> bool:
        return config.op == "quantize" and (config.a in OUT_DTYPES or _converts(config))

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        base = KernelConfig(op="quantize", arch=arch)
        return [
            base.replace(a="bfloat16", out_dtype="nvfp4", out_scale_layout="128x4"),
            base.replace(a="float16", out_dtype="mxfp4", out_scale_layout="aiter"),
            base.replace(a="float32", out_dtype="mxfp8", out_scale_layout="row_major", scale_rounding="ceil"),
            *(base.replace(a="bfloat16", out_dtype=format) for format in FLOAT_SCALED_FORMATS),
            base.replace(
                a="nvfp4", a_scale_layout="row_major", out_layout="prepared", out_scale_layout="128x4"
            ),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        return {
            "converts": _converts(config),
            "has_float_scales": config.out_dtype in FLOAT_SCALED_FORMATS,
            "overlap": TARGETS[str(config.arch)].has_dependent_launch,
            "block": BLOCK_FORMATS[str(config.out_dtype)].block,
            "source": FORMATS[str(config.a)].cpp_type,
            "encoder": _encoder(config),
            "scale_layouts": SCALE_LAYOUTS,
            "data_layouts": DATA_LAYOUTS,
        }

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        out = BLOCK_FORMATS[str(config.out_dtype)]
        bits = 8 * out.scale_bytes * (2 if _converts(config) else 1)
        if not _converts(config) or config.a_layout != config.out_layout:
            bits += ELEMENT_BITS[str(config.a)] + out.element_bits
        return lambda shape: (
            1.5 + shape.batch * shape.m * shape.k * bits / 8 / (0.9 * gpu.memory_gb_per_s * 1e3)
        )

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        layouts = (config.a_layout, config.out_layout)
        block = BLOCK_FORMATS[str(config.out_dtype)].k_multiple
        k_multiple = 64 if "aiter" in layouts else 32 if "prepared" in layouts else block
        if shape.k % k_multiple:
            return f"K={shape.k} must be a multiple of {k_multiple}"
        if "aiter" in layouts and shape.m % 16:
            return f"M={shape.m} must be a multiple of 16 for aiter's data layout"
        return None


FAMILY = Quantize()
