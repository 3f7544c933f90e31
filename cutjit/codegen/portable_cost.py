"""What a kernel of the portable family costs, and which configs are worth weighing.

It decodes with ordinary instructions, so an SM can be as short of issue slots as the GPU is of bandwidth.
The constants were fitted to a sweep of tiles over language models' layer shapes on an H100.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import FP4_FORMATS
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.portable_plan import Plan

_FIXED_US = 1.3
# A warp reads only 64 bytes of a row at a time.
_MEMORY_SLOWDOWN = 1.12

# A scheduler's cycles for one warp: for each 8 weights of a thread, each mma, each 8 elements of A that a
# thread stages, each sum that it finishes, and the exchange of sums in a cluster.
_WORD_CYCLES = {"nvfp4": 23.3, "mxfp4": 29.0}
_MMA_CYCLES = 5.3
_COPY_CYCLES = 32.0
_DECODE_CYCLES = 49.0
_QUANTIZE_CYCLES = {"nvfp4": 257.0, "mxfp4": 100.0}
_SUM_CYCLES = 8.5
_CLUSTER_CYCLES = 590.0

# A slice takes a lone warp this latency, plus this share of its issue cycles. Other warps fill the gaps.
_SLICE_LATENCY_CYCLES = 715.0
_DEPENDENT_SHARE = 0.94
# Ending one wave of blocks and starting the next.
_WAVE_CYCLES = 1930.0

# The least cycles between two mmas, by the data sheets' rates with fp32 sums, where that can be the limit.
_TENSOR_CORE_CYCLES = {"sm_80": 8.0, "sm_89": 16.0, "sm_120a": 16.0}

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
    ("mma_32", (64, 128, 256), (1, 2)),
    ("mma_32", (64, 128, 128), (1,)),
)


def shortlist() -> Iterable[Mapping[str, Any]]:
    return [
        {"schedule": schedule, "tile": tile, "split_k": split_k}
        for schedule, tile, splits in _CANDIDATES
        for split_k in splits
    ]


def _slice_cycles(config: KernelConfig, plan: Plan) -> float:
    """The issue cycles of one warp for one slice of K."""
    assert config.b is not None and config.arch is not None
    words = plan.warp_rows / 2
    mmas = words * plan.tile[0] / 8 * plan.planes
    if config.quantize_a:
        octet_cycles = _QUANTIZE_CYCLES[config.b]
    else:
        octet_cycles = _DECODE_CYCLES if config.a in FP4_FORMATS or plan.planes > 1 else _COPY_CYCLES
    issued = words * _WORD_CYCLES[config.b] + mmas * _MMA_CYCLES + plan.staged_octets * octet_cycles
    return max(issued, mmas * _TENSOR_CORE_CYCLES.get(config.arch, 0.0))


def _busiest_sm_blocks(blocks: int, plan: Plan, gpu: Gpu) -> int:
    usable_sms: float = gpu.sm_count
    if plan.split_k > 2:
        usable_sms = max(usable_sms * (1 - _GPC_SMS % plan.split_k / _GPC_SMS) - plan.split_k, 1)
    evenly = math.ceil(blocks / usable_sms)
    # Blocks that start while the previous grid is draining go wherever there is room, as do large clusters.
    is_crowded = evenly > 1 or (plan.split_k > 2 and 2 * blocks > gpu.sm_count)
    return evenly + (is_crowded and evenly < plan.blocks_per_sm)


def estimate_us(config: KernelConfig, shape: Shape, gpu: Gpu) -> float:
    plan = Plan.of(config)
    tile_m, tile_n, tile_k = plan.tile
    used_groups = min(shape.groups, shape.m)
    # On average a group's last tile is half empty.
    token_tiles = max(math.ceil(shape.m / tile_m + (used_groups - 1) / 2), used_groups)
    blocks = shape.batch * token_tiles * math.ceil(shape.n / tile_n) * plan.split_k
    sm_blocks = _busiest_sm_blocks(blocks, plan, gpu)
    waves = math.ceil(sm_blocks / plan.blocks_per_sm)
    slices = shape.k / (tile_k * plan.split_k)
    slice_cycles = _slice_cycles(config, plan)

    finish_cycles = _SUM_CYCLES * tile_m * plan.warp_rows / 32 + _CLUSTER_CYCLES * (plan.split_k > 1)
    warp_cycles = (slices + math.ceil(slices)) / 2 * slice_cycles + finish_cycles
    issue_cycles = sm_blocks * plan.threads / warp.SCHEDULER_THREADS * warp_cycles
    waiting_cycles = waves * math.ceil(slices) * (_SLICE_LATENCY_CYCLES + _DEPENDENT_SHARE * slice_cycles)
    sm_cycles = warp.overlapped(issue_cycles, waiting_cycles, sharpness=3) + (waves - 1) * _WAVE_CYCLES

    weight_bytes = shape.batch * used_groups * shape.n * shape.k * warp.element_bytes(config.b)
    memory_us = _MEMORY_SLOWDOWN * warp.memory_us(weight_bytes, gpu)
    return _FIXED_US + warp.overlapped(sm_cycles / gpu.clock_ghz / 1e3, memory_us, sharpness=6)
