"""What a Hopper FP4 kernel costs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, sqrt
from typing import NamedTuple

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.costs import likely_group_rows, overlapped
from cutjit.codegen.families.hopper_fp4.plan import TILE_K, Plan, can_narrow, gathers, mma_widths
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import BLOCK_FORMATS, FP4_FORMATS
from cutjit.codegen.gpus import KIB, Gpu

# How many clusters of each size an H100 SXM runs at once, by cudaOccupancyMaxActiveClusters. A cluster
# cannot span two of the chip's groups of SMs, so that some SMs stay idle.
_H100_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}

SHARPNESS = 8
_TWO_STAGE_SLOWDOWN = 1.27
# As in scheduler.cuh.
_LEAST_STREAM_K_STEPS = 4
_NARROW_WAVE_TIME = 0.7


@dataclass(frozen=True)
class Costs:
    """Fitted to timings on an H100 SXM by `python -m benchmarks.cost_fit`."""

    issue_cycles: float = 1.3
    """For each instruction, when all warps of a scheduler compete with each other and with wgmma."""
    issue_share_of_mma: float = 0.509
    """How much of wgmma's time is lost to other instructions."""
    alone_cycles: float = 3.15
    """For each instruction of one warp, which waits for its own results."""
    lone_warpgroup_discount: float = 0.736
    """A tile of N = 64 has one consumer warpgroup, whose wgmmas never wait for another's."""
    alone_share_of_mma: float = 0.516
    mma_slowdown: float = 0.881
    power_slowdown: float = 0.603
    """With every SM's tensor cores busy, the clock drops."""
    power_cycles_per_kb: float = 12.5
    """Reading from the L2 takes power too."""
    shared_stage_discount: float = 0.98
    """It takes less with one row of tiles, where all blocks read the same lines of A at once."""
    gather_instructions_per_row: float = 5.34
    """A loader that gathers slows a K tile as much as these would, for each row past its first pass of 16."""
    memory_efficiency: float = 0.811
    group_slowdown: float = 1.02
    """Uneven groups keep some blocks busy for longer than others."""
    start_us: float = 2.1
    group_us: float = 1.15
    """Reading the offsets and finding the first tile."""
    prepass_us: float = 0.539
    prepass_us_per_mb: float = 0.63
    gather_us_per_mb: float = 0.886
    """For a prepass that only gathers."""
    next_wave_us: float = 1.91
    """For clusters, each of which takes one tile."""
    write_us_per_kb: float = 0.0216
    float32_us_per_kb: float = 0.0159
    """More for such a result."""
    reduce_us_per_kb: float = 0.0485
    handover_us: float = 0.888
    handover_us_per_kb: float = 0.00988
    helper_us_per_kb: float = 0.0136
    stream_k_slowdown: float = 1.06
    """Blocks that are at different places along K share less in the L2."""
    stream_k_slowdown_per_mb: float = 0.00292
    """They also read all of A at once, which may not fit there."""


COSTS = Costs()

Tiling = tuple[float, float, float]
"""Rows of tiles, the mean width of their wgmmas, and the probability of that."""


def _word_instructions(config: KernelConfig) -> tuple[int, int]:
    """What a lane issues for eight elements of B, and for eight of A in the expander; counted in the SASS."""
    is_bfloat16 = config.a == "bfloat16" and not config.quantize_a
    weights = 15 if config.b == "mxfp4" or is_bfloat16 else 14
    if config.quantize_a:
        return weights, 45 if config.b == "mxfp4" else 110
    tokens = {"mxfp4": 21, "nvfp4": 17}.get(str(config.a), 7)
    return weights + (config.b_layout == "prepared" and config.b == "nvfp4"), tokens


def tiling_of(widths: Sequence[int], group_rows: Sequence[int]) -> tuple[int, float]:
    """How many rows of tiles groups of these sizes take, and the mean width of their wgmmas."""
    tile_rows = total_width = 0
    for rows in group_rows:
        count = ceil(rows / widths[-1])
        tile_rows += count
        total_width += count * next(width for width in widths if width * count >= rows)
    return tile_rows, total_width / tile_rows


@functools.lru_cache(maxsize=4096)
def _cuts(widths: tuple[int, ...], m: int) -> list[tuple[int, int, int]]:
    """The rows of tiles, their height and a tile's time, as `cut` in tiling.cuh weighs them."""
    return [(ceil(m / height), height, max(5 * (height + 96), 7 * (height + 32))) for height in widths]


