"""The kernels that keep accumulators in tensor memory, on sm_100a and sm_103a."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.builder.blocks import Block, Product
from cutjit.codegen.builder.cost import Pace
from cutjit.codegen.builder.family import BuilderFamily
from cutjit.codegen.config import Extents, KernelConfig
from cutjit.codegen.family import Legal

# From the B200's nominal 2.25 dense bf16 PFLOP/s. Nothing here has been fitted to a measurement.
_MAC_BITS_PER_CLOCK = 4096 * 16
_EPILOGUE_BYTES_PER_CLOCK = 32
_INSTRUCTION_KINDS = {"nvfp4": "Nvf4", "mxfp4": "Mxf4", "mxfp8": "Mxf8f6f4"}


def sharers_of(schedule: str) -> int:
    return 2 if schedule == "2sm" else 1


def subtile_columns(product: Product, rows: int, columns: int) -> int:
    """The choice of `sm100_dense_compute_tile_shape_or_override`, for one block's rows and columns."""
    if product.is_block_scaled and columns == 256:
        # Two such accumulators fit beside the scales only by overlapping, by one subtile.
        return 128
    if not product.has_source:
        wanted = 4096 // rows
    elif product.out_bits == 32:
        wanted = 16 if rows > 64 and columns <= 128 else 32
    else:
        wanted = 32 if columns <= 128 else 64
    return min(columns, wanted)


def _overlaps(block: Block) -> tuple[int, ...]:
    """The widths by which two tiles' sums may overlap, to leave room for the scales. Empty if they fit."""
    is_full = block.product.is_block_scaled and block.tile[1] == 256
    return (block.columns // 4, block.columns // 2) if is_full else ()


class Sm100Family(BuilderFamily):
    archs = ("sm_100a", "sm_103a")
    schedules = ("1sm", "2sm")
    unsplit_columns = 192  # `ForceDataParallel`, in sm100_tile_scheduler_stream_k.hpp.

    def __init__(self) -> None:
        super().__init__()
        whole_tiles = Legal(
            ("persistent",), "stream-K would join the gate's sums in tensor memory, but not up's"
        )
        usual = self.rules["tile_scheduler"]
        self.rules = {
            **self.rules,
            "tile_scheduler": lambda config: whole_tiles if config.gating else usual(config),
        }

    def gated_tiles(self, product: Product, schedule: str) -> Legal:
        tiles, rows = super().gated_tiles(product, schedule), 128 * sharers_of(schedule)
        return Legal([tile for tile in tiles.values if tile[0] == rows], f"{tiles.rule}, and its M is {rows}")

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        """Each pass of a gated tile loads A, which a cluster along N makes up for."""
        for settings in super().shortlist(config):
            yield settings
            if config.gating and settings["schedule"] == "2sm":
                yield {**settings, "cluster": (2, 2, 1)}

    def block(self, product: Product, schedule: str, tile: Extents) -> Block:
        sharers = sharers_of(schedule)
        rows, width = tile[0] // sharers, tile[1] // product.sums
        columns = math.gcd(64, width) if product.is_direct else subtile_columns(product, rows, width)
        in_tmem = not product.is_blockwise
        block = Block(
            product, tile, sharers, (rows, columns), passes=product.sums, keeps_sums_in_tmem=in_tmem
        )
        if sharers == 2 and rows == 64:
            return dataclasses.replace(block, warps=(2, 2))
        overlaps = _overlaps(block)
        least = min(overlaps, default=32)
        # A thread holds a subtile's whole row of each further matrix and each term, so wide ones spill.
        would_spill = product.in_root and columns > least and width % least == 0
        if would_spill or (overlaps and columns < least):
            return dataclasses.replace(block, subtile=(rows, least), has_own_subtile=True)
        return block

    def subtiles(self, block: Block) -> Legal:
        if block.sharers == 2 and block.rows == 64:
            return Legal((), "where 2sm shares an M of 128, a subtile lies in two parts of tensor memory")
        if widths := _overlaps(block):
            return Legal(
                [(block.rows, columns) for columns in widths],
                f"its M is {block.rows}, and its N {widths[0]} or {widths[1]}: the scales take the room by "
                "which two accumulators overlap",
            )
        return Legal(
            [(block.rows, columns) for columns in (16, 32, 64, 128)],
            f"its M is a block's, {block.rows}, and its N is a power of two from 16 to 128",
        )

    def tags(self, config: KernelConfig) -> Mapping[str, Any]:
        assert config.schedule and config.a
        stem = "PtrArray" * bool(config.grouping) + f"TmaWarpSpecialized{sharers_of(config.schedule)}Sm"
        kind = _INSTRUCTION_KINDS.get(config.a, "")
        epilogue = stem if config.grouping else stem + kind
        if config.epilogue_schedule == "direct":
            epilogue = stem.replace("Tma", "NoSmem")
        return {
            "arch_tag": "Sm100",
            "kernel_schedule": f"Kernel{stem}{kind}Sm100",
            "epilogue_schedule": epilogue,
        }

    def pace(self, block: Block, schedule: str) -> Pace:
        product = block.product
        # An MMA of 64 rows on one SM takes as long as one of 128.
        rows = 128 if block.sharers == 1 else block.rows
        mma_clocks = rows * block.columns * block.tile[2] * product.bits / _MAC_BITS_PER_CLOCK
        output_bytes = block.rows * block.columns * product.out_bits / 8
        return Pace(max(mma_clocks, block.stage_bytes / 128), output_bytes / _EPILOGUE_BYTES_PER_CLOCK, True)
