"""How a Hopper FP4 kernel divides a block's warps and shared memory. The C++ asserts the byte counts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.codegen.gpus import KIB, SMEM_CAPACITY_BYTES

TILE_K = 128
MAX_STAGES = 12
MAX_SPLIT_K = 8  # The largest cluster that every Hopper GPU can schedule.

# The widths for which CuTe has wgmma atoms without its extended header, which is slow to compile.
PLAIN_WIDTHS = (128, 64, 32, 16, 8, 96, 192, 256)
_TILE_NS = (128, 256, 64, 192)
TILES = tuple((m, n, TILE_K) for m in PLAIN_WIDTHS for n in _TILE_NS if m * n <= 128 * 256)

_CAPACITY_BYTES = SMEM_CAPACITY_BYTES["sm_90a"]
_HALF_CAPACITY_BYTES = (_CAPACITY_BYTES - KIB) // 2  # Each block costs 1 KiB more than it asks for.
_BARRIER_BYTES = 512
_PREPASS_ROWS = 32
_ATOMS = {"128x4": (128, 4), "aiter": (32, 8)}


def mma_widths(config: KernelConfig) -> list[int]:
    """The wgmma widths with which a kernel fits its tiles to the rows. An expander has just one."""
    assert config.tile is not None
    tile_m = config.tile[0]
    if has_expander(config):
        return [tile_m]
    if tile_m == 256:  # With more of them, ptxas runs out of registers and serialises the wgmmas.
        return [160, 192, 224, 256] if gathers(config) else [160, 176, 192, 208, 224, 256]
    return [*range(max(tile_m // 2, 32), tile_m, 16), tile_m]


def has_expander(config: KernelConfig) -> bool:
    return config.schedule == "decode" and config.b_layout != "prepared"


def gathers(config: KernelConfig) -> bool:
    """Whether the loader itself follows an indexed A's rows."""
    return config.a_layout == "indexed" and config.schedule == "decode"


def can_narrow(config: KernelConfig) -> bool:
    """Whether the kernel, once it knows its groups' rows, may take tiles of N=128 in place of 192.

    Tiles with few rows are bound by memory, and gain nothing from a fuller wave.
    """
    assert config.tile is not None
    tile_m, tile_n, _ = config.tile
    return tile_m >= 96 and tile_n == 192 and bool(config.grouping) and config.tile_scheduler == "persistent"


def _wide_bytes(rows: int) -> int:
    """One K tile of 16-bit rows."""
    return rows * TILE_K * 2


