"""The time of a tiled, pipelined product: waves of tiles, each bound by tensor cores or by the L2."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutjit.codegen.builder.blocks import Block, ceil_div
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import Gpu

_LAUNCH_US = 2.5
_SET_UP_US = 3.0
"""The kernel that describes the groups, or the memset before stream-K."""
_MEMORY_EFFICIENCY = 0.9
_L2_BYTES_PER_SM_CLOCK = 42
_SMS_PER_GPC = 16
_REDUCTION_BYTES_PER_US = 40e3


@dataclass(frozen=True)
class Pace:
    """What one SM needs for the parts of a tile."""

    stage_clocks: float
    epilogue_clocks: float
    hides_epilogue: bool
    """Whether a tile's epilogue runs beside the next tile's mainloop."""


def _cluster_tiles(config: KernelConfig, block: Block, shape: Shape) -> int:
    assert config.cluster
    rows = block.rows * config.cluster[0]
    # Groups are uneven: on average each leaves half of its last tile empty.
    down = ceil_div(shape.m, rows)
    if shape.groups > 1:
        down = max(shape.m // rows + ceil_div(shape.groups, 2), min(shape.groups, shape.m))
    return down * ceil_div(shape.n, block.columns * config.cluster[1]) * shape.batch


def _memory_us(block: Block, shape: Shape, gpu: Gpu) -> float:
    product = block.product
    input_bytes = (shape.m + shape.n * min(shape.groups, shape.m)) * shape.k * product.bits / 8
    output_bytes = shape.m * shape.n * product.out_bits / 8 * (1 + ("c" in product.operands))
    return shape.batch * (input_bytes + output_bytes) / (_MEMORY_EFFICIENCY * gpu.memory_gb_per_s * 1e3)


def estimate_us(config: KernelConfig, block: Block, pace: Pace, shape: Shape, gpu: Gpu) -> float:
    assert config.cluster and config.split_k
    cluster_size = math.prod(config.cluster)
    # Clusters of more than two do not fit the odd SMs of a GPC.
    usable_sms = gpu.sm_count if cluster_size <= 2 else gpu.sm_count - gpu.sm_count // _SMS_PER_GPC * 1.5
    slots = max(int(usable_sms) // cluster_size, 1)
    tiles = _cluster_tiles(config, block, shape)
    stages = ceil_div(shape.k, block.tile[2])

    units, peers = tiles * config.split_k, config.split_k
    if config.tile_scheduler == "stream_k" and config.split_k == 1:
        busy, waves, peers = slots, tiles / slots, ceil_div(slots, max(tiles, 1)) + 1
    else:
        busy, waves = min(units, slots), ceil_div(units, slots)

    # A multicast is read from the L2 once.
    a_share = block.rows / (block.rows + block.b_rows)
    l2_bytes = block.stage_bytes * (
        a_share / config.cluster[1] + (1 - a_share) * block.sharers / config.cluster[0]
    )
    l2_clocks = l2_bytes * busy * cluster_size / (_L2_BYTES_PER_SM_CLOCK * gpu.sm_count)
    mainloop_clocks = ceil_div(stages, config.split_k) * max(pace.stage_clocks, l2_clocks)
    overlapped_clocks = min(mainloop_clocks, pace.epilogue_clocks) if pace.hides_epilogue else 0
    clocks = waves * (mainloop_clocks + pace.epilogue_clocks - overlapped_clocks) + overlapped_clocks

    fixed_us = _LAUNCH_US + _SET_UP_US * (block.product.is_grouped or config.tile_scheduler == "stream_k")
    # Partial sums are added one after another, so that the result is repeatable.
    reduction_us = (peers - 1) * block.rows * block.columns * 4 / _REDUCTION_BYTES_PER_US
    return fixed_us + max(clocks / (gpu.clock_ghz * 1e3), _memory_us(block, shape, gpu)) + reduction_us
