"""16-bit and fp8 products on CUTLASS's multistage mainloop, for every target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families.sm80_dense import cost
from cutjit.codegen.families.sm80_dense.plan import LEAST_STAGES, MOST_STAGES, MOST_THREADS, Plan, legal_tiles
from cutjit.codegen.family import Estimator, Family, Legal, Rule, Shape, float_outputs, groupings, only
from cutjit.codegen.formats import FLOAT_SCALED_FORMATS, FORMATS, FP8_DTYPES, HALF_DTYPES
from cutjit.codegen.gpus import ARCHS, TARGETS, Gpu

_DEFAULT_SIDES = (128, 128)
_MOST_SPLIT_K = 16


def _scale_layout(format: str | None) -> Legal | None:
    return Legal(["row_major"], "float32 scales have no other") if format in FLOAT_SCALED_FORMATS else None


def _tile(config: KernelConfig) -> Legal:
    return Legal(
        sorted(legal_tiles(config), key=lambda tile: tile[:2] != _DEFAULT_SIDES),
        "M is a power of two from 16 and N from 32, both up to 256, and K spans 64 or 128 bytes of A and B; "
        f"a block has at most {MOST_THREADS} threads, each with at most 128 sums (64 with fp8) and at least "
        f"16 bytes of each operand to copy; and {LEAST_STAGES} stages must fit in shared memory",
    )


def _stages(config: KernelConfig) -> Legal:
    plan = Plan.of(config)
    return Legal(
        plan.legal_stages,
        f"there are {LEAST_STAGES} to {MOST_STAGES}, each of {plan.stage_bytes} bytes, in "
        f"{plan.smem_capacity_bytes} bytes of shared memory",
    )


class Sm80Dense(Family):
    name = "sm80_dense"
    archs = ARCHS
    priority = -10
    rules: Mapping[str, Rule] = {
        "schedule": only("multistage", because="there is one mainloop, on cp.async and mma.sync"),
        "out_dtype": float_outputs,
        "epilogue": only("acc", because="any epilogue will do"),
        "grouping": groupings,
        "a_layout": only("row_major", because="A is read with K contiguous"),
        "b_layout": only("row_major", because="B is read with K contiguous"),
        "a_scale_layout": lambda config: _scale_layout(config.a),
        "b_scale_layout": lambda config: _scale_layout(config.b),
        "split_k": only(*range(1, _MOST_SPLIT_K + 1), because=f"K is cut into at most {_MOST_SPLIT_K} parts"),
        "tile": _tile,
        "stages": _stages,
    }

    def serves(self, config: KernelConfig) -> bool:
        if config.b in FLOAT_SCALED_FORMATS:
            return config.operation.has_n and config.a in (*HALF_DTYPES, *FLOAT_SCALED_FORMATS)
        is_half = config.a == config.b and config.a in HALF_DTYPES
        return config.operation.has_n and (is_half or {config.a, config.b} <= set(FP8_DTYPES))

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemm = KernelConfig(op="gemm", a="bfloat16", b="bfloat16", arch=arch, schedule="multistage")
        grouped = gemm.replace(op="grouped_gemm")
        return [
            gemm,
            gemm.replace(a="float16", b="float16", tile=(16, 64, 64), split_k=4),
            gemm.replace(a="float8_e4m3fn", b="float8_e5m2"),
            gemm.replace(b="fp8_128x128"),
            gemm.replace(a="fp8_1x128", b="fp8_128x128", tile=(64, 128, 128)),
            grouped.replace(grouping="offsets", tile=(64, 128, 64)),
            grouped.replace(grouping="list", a="float8_e4m3fn", b="float8_e4m3fn", tile=(32, 64, 128)),
        ]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        formats = [FORMATS[str(each)] for each in (config.a, config.b)]
        return {
            "plan": Plan.of(config),
            "elements": [each.cutlass_type for each in formats],
            "scales": [each.cpp_type if each.block else "NoScales" for each in formats],
            "has_fp8_mma": TARGETS[str(config.arch)].has_fp8_mma,
            **warp.common_context(config),
        }

    def fusion_refusal(self, config: KernelConfig) -> str | None:
        return None

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        return warp.extent_refusal(shape)

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return cost.shortlist(config)

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        return cost.Model(config, gpu).estimate_us


FAMILY = Sm80Dense()
