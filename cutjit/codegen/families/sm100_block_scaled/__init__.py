"""NVFP4, MXFP4 and MXFP8 products on the block-scaled tensor cores of sm_100a and sm_103a."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.builder.blocks import SCALE_TILE_ROWS, Product
from cutjit.codegen.builder.family import power_of_two_clusters
from cutjit.codegen.builder.sm100 import Sm100Family, sharers_of
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Legal
from cutjit.codegen.formats import BYTE_SCALED_FORMATS

_COLUMNS = (128, 64, 192, 256)


def _depths(element: str) -> tuple[int, int]:
    """Whole groups of four scales, with one 128-byte swizzle first. Deeper FP4 stages are untried."""
    return (128, 256) if element == "mxfp8" else (256, 128)


class Sm100BlockScaled(Sm100Family):
    name = "sm100_block_scaled"
    formats = BYTE_SCALED_FORMATS

    def mma_tiles(self, product: Product, schedule: str) -> Legal:
        rows = SCALE_TILE_ROWS * sharers_of(schedule)
        return Legal(
            list(itertools.product([rows], _COLUMNS, _depths(product.element))),
            f"a block-scaled {schedule} tile's M is {rows}, its N is one of {sorted(_COLUMNS)}, "
            "and its K is 128 or 256",
        )

    def cluster_shapes(self, product: Product) -> Legal:
        # A stage's scales are too few to be multicast in more than four slices.
        return power_of_two_clusters(longest_side=4, most_blocks=16)

    def mma_shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        assert config.a
        k = _depths(config.a)[0]
        return [
            {"schedule": "1sm", "tile": (128, 128, k), "cluster": (1, 1, 1)},
            {"schedule": "1sm", "tile": (128, 64, k), "cluster": (1, 2, 1)},
            {"schedule": "2sm", "tile": (256, 128, k), "cluster": (2, 1, 1)},
            {"schedule": "2sm", "tile": (256, 256, k), "cluster": (2, 1, 1)},
            {"schedule": "1sm", "tile": (128, 128, k), "cluster": (1, 1, 1), "split_k": 4},
        ]


FAMILY = Sm100BlockScaled()
