"""fp8 in blocks of 128 on sm_100a and sm_103a. Four warps promote each K tile's sums out of tensor memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.builder.blocks import Block, Product
from cutjit.codegen.builder.blockwise import BLOCK, BlockwiseFamily
from cutjit.codegen.builder.cost import Pace
from cutjit.codegen.builder.family import power_of_two_clusters
from cutjit.codegen.builder.sm100 import Sm100Family, sharers_of
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Legal


class Sm100Blockwise(BlockwiseFamily, Sm100Family):
    name = "sm100_blockwise"

    def mma_tiles(self, product: Product, schedule: str) -> Legal:
        rows = [256] if schedule == "2sm" else [128, 64]
        return Legal(
            [(m, BLOCK, BLOCK) for m in rows],
            f"a {schedule} tile's M is {' or '.join(map(str, rows))}, and its N and K are a block's, {BLOCK}",
        )

    def cluster_shapes(self, product: Product) -> Legal:
        return power_of_two_clusters(longest_side=4, most_blocks=4)

    def tags(self, config: KernelConfig) -> Mapping[str, Any]:
        stem = "PtrArray" * bool(config.grouping) + "TmaWarpSpecializedBlockwise"
        return {
            **super().tags(config),
            "kernel_schedule": f"Kernel{stem}{sharers_of(str(config.schedule))}SmSm100",
        }

    def pace(self, block: Block, schedule: str) -> Pace:
        """The warps that promote also run the epilogue."""
        return dataclasses.replace(super().pace(block, schedule), hides_epilogue=False)

    def mma_shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        return [
            {"schedule": "2sm", "tile": (256, BLOCK, BLOCK), "cluster": (2, 1, 1)},
            *({"schedule": "1sm", "tile": (m, BLOCK, BLOCK), "cluster": (1, 1, 1)} for m in (128, 64)),
        ]


FAMILY = Sm100Blockwise()