@functools.lru_cache(maxsize=4096)
def _tilings(widths: tuple[int, ...], m: int, batch: int, groups: int, may_be_padded: bool) -> list[Tiling]:
    """What a shape may come to."""
    sample = likely_group_rows(m, groups)
    sampled_rows, width = tiling_of(widths, sample)
    tile_rows, tile_m = sampled_rows / len(sample) * max(min(groups, m), 1) * batch, widths[-1]
    # The largest group may well lie beyond the sample.
    if groups == 1 or 1.75 * m / groups <= tile_m:
        return [(tile_rows, width, 1)]
    # Each large group's last row of tiles is anything from empty to full.
    deviation = sqrt(groups / 12)
    ragged = [max(tile_rows + deviation * z, min(groups, m) * batch) for z in (-1.28, -0.52, 0, 0.52, 1.28)]
    # Many callers pad each group to whole tiles of the 128x4 scale layout. Where they may have, call it even.
    if may_be_padded and m % 128 == 0 and m >= 128 * groups and 128 % tile_m == 0:
        return [*((rows, width, 0.1) for rows in ragged), (m / tile_m * batch, tile_m, 0.5)]
    return [(rows, width, 0.2) for rows in ragged]


class _Tile(NamedTuple):
    """What one tile of the result costs, whatever the problem."""

    kb: float
    alone_cycles: float
    """Of a K tile, for a block that has an SM to itself."""
    crowded_cycles: float
    """The same for a full SM."""
    power_cycles: float


