"""What a kernel of the portable family costs, and which configs are worth weighing.

It decodes with ordinary instructions, so an SM can be as short of issue slots as the GPU is of bandwidth.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cutjit.codegen import warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.costs import overlapped, tile_rows
from cutjit.codegen.families.portable.plan import Plan
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import FORMATS, FP4_FORMATS
from cutjit.codegen.gpus import TARGETS, Gpu


@dataclass(frozen=True)
class Costs:
    """Fitted to timings on an H100 SXM by `python -m benchmarks.cost_fit`. Cycles are a scheduler's."""

    fixed_us: float = 1.08
    memory_slowdown: float = 1.14
    memory_run_bytes: float = 22.8
    """What each run of a row that a block reads costs the memory besides its own bytes."""
    nvfp4_word_cycles: float = 23.6
    """For each 8 weights of a thread."""
    mxfp4_word_cycles: float = 26.4
    mma_cycles: float = 7.0
    """For 16 x 8 x 16, where the tensor cores are faster than `mma.sync` can drive them."""
    read_cycles: float = 13.9
    """For each 8 elements of A that a thread reads from shared memory."""
    copy_cycles: float = 11.5
    """For each 8 elements of A that a thread stages; so too the next two."""
    decode_cycles: float = 32.7
    quantize_cycles: float = 86.5
    sum_cycles: float = 21.0
    """For each sum that a thread holds, and passes on through shared memory."""
    store_cycles: float = 26.8
    """For each element of D that a thread finishes."""
    cluster_cycles: float = 527.0
    slice_latency_cycles: float = 1380.0
    """The least that a slice takes, as only the next one's loads are in flight. Other warps fill the gaps."""
    wave_cycles: float = 1740.0
    """Ending one wave of blocks and starting the next."""


COSTS = Costs()

# Beyond `quantize_cycles`. Not fitted: the timings quantise only to MXFP4.
_NVFP4_EXTRA_QUANTIZE_CYCLES = 137

# A cluster stays within a group of about this many SMs.
_GPC_SMS = 17

# Each is a schedule, a tile and the ways to split its K.
_CANDIDATES = (
    ("mma_16", (8, 32, 512), (1,)),
    ("mma_16", (16, 32, 1024), (1,)),
    ("mma_32", (16, 64, 512), (1, 4)),
    ("mma_32", (16, 64, 1024), (1, 2)),
    ("mma_32", (16, 128, 256), (1,)),
    ("mma_32", (16, 128, 512), (5,)),
    ("mma_32", (32, 64, 512), (1, 2)),
    ("mma_32", (32, 128, 128), (1,)),
    ("mma_32", (64, 128, 256), (1, 2)),
    ("mma_32", (64, 128, 128), (1,)),
    ("mma_32", (64, 256, 128), (1,)),
)
# With ids, a tile has one token.
_CANDIDATES_FOR_IDS = (
    ("mma_16", (8, 32, 256), (1,)),
    ("mma_16", (8, 32, 512), (1,)),
    ("mma_16", (8, 32, 1024), (1,)),
    ("mma_32", (8, 64, 512), (1,)),
)


def shortlist(config: KernelConfig) -> Iterable[Mapping[str, Any]]:
    return [
        {"schedule": schedule, "tile": tile, "split_k": split_k}
        for schedule, tile, splits in (_CANDIDATES_FOR_IDS if config.grouping == "ids" else _CANDIDATES)
        for split_k in splits
    ]


