"""FP4 weights on `mma.sync`: the path of every target for the products that it lacks natively."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import fp4_products, warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families.portable import cost
from cutjit.codegen.families.portable.plan import SLICE_ELEMENTS, WARP_ROWS, Plan, legal_tiles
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
from cutjit.codegen.formats import FP4_FORMATS, HALF_DTYPES
from cutjit.codegen.gpus import ARCHS, TARGETS, Gpu

_DEFAULT_TILE = (64, 128, 128)
_MOST_SPLIT_K = 8


def _quantize_a(config: KernelConfig) -> Legal | None:
    if config.a not in HALF_DTYPES:
        return None
    return Legal([False, "fused"], "A is multiplied as it is, or quantised within the kernel")


def _grouping(config: KernelConfig) -> Legal | None:
    if not (legal := groupings(config)):
        return None
    takes_ids = config.a in HALF_DTYPES and not config.quantize_a
    return Legal([*legal.values, *["ids"] * takes_ids], "ids are for a 16-bit A that is multiplied as it is")


def _tile(config: KernelConfig) -> Legal:
    return Legal(
        sorted(legal_tiles(config), key=lambda tile: tile != _DEFAULT_TILE),
        "the extents are powers of two; a block has a warp for every "
        f"{WARP_ROWS[config.schedule or '']} of N "
        f"and {SLICE_ELEMENTS} of K, at most 16 warps, at least N threads and two rows of M for each warp "
        "along N; and it must fit in registers and shared memory",
    )


def _split_k(config: KernelConfig) -> Legal:
    if not TARGETS[str(config.arch)].has_clusters:
        return Legal(
            [1], f"K is split over a cluster, which {config.arch} lacks; a longer tile splits it too"
        )
    return Legal(
        [blocks for blocks in range(1, _MOST_SPLIT_K + 1) if Plan.of(config, split_k=blocks).fits],
        f"K is split over at most {_MOST_SPLIT_K} blocks, whose sums must fit in shared memory",
    )


class Portable(Family):
    name = "portable"
    archs = ARCHS
    priority = 0
    rules: Mapping[str, Rule] = {
        "schedule": only(*WARP_ROWS, because="a warp multiplies 16, 32 or 64 rows of B on mma.sync"),
        "quantize_a": _quantize_a,
        "scale_rounding": fp4_products.scale_rounding,
        "out_dtype": float_outputs,
        "epilogue": only("acc", because="any epilogue will do"),
        "grouping": _grouping,
        "a_layout": fp4_products.a_layouts,
        "b_layout": lambda config: fp4_products.ANY_DATA_LAYOUT,
        "a_scale_layout": lambda config: fp4_products.scale_layouts(config.a, config.a_layout),
        "b_scale_layout": lambda config: fp4_products.scale_layouts(config.b, config.b_layout),
        "tile": _tile,
        "split_k": _split_k,
    }

    def serves(self, config: KernelConfig) -> bool:
        return config.operation.has_n and config.b in FP4_FORMATS and config.a in (config.b, *HALF_DTYPES)

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemm = KernelConfig(op="gemm", arch=arch, schedule="mma_32")
        skinny = gemm.replace(tile=(16, 64, 512))
        grouped = gemm.replace(op="grouped_gemm")
        return [
            gemm.replace(a="nvfp4", b="nvfp4", out_dtype="float16"),
            gemm.replace(a="float16", b="mxfp4"),
            skinny.replace(a="bfloat16", b="nvfp4", b_layout="prepared"),
            skinny.replace(
                a="bfloat16", b="mxfp4", quantize_a="fused", b_layout="aiter", b_scale_layout="aiter"
            ),
            grouped.replace(a="bfloat16", b="mxfp4", grouping="offsets"),
            grouped.replace(a="mxfp4", b="mxfp4", grouping="list", a_scale_layout="128x4"),
            grouped.replace(a="bfloat16", b="nvfp4", grouping="offsets", a_layout="indexed"),
            grouped.replace(a="bfloat16", b="nvfp4", grouping="ids", tile=(8, 64, 512)),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        return {
            "plan": Plan.of(config),
            "tokens": warp.cpp_source(config, "a"),
            "weights": warp.cpp_matrix(config, "b"),
            **warp.common_context(config),
        }

    def fusion_refusal(self, config: KernelConfig) -> str | None:
        return None

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        return warp.refusal(config, shape)

    def alignment(self, config: KernelConfig) -> Alignment:
        return warp.alignment(config)

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return cost.shortlist(config)

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        return cost.Model(config, gpu).estimate_us


FAMILY = Portable()