class Model:
    """One kernel's time on one GPU. Selection asks it of many shapes, so what they share is kept."""

    token_bytes = 2
    """Of an element of A as it is multiplied."""

    def __init__(self, config: KernelConfig, gpu: Gpu, costs: Costs = COSTS) -> None:
        assert config.b and config.stages
        self.config, self._gpu, self.costs = config, gpu, costs
        plan, widths = self.planned(config)
        self._plan = plan
        self._can_narrow = can_narrow(config)
        self.widths = tuple(widths)
        self._is_stream_k = config.tile_scheduler == "stream_k"
        self._per_sm = plan.blocks_per_sm(config.stages)
        self._clusters = max(_H100_CLUSTERS[plan.split_k] * gpu.sm_count // _H100_CLUSTERS[1], 1)
        self._start_us = costs.start_us + costs.group_us * bool(config.grouping) * (1 + self._is_stream_k)
        self._start_us += costs.prepass_us * bool(plan.prepass_bytes)
        self._prepass_us_per_mb = plan.has_prepass * (
            costs.gather_us_per_mb if config.b_layout == "prepared" else costs.prepass_us_per_mb
        )
        is_wide = config.out_dtype == "float32" and not config.gating
        self._write_us_per_kb = costs.write_us_per_kb + is_wide * costs.float32_us_per_kb
        self._ending_us_per_kb = (
            self._write_us_per_kb + (plan.split_k - 1) * costs.reduce_us_per_kb
        ) / plan.split_k
        self._next_wave_us = costs.next_wave_us * (plan.split_k > 1)
        self._chooses_height = not (config.grouping or self._is_stream_k) and plan.split_k <= 2
        self._wave = max(gpu.sm_count * self._per_sm // plan.split_k, 1)
        self._weight_us = BLOCK_FORMATS[config.b].element_bytes / (
            gpu.memory_gb_per_s * costs.memory_efficiency * 1e3
        )
        self._tile = functools.lru_cache(maxsize=256)(self._new_tile)

    @staticmethod
    def planned(config: KernelConfig) -> tuple[Plan, list[int]]:
        return Plan.of(config), mma_widths(config)

    def k_tile_cycles(self, plan: Plan, width: float, blocks_on_sm: int) -> float:
        """The slowest of the tensor cores, the warp schedulers and one warp, for a K tile of each block."""
        config, costs, loop_instructions = self.config, self.costs, 60
        weight_instructions, token_instructions = _word_instructions(config)
        consumers = plan.consumer_warpgroups
        consumer = plan.tile_n / 8 / consumers * weight_instructions + loop_instructions
        expander = plan.tile_m / 8 * token_instructions + loop_instructions if plan.expanded_stages else 0
        others = expander + gathers(config) * max(width - 16, 0) * costs.gather_instructions_per_row
        mma = width * plan.tile_n / 16
        return overlapped(
            blocks_on_sm * mma * costs.mma_slowdown,
            blocks_on_sm
            * ((consumers * consumer + others) * costs.issue_cycles + mma * costs.issue_share_of_mma),
            (max(consumer, expander) * costs.alone_cycles + mma / consumers * costs.alone_share_of_mma)
            * (costs.lone_warpgroup_discount if consumers == 1 else 1),
            sharpness=SHARPNESS,
        )

    def _new_tile(self, tile_n: int, width: float, has_groups: bool, is_one_row: bool) -> _Tile:
        plan, costs = self._plan, self.costs
        stage_kb = (
            plan.stage_bytes - (not has_groups) * (plan.tile_m - width) * TILE_K * self.token_bytes
        ) / KIB
        if is_one_row and not self._is_stream_k:
            stage_kb *= costs.shared_stage_discount
        slowdown = _TWO_STAGE_SLOWDOWN if self.config.stages == 2 else 1
        narrowed = replace(plan, tile_n=tile_n)
        return _Tile(
            width * tile_n * 4 / KIB,
            self.k_tile_cycles(narrowed, width, 1) * slowdown,
            self.k_tile_cycles(narrowed, width, self._per_sm) * slowdown,
            width * tile_n * self.token_bytes / 32 * costs.power_slowdown
            + stage_kb * costs.power_cycles_per_kb,
        )

    def _tile_n(self, tile_rows: float, n: int) -> int:
        """The tile that a kernel with a choice takes."""
        wide, narrow, sm_count = self._plan.tile_n, self._plan.tile_n - 64, self._gpu.sm_count
        wide_waves = ceil(tile_rows * ceil(n / wide) / sm_count)
        narrow_waves = ceil(tile_rows * ceil(n / narrow) / sm_count)
        return narrow if narrow_waves * _NARROW_WAVE_TIME < wide_waves else wide

    def _whole_tiles(self, tiles: float, tile: _Tile, k: int) -> tuple[float, float]:
        """The cycles of the busiest block's K tiles, and its time to add up and write its tiles."""
        split_k = self._plan.split_k
        if tiles * split_k > self._gpu.sm_count:
            waves, cycles = ceil(tiles / (self._clusters * self._per_sm)), tile.crowded_cycles
        else:
            waves, cycles = ceil(tiles / self._clusters), tile.alone_cycles
        ending_us = waves * tile.kb * self._ending_us_per_kb + (waves - 1) * self._next_wave_us
        return waves * ceil(k / TILE_K / split_k) * cycles, ending_us

    def _stream_k(self, tiles: float, tile: _Tile, k: int) -> tuple[float, float]:
        """As `_whole_tiles`."""
        costs, tile_steps = self.costs, ceil(k / TILE_K) + 1
        steps = max(ceil(tiles * tile_steps / (self._gpu.sm_count * self._per_sm)), _LEAST_STREAM_K_STEPS)
        own_tiles = steps / tile_steps
        us_per_kb = costs.handover_us_per_kb + costs.helper_us_per_kb / own_tiles
        ending_us = costs.handover_us + tile.kb * (us_per_kb + ceil(own_tiles) * self._write_us_per_kb)
        return (steps - steps // tile_steps) * tile.crowded_cycles, ending_us

    def mean_us(self, shape: Shape, tilings: Iterable[Tiling]) -> float:
        gpu, costs, m, n, k, groups = self._gpu, self.costs, shape.m, shape.n, shape.k, shape.groups
        tokens_mb, us_per_cycle = shape.batch * m * k * self.token_bytes * 1e-6, 1e-3 / gpu.clock_ghz
        if groups > 1:
            us_per_cycle *= costs.group_slowdown
        if self._is_stream_k:
            us_per_cycle *= costs.stream_k_slowdown + tokens_mb * costs.stream_k_slowdown_per_mb
        memory_us = shape.batch * min(groups, m) * n * k * self._weight_us
        sm_k_tiles = k / TILE_K / gpu.sm_count
        busiest_block = self._stream_k if self._is_stream_k else self._whole_tiles

        time_us = self._start_us + tokens_mb * self._prepass_us_per_mb
        for tile_rows, width, probability in tilings:
            tile_n = self._tile_n(tile_rows, n) if self._can_narrow else self._plan.tile_n
            tiles = tile_rows * ceil(n / tile_n) or 1
            tile = self._tile(tile_n, width, groups > 1, tile_rows == 1)
            issue_cycles, ending_us = busiest_block(tiles, tile, k)
            power_us = tile.power_cycles * tiles * sm_k_tiles * us_per_cycle
            work_us = overlapped(issue_cycles * us_per_cycle, power_us, memory_us, sharpness=SHARPNESS)
            time_us += probability * (ending_us + work_us)
        return time_us

    def estimate_us(self, shape: Shape) -> float:
        if not (self._chooses_height and shape.m):
            tilings = _tilings(self.widths, shape.m, shape.batch, shape.groups, self.config.a in FP4_FORMATS)
            return self.mean_us(shape, tilings)
        across, wave = ceil(shape.n / self._plan.tile_n) * shape.batch, self._wave
        tiles, height, _ = min(
            _cuts(self.widths, shape.m), key=lambda cut: ceil(cut[0] * across / wave) * cut[2]
        )
        return self.mean_us(shape, [(tiles * shape.batch, height, 1)])
