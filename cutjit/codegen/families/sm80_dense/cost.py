"""What a kernel of the sm80_dense family costs, and which configs are worth weighing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cutjit.codegen import warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.costs import overlapped, tile_rows
from cutjit.codegen.families.sm80_dense.plan import Plan, legal_tiles
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import FORMATS
from cutjit.codegen.gpus import TARGETS, Gpu


@dataclass(frozen=True)
class Costs:
    """Derived from data sheets and from counts of instructions, not fitted. Cycles are a scheduler's."""

    fixed_us: float = 3.0
    memory_slowdown: float = 1.15
    memory_latency_us: float = 0.9
    l2_bytes_per_cycle: float = 32.0
    """For each SM."""
    mma_cycles: float = 6.5
    """For 16 x 8 x 16, where the tensor cores are faster than `mma.sync` can drive them."""
    widen_cycles: float = 6.0
    """For each pair of fp8 numbers that a thread converts."""
    shuffle_cycles: float = 4.0
    """More for each such pair that meets a 16-bit A."""
    stage_cycles: float = 150.0
    """A stage's barrier, and the wait for its first fragments. Other blocks fill the gaps."""
    sum_cycles: float = 10.0
    """For each sum that a thread finishes."""
    split_us: float = 2.0
    """The launch of the kernel that adds up the parts."""


COSTS = Costs()

_SMEM_BYTES_PER_CYCLE = 128

# Each is a tile's M and N, and the ways to split its K.
_CANDIDATES = (
    ((128, 256), (1,)),
    ((128, 128), (1,)),
    ((64, 128), (1, 4)),
    ((64, 64), (1,)),
    ((32, 64), (1, 4)),
    ((16, 64), (1, 4)),
)


def shortlist(config: KernelConfig) -> Iterable[Mapping[str, Any]]:
    """Each has the deepest stages; a tall one, the deepest that leave two warps for every scheduler."""
    for sides, splits in _CANDIDATES:
        plans = [Plan.of(config, tile) for tile in legal_tiles(config) if tile[:2] == sides]
        if sides[0] >= 64:
            plans.sort(key=lambda plan: plan.blocks_per_sm * plan.threads < 2 * warp.SCHEDULER_THREADS)
        yield from ({"tile": plan.tile, "split_k": split_k} for plan in plans[:1] for split_k in splits)


def _stage_cycles(config: KernelConfig, plan: Plan, costs: Costs) -> float:
    """How long one block's stage occupies an SM's tensor cores, schedulers, shared memory or L2 port."""
    target, (m, n, k), (a_bytes, b_bytes) = TARGETS[str(config.arch)], plan.tile, plan.element_bytes
    (warp_m, warp_n), warps = plan.warp, plan.threads // 32
    is_native_fp8 = a_bytes == 1 and target.has_fp8_mma
    mmas = m * n * k / (16 * 8 * 16) / (1 + (is_native_fp8 and target.mma_sync_cycles > 0))
    widened = 0 if is_native_fp8 else (warp_m * (a_bytes == 1) + warp_n * (b_bytes == 1)) * k / 64
    pair_cycles = costs.widen_cycles + costs.shuffle_cycles * (a_bytes == 2)
    promoted = 2 * plan.promotes * warp_m * warp_n / 32
    read_bytes = warps * k * (warp_m * a_bytes + warp_n * b_bytes)
    return overlapped(
        mmas * (target.mma_sync_cycles or costs.mma_cycles) / 4,
        (2 * mmas + warps * (widened * pair_cycles + promoted)) / 4,
        max(
            (read_bytes + plan.stage_bytes) / _SMEM_BYTES_PER_CYCLE,
            plan.stage_bytes / costs.l2_bytes_per_cycle,
        ),
        sharpness=4,
    )


class Model:
    """One kernel's time on one GPU."""

    def __init__(self, config: KernelConfig, gpu: Gpu, costs: Costs = COSTS) -> None:
        assert config.split_k and config.out_dtype
        self._gpu, self._costs, self._split_k = gpu, costs, config.split_k
        self._plan = plan = Plan.of(config)
        self._fits, self._blocks_per_sm = plan.smem_bytes <= gpu.smem_bytes, plan.blocks_per_sm
        self._stage_cycles = _stage_cycles(config, plan, costs)
        # A block of fewer than four warps leaves schedulers idle.
        self._lone_cycles = self._stage_cycles * max(warp.SCHEDULER_THREADS / plan.threads, 1)
        self._finish_cycles = costs.sum_cycles * plan.tile[0] * plan.tile[1] / warp.SCHEDULER_THREADS
        self._flying_bytes = (plan.stages - 1) * plan.operand_stage_bytes[1]
        self._byte_us = costs.memory_slowdown * warp.memory_us(1, gpu)
        dtypes = (config.out_dtype, *(each.dtype for each in config.operands))
        self._result_bytes = sum(FORMATS[dtype].element_bytes for dtype in dtypes if dtype)

    def estimate_us(self, shape: Shape) -> float:
        if not self._fits:
            return math.inf
        (tile_m, tile_n, tile_k), split_k, costs = self._plan.tile, self._split_k, self._costs
        tiles = shape.batch * tile_rows(shape.m, shape.groups, tile_m) * math.ceil(shape.n / tile_n)
        blocks = max(tiles * split_k, 1)
        sm_blocks = math.ceil(blocks / self._gpu.sm_count)
        stages = math.ceil(shape.k / (tile_k * split_k))
        busy_cycles = sm_blocks * (stages * self._stage_cycles + self._finish_cycles)
        lone_cycles = stages * (self._lone_cycles + costs.stage_cycles) + self._finish_cycles
        cycles = max(busy_cycles, math.ceil(sm_blocks / self._blocks_per_sm) * lone_cycles)

        a_bytes, b_bytes = self._plan.element_bytes
        weight_bytes = shape.batch * min(shape.groups, shape.m) * shape.n * shape.k * b_bytes
        other_bytes = shape.batch * shape.m * (shape.k * a_bytes + shape.n * self._result_bytes)
        flying_bytes = min(blocks, self._gpu.sm_count * self._blocks_per_sm) * self._flying_bytes
        work_us = overlapped(
            cycles / self._gpu.clock_ghz / 1e3,
            (weight_bytes + other_bytes) * self._byte_us,
            weight_bytes / flying_bytes * costs.memory_latency_us,
            sharpness=4,
        )
        adding_us = costs.split_us + 4 * blocks * tile_m * tile_n * self._byte_us
        return costs.fixed_us + work_us + adding_us * (split_k > 1)
