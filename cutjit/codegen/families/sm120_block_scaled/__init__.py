"""NVFP4, MXFP4 and MXFP8 products on sm_120a and sm_121a, whose block-scaled MMA works in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.builder import warp_groups
from cutjit.codegen.builder.blocks import SCALE_TILE_ROWS, Block, Product
from cutjit.codegen.builder.cost import Pace
from cutjit.codegen.builder.family import BuilderFamily
from cutjit.codegen.config import Extents, KernelConfig
from cutjit.codegen.family import Legal
from cutjit.codegen.formats import BYTE_SCALED_FORMATS

# From the RTX 5090's nominal 1.68 dense FP4 PFLOP/s. Nothing here has been fitted to a measurement.
_MAC_BITS_PER_CLOCK = 2048 * 4
_EPILOGUE_BYTES_PER_CLOCK = 16


class Sm120BlockScaled(BuilderFamily):
    name = "sm120_block_scaled"
    archs = ("sm_120a", "sm_121a")
    formats = BYTE_SCALED_FORMATS
    schedules: tuple[str, ...] = warp_groups.SCHEDULES

    def mma_tiles(self, product: Product, schedule: str) -> Legal:
        most_elements = warp_groups.MOST_ACCUMULATORS * warp_groups.threads_per_tile(schedule)
        sides = (SCALE_TILE_ROWS, 2 * SCALE_TILE_ROWS)
        return Legal(
            [
                tile
                for tile in itertools.product(sides, sides, (128, 256))
                if tile[0] * tile[1] <= most_elements
            ],
            f"each side of a tile is 128 or 256, to hold whole tiles of scales; a {schedule} tile's "
            f"M x N is at most {most_elements}, to fit in registers",
        )

    def cluster_shapes(self, product: Product) -> Legal:
        return Legal([(1, 1, 1)], f"{product.arch} has no multicast")

    def block(self, product: Product, schedule: str, tile: Extents) -> Block:
        warps = (warp_groups.threads_per_tile(schedule) // 64, 2)
        return Block(
            product,
            tile,
            1,
            (64, 32),
            source_stages=2,
            has_visitors=not product.is_direct,
            warps=warps,
            passes=product.sums,
        )

    def subtiles(self, block: Block) -> Legal:
        pieces = list(itertools.product((64, 128), (32, 64, 128)))
        return Legal(pieces, "its M is 64 or 128, and its N is 32, 64 or 128")

    def tags(self, config: KernelConfig) -> Mapping[str, Any]:
        return {"arch_tag": "Sm120", **warp_groups.schedule_tags(config)}

    def pace(self, block: Block, schedule: str) -> Pace:
        product, elements = block.product, block.rows * block.columns
        return Pace(
            elements * block.tile[2] * product.bits / _MAC_BITS_PER_CLOCK,
            elements * product.out_bits / 8 / _EPILOGUE_BYTES_PER_CLOCK,
            hides_epilogue=schedule == "pingpong",
        )

    def mma_shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return [
            {"schedule": "cooperative", "tile": (128, 128, 128)},
            {"schedule": "pingpong", "tile": (128, 128, 128)},
            {"schedule": "cooperative", "tile": (128, 128, 128), "tile_scheduler": "stream_k"},
        ]


FAMILY = Sm120BlockScaled()
