"""What a Hopper FP4 kernel costs, and which configs are worth weighing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.hopper.plan import TILE_K, Plan


def shortlist(config: KernelConfig) -> Iterable[Mapping[str, Any]]:
    return [
        {"tile": (m, n, TILE_K), "split_k": split_k}
        for m, n in ((16, 128), (64, 128), (128, 128), (128, 256))
        for split_k in (1, 2, 4)
    ]


def estimate_us(config: KernelConfig, shape: Shape, gpu: Gpu) -> float:
    plan = Plan.of(config)
    tile_rows = math.ceil(shape.m / plan.tile_m + (shape.groups - 1) / 2) * shape.batch
    blocks = tile_rows * math.ceil(shape.n / plan.tile_n) * plan.split_k
    k_tiles = math.ceil(shape.k / TILE_K / plan.split_k)
    cycles = 128 + plan.tile_n / 8 * max(plan.tile_m / 2, 40)
    fixed_us = 3.0 + (plan.split_k > 1) * plan.tile_m * plan.tile_n / 16384
    return math.ceil(blocks / gpu.sm_count) * (k_tiles * cycles / gpu.clock_ghz / 1e3 + fixed_us)
