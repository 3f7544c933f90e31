"""fp8 in blocks of 128 on sm_120a and sm_121a, with each K tile's sums promoted in registers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.builder.blocks import Product
from cutjit.codegen.builder.blockwise import BLOCK, BlockwiseFamily
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families.sm120_block_scaled import Sm120BlockScaled
from cutjit.codegen.family import Legal, Shape


class Sm120Blockwise(BlockwiseFamily, Sm120BlockScaled):
    name = "sm120_blockwise"
    schedules = ("cooperative",)

    def mma_tiles(self, product: Product, schedule: str) -> Legal:
        return Legal(
            [(BLOCK, BLOCK, BLOCK)], "a tile is one block of B, and both sets of its sums fill the registers"
        )

    def tags(self, config: KernelConfig) -> Mapping[str, Any]:
        return {
            **super().tags(config),
            "kernel_schedule": "KernelTmaWarpSpecializedBlockwiseCooperativeSm120",
        }

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        rows = ("2N", 2 * shape.n) if config.gating == "interleaved" else ("N", shape.n)
        for name, extent in (("K", shape.k), rows):
            if extent % BLOCK:
                return f"{name}={extent} is not a multiple of {BLOCK}"
        return super().refusal(config, shape)

    def mma_shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return [{}]


FAMILY = Sm120Blockwise()
