"""The time of a tiled, pipelined product: waves of tiles, each bound by tensor cores or by the L2."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutjit.codegen.builder.blocks import Block, ceil_div
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.costs import overlapped, tile_rows
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import Gpu

# Fitted on an H100 to the `dense` benchmark's shapes and five smaller ones, with 14 kernels.
_LAUNCH_US = 2.3
_SET_UP_US = 3.0
"""The kernel that describes the groups, or the memset before stream-K."""
_MEMORY_EFFICIENCY = 0.9
_MEMORY_LATENCY_US = 0.9
_L2_BYTES_PER_SM_CLOCK = 38.5
_POWER_CLOCKS_PER_L2_BYTE = 0.0068
"""A full card is held back by its power limit, and moving data takes much of the power."""
_SHARPNESS = 4
_STREAM_K_SLOWDOWN = 1.05
"""Blocks that are at different places along K share less in the L2."""
_HANDOVER_US = 1.6
"""From one part of a split tile to the next, besides moving the sums."""
_HANDOVER_BYTES_PER_US = 130e3

_USABLE_SHARE_OF_SMS = 0.91
"""Clusters of more than two blocks leave some SMs of each GPC idle."""


@dataclass(frozen=True)
class Pace:
    """What one SM needs for the parts of a tile."""

    stage_clocks: float
    epilogue_clocks: float
    hides_epilogue: bool
    """Whether a tile's epilogue runs beside the next tile's mainloop."""


def _cluster_tiles(config: KernelConfig, block: Block, shape: Shape) -> int:
    assert config.cluster
    sides = (block.rows * config.cluster[0], block.tile[1] * config.cluster[1])
    rows, columns = sides[::-1] if block.product.is_swapped else sides
    return tile_rows(shape.m, shape.groups, rows) * ceil_div(shape.n, columns) * shape.batch


def _memory_us(config: KernelConfig, block: Block, shape: Shape, gpu: Gpu, blocks: int) -> float:
    """Streaming the operands once, as fast as the memory and the loads in flight allow."""
    assert config.stages and config.cluster
    product = block.product
    a_bytes = shape.m * shape.k * product.bits / 8
    b_bytes = shape.n * min(shape.groups, shape.m) * shape.k * product.bits / 8
    output_bytes = shape.m * shape.n / product.sums * product.out_bits / 8 * (1 + product.matrices)
    bandwidth_us = (a_bytes + b_bytes + output_bytes) / (_MEMORY_EFFICIENCY * gpu.memory_gb_per_s * 1e3)
    b_rows = block.rows / config.cluster[1] if product.is_swapped else block.mma_columns / config.cluster[0]
    b_stage_bytes = b_rows * block.tile[2] * product.bits / 8
    latency_us = b_bytes / (blocks * config.stages * b_stage_bytes) * _MEMORY_LATENCY_US
    return shape.batch * overlapped(bandwidth_us, latency_us, sharpness=_SHARPNESS)


def _l2_stage_bytes(config: KernelConfig, block: Block) -> float:
    """What one block's stage costs the L2, from which a multicast is read once."""
    assert config.cluster
    own_rows = block.rows / config.cluster[1] + block.mma_columns / config.cluster[0]
    return block.stage_bytes * own_rows / (block.rows + block.mma_columns // block.sharers)


def estimate_us(config: KernelConfig, block: Block, pace: Pace, gpu: Gpu, shape: Shape) -> float:
    """`config` is in the MMA's axes, and `shape` in the caller's, with the gate's rows and up's as N."""
    assert config.cluster and config.split_k
    cluster_size = math.prod(config.cluster)
    slots = max(int(gpu.sm_count * (1 if cluster_size <= 2 else _USABLE_SHARE_OF_SMS)) // cluster_size, 1)
    units = max(_cluster_tiles(config, block, shape), 1) * config.split_k
    is_stream_k = config.tile_scheduler == "stream_k"
    if is_stream_k and config.split_k == 1:
        busy, waves, handovers = slots, units / slots * _STREAM_K_SLOWDOWN, ceil_div(slots, units)
    else:
        busy, waves, handovers = min(units, slots), ceil_div(units, slots), config.split_k - 1

    l2_bytes = _l2_stage_bytes(config, block) * units / waves * cluster_size / gpu.sm_count
    stage_clocks = max(
        pace.stage_clocks + l2_bytes * _POWER_CLOCKS_PER_L2_BYTE, l2_bytes / _L2_BYTES_PER_SM_CLOCK
    )
    mainloop_clocks = ceil_div(shape.k, block.tile[2] * config.split_k) * block.passes * stage_clocks
    hidden_clocks = min(mainloop_clocks, pace.epilogue_clocks) * pace.hides_epilogue
    clocks = waves * (mainloop_clocks + pace.epilogue_clocks - hidden_clocks) + hidden_clocks
    memory_us = _memory_us(config, block, shape, gpu, busy * cluster_size)
    work_us = overlapped(clocks / (gpu.clock_ghz * 1e3), memory_us, sharpness=_SHARPNESS)

    # Partial sums are added one after another, so that the result is repeatable.
    handover_us = _HANDOVER_US + block.rows * block.tile[1] * 4 / _HANDOVER_BYTES_PER_US
    set_up_us = _SET_UP_US * (block.product.is_grouped or is_stream_k)
    return _LAUNCH_US + set_up_us + work_us + handovers * handover_us
