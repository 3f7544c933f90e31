"""The warps, registers and shared memory of a kernel of the sm80_dense family."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from cutjit.codegen.config import Extents, KernelConfig
from cutjit.codegen.formats import ELEMENT_BITS
from cutjit.codegen.gpus import KIB, TARGETS

LEAST_STAGES, MOST_STAGES = 3, 8
MOST_THREADS = 256
ROW_BYTES = (128, 64)
"""The widths of a stage for which CUTLASS has a layout without bank conflicts."""

_USUAL_STAGES = 6
_ACCESS_BYTES = 16
_SM_REGISTERS = 64 * KIB
_MOST_BLOCKS_PER_SM = 4
_SIDES = list(itertools.product((16, 32, 64, 128, 256), (32, 64, 128, 256)))


@dataclass(frozen=True)
class Plan:
    tile: Extents
    element_bytes: tuple[int, int]
    """Of A and of B."""
    smem_capacity_bytes: int
    stages: int = LEAST_STAGES

    @staticmethod
    def of(config: KernelConfig, tile: Extents | None = None) -> Plan:
        tile = tile or config.tile
        assert tile and config.a and config.b and config.arch
        sizes = ELEMENT_BITS[config.a] // 8, ELEMENT_BITS[config.b] // 8
        return Plan(tile, sizes, TARGETS[config.arch].smem_bytes, config.stages or LEAST_STAGES)

    @property
    def promotes(self) -> bool:
        """Whether each stage has sums of its own, which are then scaled and added, as with any fp8."""
        return self.element_bytes[1] == 1

    @functools.cached_property
    def warp(self) -> tuple[int, int]:
        """A warp's part of the tile: the largest that registers allow and that leaves work for four."""
        tile_m, tile_n, _ = self.tile
        parts = ((64, 64), (64, 32), (32, 32))[self.promotes :]
        fitting = ((m, n) for m, n in parts if m <= tile_m and n <= tile_n and 4 * m * n <= tile_m * tile_n)
        return next(fitting, (16, 32))

    @property
    def threads(self) -> int:
        return 32 * self.tile[0] * self.tile[1] // (self.warp[0] * self.warp[1])

    @property
    def operand_stage_bytes(self) -> tuple[int, int]:
        (m, n, k), (a_bytes, b_bytes) = self.tile, self.element_bytes
        return m * k * a_bytes, n * k * b_bytes

    @property
    def stage_bytes(self) -> int:
        return sum(self.operand_stage_bytes)

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def registers(self) -> int:
        """What a thread needs to avoid spills: sums, two sets of fragments, and addresses."""
        sums = self.warp[0] * self.warp[1] // 32 * (1 + self.promotes)
        return sums + sum(self.warp) // 2 + 64

    @property
    def blocks_per_sm(self) -> int:
        by_smem = (self.smem_capacity_bytes + KIB) // (self.smem_bytes + KIB)
        return min(_SM_REGISTERS // (self.registers * self.threads), by_smem, _MOST_BLOCKS_PER_SM)

    @property
    def legal_stages(self) -> list[int]:
        """The default leaves room for eight warps on an SM, if the least do."""
        blocks = 1 if self.threads == MOST_THREADS else 2
        usual = min(((self.smem_capacity_bytes + KIB) // blocks - KIB) // self.stage_bytes, _USUAL_STAGES)
        most = min(self.smem_capacity_bytes // self.stage_bytes, MOST_STAGES)
        return sorted(range(LEAST_STAGES, most + 1), key=lambda stages: stages != usual)

    @property
    def fits(self) -> bool:
        return (
            all(self.tile[2] * size in ROW_BYTES for size in self.element_bytes)
            and self.threads <= MOST_THREADS
            and min(self.operand_stage_bytes) >= self.threads * _ACCESS_BYTES
            and LEAST_STAGES * self.stage_bytes <= self.smem_capacity_bytes
        )


def legal_tiles(config: KernelConfig) -> list[Extents]:
    """The deepest first."""
    plan = Plan.of(config, (0, 0, 0))
    return _legal_tiles(plan.element_bytes, plan.smem_capacity_bytes)


@functools.cache
def _legal_tiles(element_bytes: tuple[int, int], smem_capacity_bytes: int) -> list[Extents]:
    tiles = [(m, n, k) for k in (128, 64, 32) for m, n in _SIDES]
    return [tile for tile in tiles if Plan(tile, element_bytes, smem_capacity_bytes).fits]
