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
# For experts with many tokens each. The fit has timings of it only without groups.
_TALLEST_GROUPED_TILE = (256, 128, (1,))


def tiles_and_splits(config: KernelConfig, *, has_tall_groups: bool) -> Iterator[dict[str, Any]]:
    grouped_tiles = (*_GROUPED_TILES, *[_TALLEST_GROUPED_TILE] * has_tall_groups)
    for tile_m, tile_n, splits in grouped_tiles if config.operation.groupings else _TILES:
        for split in splits:
            yield {
                "tile": (tile_m, tile_n, TILE_K),
                "split_k" if isinstance(split, int) else "tile_scheduler": split,
            }


def shortlist(config: KernelConfig) -> Iterator[Mapping[str, Any]]:
    """Narrow tiles expand A themselves, and wide ones have a prepass unless the weights are prepared."""
    is_prepared = config.b_layout == "prepared"
    for settings in tiles_and_splits(config, has_tall_groups=is_prepared):
        has_prepass = settings["tile"][0] >= 64 and not is_prepared
        yield settings | {"schedule": "decode_prepass" if has_prepass else "decode"}
