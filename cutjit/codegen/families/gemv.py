"""An FP4 matrix times a vector, on every target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import fp4_products, warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Alignment, Family, Legal, Rule, Shape, float_outputs, only
from cutjit.codegen.formats import FP4_FORMATS, HALF_DTYPES
from cutjit.codegen.gpus import ARCHS, Gpu

# A 16-bit vector's piece is four times the matrix's, so more rows share it. From gemv on an H100.
_TEAM_ROWS = {"gemv_dp4a": 4, "gemv_mma": 8}
_DEFAULT_TILE = (8, 1, 2048)


def _tile(config: KernelConfig) -> Legal:
    rows = _TEAM_ROWS[config.schedule or ""]
    tiles = [
        (m, 1, k)
        for m in (4, 8, 16, 32, 64, 128)
        for k in (256, 512, 1024, 2048, 4096, 8192)
        if m >= rows and 32 <= m // rows * k // warp.PIECE_ELEMENTS <= 256
    ]
    return Legal(
        sorted(tiles, key=lambda tile: tile != _DEFAULT_TILE),
        f"a thread takes {rows} rows by {warp.PIECE_ELEMENTS} of K, a block has 32 to 256 threads, M and K "
        "are powers of two, N is 1, and K is at least 256",
    )


def _schedule(config: KernelConfig) -> Legal:
    if config.b in FP4_FORMATS and config.a_layout != "prepared":
        return Legal(["gemv_dp4a", "gemv_mma"], "the products are summed by dp4a or on the tensor cores")
    return Legal(["gemv_mma"], "dp4a needs an FP4 vector and a matrix that is not prepared")


class Gemv(Family):
    name = "gemv"
    archs = ARCHS
    priority = 5
    rules: Mapping[str, Rule] = {
        "schedule": _schedule,
        "out_dtype": float_outputs,
        "epilogue": only("acc", because="any epilogue will do"),
        "a_layout": lambda config: (
            Legal(["row_major", "aiter"], "dp4a cannot read prepared data")
            if config.schedule == "gemv_dp4a"
            else fp4_products.DATA_LAYOUTS
        ),
        "b_layout": only("row_major", because="the vector is contiguous"),
        "a_scale_layout": lambda config: fp4_products.scale_layouts(config.a, config.a_layout),
        "b_scale_layout": lambda config: fp4_products.scale_layouts(config.b, config.b_layout),
        "tile": _tile,
    }

    def serves(self, config: KernelConfig) -> bool:
        return config.op == "gemv" and config.a in FP4_FORMATS and config.b in (config.a, *HALF_DTYPES)

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemv = KernelConfig(op="gemv", arch=arch)
        return [
            gemv.replace(a="nvfp4", b="nvfp4", out_dtype="float16", schedule="gemv_dp4a"),
            gemv.replace(a="mxfp4", b="mxfp4", a_scale_layout="128x4", schedule="gemv_dp4a"),
            gemv.replace(a="nvfp4", b="bfloat16", a_layout="prepared", schedule="gemv_mma"),
            gemv.replace(a="mxfp4", b="float16", out_dtype="float32", schedule="gemv_mma"),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        is_integer = config.schedule == "gemv_dp4a"
        return {
            "matrix": warp.cpp_matrix(config, "a"),
            "vector": warp.cpp_matrix(config, "b") if is_integer else warp.cpp_source(config, "b"),
            "dot": "IntegerDot" if is_integer else "MmaDot",
            "team_rows": _TEAM_ROWS[config.schedule or ""],
            **warp.common_context(config),
        }

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        return warp.refusal(config, shape)

    def alignment(self, config: KernelConfig) -> Alignment:
        return warp.alignment(config)

    def estimate_us(self, config: KernelConfig, shape: Shape, gpu: Gpu) -> float:
        matrix_bytes = shape.batch * shape.m * shape.k * warp.element_bytes(config.a)
        return 2.0 + matrix_bytes / (0.9e3 * gpu.memory_gb_per_s)


FAMILY = Gemv()
