"""The Hopper FP4 configs that are worth weighing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.families.hopper_fp4.plan import TILE_K

# M and N of the tiles that win somewhere in `benchmarks.cost_sweep`, and how they share K when they do.
_TILES: Sequence[tuple[int, int, Sequence[int | str]]] = (
    (16, 64, (6,)),
    (16, 128, (1, 2, 6, "stream_k")),
    (32, 128, (2, 4, 6)),
    (32, 192, ("stream_k",)),
    (64, 64, (1, 2)),
    (64, 128, (1, 2, 3, 6, "stream_k")),
    (128, 64, (1, 2)),
    (128, 128, (1, 2, 3, 4, "stream_k")),
    (128, 192, (1, 2, "stream_k")),
    (256, 128, (1, 2)),
)
_GROUPED_TILES: Sequence[tuple[int, int, Sequence[int | str]]] = (
    (16, 128, (1, "stream_k")),
    (32, 192, (1, "stream_k")),
    (64, 128, (1, "stream_k")),
    (128, 128, (1, "stream_k")),
    (128, 192, (1,)),
)
# Timed on the products of expert layers.
_EXPERT_TILES = ((64, 192, (1,)), (192, 128, (1,)), (256, 128, (1,)))


def tiles_and_splits(config: KernelConfig, *, has_expert_tiles: bool) -> Iterator[dict[str, Any]]:
    grouped_tiles = (*_GROUPED_TILES, *_EXPERT_TILES * has_expert_tiles)
    for tile_m, tile_n, splits in grouped_tiles if config.operation.groupings else _TILES:
        for split in splits:
            yield {
                "tile": (tile_m, tile_n, TILE_K),
                "split_k" if isinstance(split, int) else "tile_scheduler": split,
            }


def shortlist(config: KernelConfig) -> Iterator[Mapping[str, Any]]:
    """Narrow tiles expand A themselves. Wide ones have a prepass, which prepared weights may do without."""
    is_prepared = config.b_layout == "prepared"
    for settings in tiles_and_splits(config, has_expert_tiles=is_prepared):
        is_wide = settings["tile"][0] >= 64
        if is_prepared or not is_wide:
            yield settings | {"schedule": "decode"}
        if is_wide and (not is_prepared or config.a_layout == "indexed"):
            yield settings | {"schedule": "decode_prepass"}