def _packed_bytes(rows: int, row_step: int, block: int, scale_layout: str) -> int:
    """One K tile of `rows` rows that start at a multiple of `row_step`, with their scales."""
    if scale_layout == "row_major":
        scale_bytes = rows * 16
    else:
        atom_rows, atom_columns = _ATOMS[scale_layout]
        atoms = math.ceil((rows + atom_rows - math.gcd(row_step, atom_rows)) / atom_rows)
        scale_bytes = atoms * atom_rows * max(TILE_K // block, atom_columns)
    return math.ceil((rows * TILE_K // 2 + scale_bytes) / KIB) * KIB


def weight_sets(config: KernelConfig) -> int:
    """A gate and its up have boxes of their own, unless their rows alternate."""
    return 2 if config.gating in ("pair", "halves") else 1


def fp4_weight_bytes(config: KernelConfig) -> int:
    """Of a stage."""
    assert config.tile and config.b and config.b_scale_layout
    rows = config.tile[1] // (sets := weight_sets(config))
    row_step = 1 if config.gating == "halves" else rows
    return sets * _packed_bytes(rows, row_step, BLOCK_FORMATS[config.b].block, config.b_scale_layout)


@dataclass(frozen=True)
class Plan:
    tile_m: int
    tile_n: int
    split_k: int
    stage_bytes: int
    expanded_stages: int
    prepass_bytes: int
    """The shared memory that a block of the prepass takes from an SM; 0 without a prepass."""
    table_bytes: int = 0

    @staticmethod
    def of(config: KernelConfig) -> Plan:
        """For a config whose fields are decided, all but `stages`."""
        assert config.tile and config.split_k and config.b and config.b_scale_layout
        tile_m, tile_n, _ = config.tile
        block = BLOCK_FORMATS[config.b].block
        has_prepass = config.schedule == "decode_prepass"
        if has_prepass or not config.a_scale_layout:
            a_bytes = _wide_bytes(tile_m)
        else:
            row_step = 1 if config.grouping == "offsets" else tile_m
            a_bytes = _packed_bytes(tile_m, row_step, block, config.a_scale_layout)
        prepass_bytes = has_prepass * (_wide_bytes(_PREPASS_ROWS) * (config.b_layout != "prepared") + KIB)
        b_bytes = fp4_weight_bytes(config)
        # A third expanded stage covers the expander's latency where a K tile passes quickly.
        expanded_stages = (3 if tile_m <= 64 else 2) if has_expander(config) else 0
        return Plan(tile_m, tile_n, config.split_k, a_bytes + b_bytes, expanded_stages, prepass_bytes)

    @property
    def has_prepass(self) -> bool:
        return self.prepass_bytes > 0

    @property
    def consumer_warpgroups(self) -> int:
        return 2 if self.tile_n == 256 else self.tile_n // 64

    @property
    def _inbox_bytes(self) -> int:
        """The sums that a block gets from the others of its cluster."""
        owned_rows = math.ceil(self.tile_m / 8 / self.split_k) * 8
        return (self.split_k - 1) * owned_rows * self.tile_n * 4

    @property
    def _other_bytes(self) -> int:
        return _BARRIER_BYTES + self.table_bytes

    def _pipeline_bytes(self, stages: int) -> int:
        return stages * self.stage_bytes + self.expanded_stages * _wide_bytes(self.tile_m)

    def has_own_inbox(self, stages: int) -> bool:
        """If not, the inbox takes the place of the stages, and no block can send before all have finished."""
        all_bytes = self._pipeline_bytes(stages) + self._inbox_bytes + self._other_bytes + self.prepass_bytes
        return self.split_k > 1 and all_bytes <= _CAPACITY_BYTES

    def smem_bytes(self, stages: int) -> int:
        parts = (self._pipeline_bytes(stages), self._inbox_bytes)
        return (sum(parts) if self.has_own_inbox(stages) else max(parts)) + self._other_bytes

    def fits(self, stages: int) -> bool:
        return self.smem_bytes(stages) <= _CAPACITY_BYTES

    def leaves_room(self, stages: int) -> bool:
        """Whether a block of the prepass, if there is one, can run beside the kernel."""
        return self.smem_bytes(stages) + self.prepass_bytes <= _CAPACITY_BYTES

    @property
    def enough_stages(self) -> int:
        """As many as cover the memory's latency; from `benchmarks.cost_sweep` and its like on an H100.

        With more, SMs queue behind each other's loads, so that some finish late.
        """
        is_narrow = self.tile_m <= 16
        if self.tile_n == 64:
            return 4 if is_narrow and self.split_k > 2 else 6
        if self.split_k == 1:
            return 4 if is_narrow else 5
        return 4 if self.tile_m >= 128 else 5

    def stage_counts(self) -> list[int]:
        """Those that fit, the best first."""
        enough = self.enough_stages
        counts = filter(self.fits, range(2, MAX_STAGES + 1))
        return sorted(
            counts,
            key=lambda count: (count < 3, not self.leaves_room(count), count > enough, abs(count - enough)),
        )

    @property
    def sum_registers(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.consumer_warpgroups)

    def blocks_per_sm(self, stages: int) -> int:
        """Two, if half of an SM's registers and shared memory are enough."""
        is_small = self.sum_registers <= 16 and self.consumer_warpgroups <= 2
        return 2 if is_small and self.smem_bytes(stages) <= _HALF_CAPACITY_BYTES else 1
