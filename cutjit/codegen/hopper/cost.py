"""What a Hopper FP4 kernel costs, and which configs are worth weighing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import BLOCK_FORMATS, ELEMENT_BITS
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.hopper.plan import TILE_K, Plan, mma_widths

# How many clusters of each size an H100 SXM runs at once, by cudaOccupancyMaxActiveClusters. A cluster
# cannot span two of the chip's groups of SMs, so that some SMs stay idle.
_H100_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}

# M, N and the splits of K of the tiles that won somewhere in sweeps of layer shapes on an H100 SXM.
_TILES = (
    (16, 64, (6,)),
    (16, 128, (1, 2, 3, 6)),
    (32, 128, (1, 2, 3, 6)),
    (64, 64, (1, 2)),
    (64, 128, (1, 2, 3, 6)),
    (128, 64, (1, 2)),
    (128, 128, (1, 2, 3)),
    (128, 256, (1,)),
    (256, 128, (1, 2)),
)
_GROUPED_TILES = ((16, 128, (1, 2)), (32, 128, (1,)), (64, 128, (1,)), (128, 128, (1,)), (96, 256, (1,)))


@dataclass(frozen=True)
class Costs:
    """Fitted on an H100 SXM to the times of many configs and shapes; see docs/hopper-fp4.md."""

    issue_cycles: float = 1.47
    """For each instruction, when all warps of a scheduler compete with each other and with wgmma."""
    issue_share_of_mma: float = 0.527
    """How much of wgmma's time is lost to other instructions."""
    alone_cycles: float = 3.14
    """For each instruction of one warp, which waits for its own results."""
    alone_share_of_mma: float = 0.26
    mma_slowdown: float = 1.04
    two_stage_slowdown: float = 1.27
    memory_efficiency: float = 0.8
    start_us: float = 2.43
    prepass_us: float = 0.982
    prepass_us_per_mb: float = 0.522
    next_wave_us: float = 1.76
    write_us_per_kb: float = 0.01
    reduce_us_per_kb: float = 0.0491


COSTS = Costs()


def shortlist(config: KernelConfig) -> Iterator[Mapping[str, Any]]:
    """Narrow tiles expand A themselves, and wide ones have a prepass unless the weights are prepared."""
    for tile_m, tile_n, splits in _GROUPED_TILES if config.op == "grouped_gemm" else _TILES:
        has_prepass = tile_m >= 64 and config.b_layout != "prepared"
        for split_k in splits:
            yield {
                "schedule": "decode_prepass" if has_prepass else "decode",
                "tile": (tile_m, tile_n, TILE_K),
                "split_k": split_k,
                # Few stages let these smallest blocks share an SM, with each other and with the next launch.
                **({"stages": 4} if tile_n == 64 and tile_m < 64 else {}),
            }


def _word_instructions(config: KernelConfig) -> tuple[int, int]:
    """What a lane issues for eight elements of B, and for eight of A in the expander; counted in the SASS."""
    is_bfloat16 = config.a == "bfloat16" and not config.quantize_a
    weights = 21 if config.b == "mxfp4" else 17 if is_bfloat16 else 15
    if config.quantize_a:
        return weights, 45 if config.b == "mxfp4" else 110
    return weights + (config.b_layout == "prepared"), weights + 3 if config.a == config.b else 7


def _k_tile_cycles(config: KernelConfig, plan: Plan, width: float, blocks_on_sm: int, costs: Costs) -> float:
    """The slowest of the tensor cores, the warp schedulers and one warp, for a K tile of each block."""
    loop_instructions = 60
    weight_instructions, token_instructions = _word_instructions(config)
    consumers = plan.consumer_warpgroups
    consumer = plan.tile_n / 8 / consumers * weight_instructions + loop_instructions
    expander = plan.tile_m / 8 * token_instructions + loop_instructions if plan.expanded_stages else 0
    mma = width * plan.tile_n / 16
    limits = (
        blocks_on_sm * mma * costs.mma_slowdown,
        blocks_on_sm
        * ((consumers * consumer + expander) * costs.issue_cycles + mma * costs.issue_share_of_mma),
        max(consumer, expander) * costs.alone_cycles + mma / consumers * costs.alone_share_of_mma,
    )
    return _soft_max(*limits) * (costs.two_stage_slowdown if config.stages == 2 else 1)


def _soft_max(*limits: float) -> float:
    """Limits that are close hold each other up, so that the result is a little above the largest."""
    return float(sum(limit**8 for limit in limits) ** (1 / 8))


def _tile_rows(config: KernelConfig, shape: Shape) -> tuple[float, float]:
    """How many rows of tiles there are, and the mean width of their wgmmas.

    The sizes of groups are unknown, and taken to spread evenly from half to one and a half times the mean.
    """
    widths = mma_widths(config)
    groups = max(min(shape.groups, shape.m), 1)
    shares = [0.5 + (i + 0.5) / 8 for i in range(8)] if groups > 1 else [1]
    tile_rows = total_width = 0
    for share in shares:
        whole, rest = divmod(max(round(shape.m / groups * share), 1), widths[-1])
        tile_rows += whole + (rest > 0)
        total_width += whole * widths[-1] + (rest and next(width for width in widths if width >= rest))
    return tile_rows / len(shares) * groups * shape.batch, total_width / tile_rows


def estimate_us(config: KernelConfig, shape: Shape, gpu: Gpu, costs: Costs = COSTS) -> float:
    assert config.a and config.b and config.out_dtype and config.stages
    plan = Plan.of(config)
    split_k, per_sm = plan.split_k, plan.blocks_per_sm(config.stages)
    tile_rows, width = _tile_rows(config, shape)
    tiles = tile_rows * math.ceil(shape.n / plan.tile_n)
    one_per_sm = max(_H100_CLUSTERS[split_k] * gpu.sm_count // _H100_CLUSTERS[1], 1)
    fill = tiles / (one_per_sm * per_sm)
    # An uncertain count of tiles leaves the last wave half empty on average.
    waves = max(fill + 0.5 if shape.groups > 1 else math.ceil(fill), 1)
    # Blocks that could share an SM do so even where others are idle, once a launch overlaps the one before.
    blocks_on_sm = per_sm if tiles > one_per_sm / 4 else 1
    k_tiles = math.ceil(shape.k / TILE_K / split_k)
    compute_us = (
        waves * k_tiles * _k_tile_cycles(config, plan, width, blocks_on_sm, costs) / gpu.clock_ghz / 1e3
    )

    matrices = shape.batch * min(shape.groups, shape.m)
    weight_bytes = matrices * shape.n * shape.k * (0.5 + 1 / BLOCK_FORMATS[config.b].block)
    memory_us = weight_bytes / (gpu.memory_gb_per_s * costs.memory_efficiency) / 1e3

    tile_kb = plan.tile_m * plan.tile_n / 1024
    ending_us = tile_kb * ELEMENT_BITS[config.out_dtype] / 8 / split_k * costs.write_us_per_kb
    ending_us += tile_kb * 4 * (split_k - 1) / split_k * costs.reduce_us_per_kb
    fixed_us = costs.start_us + waves * ending_us + (waves - 1) * (split_k > 1) * costs.next_wave_us
    if plan.has_prepass:
        fixed_us += costs.prepass_us + shape.batch * shape.m * shape.k * 2 / 1e6 * costs.prepass_us_per_mb
    return fixed_us + _soft_max(compute_us, memory_us)
