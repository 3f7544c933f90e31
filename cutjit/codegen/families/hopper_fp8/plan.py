"""How a Hopper fp8 kernel divides a block's shared memory. The C++ asserts the byte counts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families.hopper_fp4 import plan
from cutjit.codegen.families.hopper_fp4.plan import TILE_K
from cutjit.codegen.formats import FP4_FORMATS
from cutjit.codegen.gpus import KIB

TILES = tuple((m, n, k) for m, n, k in plan.TILES if n <= 128 or (n == 192 and m <= 128))

_TABLE_BYTES = {"nvfp4": 256 * 8, "mxfp4": 32 * 8}
_PREPASS_BYTES = 2 * KIB


def mma_widths(config: KernelConfig) -> list[int]:
    """The heights to which a kernel fits its tiles. Each is one or two of `PLAIN_WIDTHS`."""
    assert config.tile is not None
    tile_m, step = config.tile[0], 32
    return [*range(max(tile_m // 2 // step + (tile_m > 128), 1) * step, tile_m, step), tile_m]


def _fp8_bytes(rows: int) -> int:
    """One K tile of fp8 rows, with a float32 scale for each."""
    return math.ceil((rows * TILE_K + max(rows, 16) * 4) / KIB) * KIB


@dataclass(frozen=True)
class Plan(plan.Plan):
    @staticmethod
    def of(config: KernelConfig) -> Plan:
        """For a config whose fields are decided, all but `stages`."""
        assert config.tile and config.split_k and config.b
        tile_m, tile_n, _ = config.tile
        sets, has_fp4 = plan.weight_sets(config), config.b in FP4_FORMATS
        b_bytes = plan.fp4_weight_bytes(config) if has_fp4 else sets * _fp8_bytes(tile_n // sets)
        return Plan(
            tile_m,
            tile_n,
            config.split_k,
            stage_bytes=_fp8_bytes(tile_m) + b_bytes,
            expanded_stages=0,
            prepass_bytes=_PREPASS_BYTES * bool(has_fp4 or config.quantize_a),
            table_bytes=_TABLE_BYTES.get(config.b, 0),
        )

    @property
    def enough_stages(self) -> int:
        """A tall tile's K tiles pass in half the time of 16-bit ones. Derived, not measured."""
        return super().enough_stages + (self.tile_m >= 64)

    @property
    def sum_registers(self) -> int:
        return self.tile_m  # Half of them for the sums of one K tile.