def _slice_cycles(config: KernelConfig, plan: Plan, costs: Costs) -> float:
    """How long one warp's slice of K occupies a scheduler and its tensor core."""
    assert config.arch is not None
    is_nvfp4 = config.b == "nvfp4"
    words = plan.warp_rows / 2
    # Every warp of a team reads all its tokens, however few rows of B it multiplies them by.
    read_octets = plan.tile[0] / 2 * plan.planes
    mmas = read_octets * plan.warp_rows / 8
    if config.quantize_a:
        octet_cycles = costs.quantize_cycles + _NVFP4_EXTRA_QUANTIZE_CYCLES * is_nvfp4
    else:
        octet_cycles = (
            costs.decode_cycles if config.a in FP4_FORMATS or plan.planes > 1 else costs.copy_cycles
        )
    word_cycles = costs.nvfp4_word_cycles if is_nvfp4 else costs.mxfp4_word_cycles
    issued = words * word_cycles + read_octets * costs.read_cycles + plan.staged_octets * octet_cycles
    multiplying = mmas * (TARGETS[config.arch].mma_sync_cycles or costs.mma_cycles)
    return overlapped(issued, multiplying, sharpness=2)


def _finish_cycles(plan: Plan, costs: Costs) -> float:
    """A warp's work after its last slice. The teams and blocks that share a tile's K share its stores."""
    sums = plan.tile[0] * plan.warp_rows / 32
    stores = sums / (plan.teams * plan.split_k)
    return sums * costs.sum_cycles + stores * costs.store_cycles + costs.cluster_cycles * (plan.split_k > 1)


class Model:
    """One kernel's time on one GPU."""

    def __init__(self, config: KernelConfig, gpu: Gpu, costs: Costs = COSTS) -> None:
        assert config.b is not None
        self._gpu, self._costs = gpu, costs
        self._plan = plan = Plan.of(config)
        # A GPU may run a target's code, but have less shared memory than the target.
        self._fits = plan.smem_bytes <= gpu.smem_bytes
        self._blocks_per_sm = plan.blocks_per_sm
        self._scheduler_warps = plan.threads / warp.SCHEDULER_THREADS
        self._slice_cycles = _slice_cycles(config, plan, costs)
        self._lone_slice_cycles = overlapped(self._slice_cycles, costs.slice_latency_cycles, sharpness=3)
        self._finish_cycles = _finish_cycles(plan, costs)
        memory_slowdown = costs.memory_slowdown + costs.memory_run_bytes / (plan.tile[2] / 2)
        self._weight_us = memory_slowdown * warp.memory_us(FORMATS[config.b].element_bytes, gpu)
        self._usable_sms: float = gpu.sm_count
        if plan.split_k > 2:
            self._usable_sms = max(gpu.sm_count * (1 - _GPC_SMS % plan.split_k / _GPC_SMS) - plan.split_k, 1)

    def _busiest_sm_blocks(self, blocks: int) -> int:
        evenly = math.ceil(blocks / self._usable_sms)
        # Blocks that start while the previous grid drains go wherever there is room, as do large clusters.
        is_crowded = evenly > 1 or (self._plan.split_k > 2 and 2 * blocks > self._gpu.sm_count)
        return evenly + (is_crowded and evenly < self._blocks_per_sm)

    def estimate_us(self, shape: Shape) -> float:
        if not self._fits:
            return math.inf
        (tile_m, tile_n, tile_k), split_k, costs = self._plan.tile, self._plan.split_k, self._costs
        tiles = shape.batch * tile_rows(shape.m, shape.groups, tile_m) * math.ceil(shape.n / tile_n)
        sm_blocks = self._busiest_sm_blocks(tiles * split_k)
        waves = math.ceil(sm_blocks / self._blocks_per_sm)
        slices = shape.k / (tile_k * split_k)

        warp_cycles = (slices + math.ceil(slices)) / 2 * self._slice_cycles + self._finish_cycles
        issue_cycles = sm_blocks * self._scheduler_warps * warp_cycles
        waiting_cycles = waves * (math.ceil(slices) * self._lone_slice_cycles + self._finish_cycles)
        sm_cycles = overlapped(issue_cycles, waiting_cycles, sharpness=3) + (waves - 1) * costs.wave_cycles

        memory_us = shape.batch * min(shape.groups, shape.m) * shape.n * shape.k * self._weight_us
        return costs.fixed_us + overlapped(sm_cycles / self._gpu.clock_ghz / 1e3, memory_us, sharpness=4)
