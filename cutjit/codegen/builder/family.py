"""The rules that hold for every kernel from CUTLASS's collective builders.

With `swap_ab` the MMA computes the transpose. A config stays in the caller's axes, as does the library's
interface; a `Product`, a `Block` and all that a subclass says are in the MMA's.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen.builder import cost, limits
from cutjit.codegen.builder.blocks import (
    LEAST_SWIZZLE_BYTES,
    MAX_STAGES,
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    Block,
    Product,
)
from cutjit.codegen.builder.source import TMA_ALIGNMENT_BITS, source_context
from cutjit.codegen.config import Extents, KernelConfig
from cutjit.codegen.family import (
    Alignment,
    Estimator,
    Family,
    Legal,
    Rule,
    Shape,
    float_outputs,
    groupings,
    only,
)
from cutjit.codegen.formats import (
    BLOCK_FORMATS,
    BYTE_SCALED_FORMATS,
    FP8_DTYPES,
    HALF_DTYPES,
    SATURATING_DTYPE,
)
from cutjit.codegen.gpus import SMEM_CAPACITY_BYTES, Gpu
from cutjit.codegen.lowering import AXIS_FIELDS, mirrored, mirrored_how, mirrored_words

_LEAST_STAGES = 2
_SPLITS = (*range(1, 9), 16)
_NO_INTERLEAVED_COLUMNS = "TMA reads every other row of B only with K contiguous"


def _roles(config: KernelConfig) -> tuple[int | None, tuple[int, ...]]:
    """A `Product`'s `source` and `in_root`."""
    operands = list(enumerate(config.operands))
    source = next((i for i, each in operands if each.is_read and each.dtype == config.out_dtype), None)
    return source, tuple(i for i, each in operands if each.result or (each.is_matrix and i != source))


def product_of(config: KernelConfig) -> Product:
    assert config.arch and config.a and config.b and config.out_dtype
    axes = tuple(operand.axes for operand in config.operands)
    columns = (config.a_layout == "column_major", config.b_layout == "column_major")
    element, is_swapped = config.a, bool(config.swap_ab)
    if is_swapped:
        element, columns = config.b, columns[::-1]
        axes = tuple({"m": "n", "n": "m"}.get(each, each) for each in axes)
    manner = (bool(config.grouping), is_swapped, config.epilogue_schedule == "direct")
    sums = 2 if config.gating else 1
    return Product(config.arch, element, config.out_dtype, axes, *columns, *manner, *_roles(config), sums)


def _for_mma(config: KernelConfig) -> KernelConfig:
    return mirrored_how(config) if config.swap_ab else config


def _for_caller(rule: Rule) -> Rule:
    """A rule that speaks of the MMA's axes, as one of the caller's."""

    def turned(config: KernelConfig) -> Legal | None:
        legal = rule(config)
        if legal is None or not config.swap_ab:
            return legal
        words = f"with swap_ab, {mirrored_words(legal.rule)}"
        return Legal([mirrored(value) for value in legal.values], words, legal.stays_open)

    return turned


def _swap_ab(config: KernelConfig) -> Legal:
    if config.gating:
        return Legal((False,), "the MMA takes the gate's weights and up's as its B", stays_open=True)
    return Legal((False, True), "the MMA computes the product or its transpose", stays_open=True)


def _epilogue_schedule(config: KernelConfig) -> Legal:
    if config.grouping or config.gating:
        kind = "grouped" if config.grouping else "gated"
        return Legal(("tma",), f"{kind} kernels have no direct epilogue", stays_open=True)
    if _roles(config)[1] or config.out_dtype == SATURATING_DTYPE:
        rule = "a direct epilogue writes only a result of 16 or 32 bits, and reads one matrix of that dtype"
        return Legal(("tma",), rule, stays_open=True)
    return Legal(("tma", "direct"), "a result is stored by TMA or from registers", stays_open=True)


def _scale_layout(config: KernelConfig) -> Legal | None:
    if config.a not in BLOCK_FORMATS:
        return None
    return Legal(("128x4",), "the tensor cores take scales in tiles of 128 rows and 4 blocks")


def _tile_scheduler(config: KernelConfig) -> Legal:
    if config.grouping:
        return Legal(("persistent",), "CUTLASS's grouped kernels have no stream-K")
    if config.schedule == "pingpong":
        return Legal(("persistent",), "CUTLASS's pingpong kernels have no stream-K; cooperative ones do")
    return Legal(("persistent", "stream_k"), "these are CUTLASS's two tile schedulers")


def _split_k(config: KernelConfig) -> Legal:
    if config.tile_scheduler == "stream_k":
        return Legal(_SPLITS, "partial sums are added in turn, so more splits only wait longer")
    return Legal(
        (1,),
        "only tile_scheduler=stream_k splits K, and pingpong, grouped and sm_100a's gated kernels lack it",
    )


class BuilderFamily(Family):
    """A subclass says what its architecture's builders accept, and what they make of it."""

    priority = 20

    formats: tuple[str, ...]
    schedules: tuple[str, ...]
    column_major_formats: tuple[str, ...] = ()
    """Those that the MMA can read with M or N contiguous."""
    has_launch_control = True
    """Whether the grid has a block for each tile, for running blocks to take over, as on Blackwell."""
    gates_in_turn = True
    """Whether a gated tile takes two passes along K, and not one with the gate's weights and up's."""
    unsplit_columns: int | None = None
    """A tile's N at which CUTLASS's stream-K scheduler takes whole tiles, whatever it is asked."""

    def __init__(self) -> None:
        # Fields that nothing depends on come first, so that a bad value is refused before tiles are tried.
        self.rules = {
            "out_dtype": float_outputs,
            "epilogue": only("acc", because="any expression of the epilogue language will do"),
            "grouping": groupings,
            "a_layout": lambda config: self._layouts(config, is_cut_into_groups=config.grouping == "offsets"),
            "b_layout": self._b_layout,
            "a_scale_layout": _scale_layout,
            "b_scale_layout": _scale_layout,
            "schedule": only(*self.schedules, because="these are CUTLASS's schedules for this target"),
            "tile_scheduler": _tile_scheduler,
            "split_k": _split_k,
            "swap_ab": _swap_ab,
            "epilogue_schedule": _epilogue_schedule,
            "raster": _for_caller(self._raster),
            "swizzle": self._swizzle,
            "tile": _for_caller(self._tile),
            "epilogue_tile": _for_caller(self._epilogue_tile),
            "cluster": _for_caller(lambda config: _clusters(self, self.block_of(config))),
            "stages": lambda config: _stages(self.block_of(config)),
        }

    @abstractmethod
    def mma_tiles(self, product: Product, schedule: str) -> Legal:
        """The tiles that the MMA and the epilogue can take, the default first, whether or not they fit."""

    @abstractmethod
    def cluster_shapes(self, product: Product) -> Legal:
        """The clusters that the hardware can launch, whatever the tile."""

    @abstractmethod
    def block(self, product: Product, schedule: str, tile: Extents) -> Block:
        """How the builders divide a tile."""

    @abstractmethod
    def subtiles(self, block: Block) -> Legal:
        """The pieces in which the epilogue can take a block's tile, whether or not they divide it or fit."""

    @abstractmethod
    def mma_shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        """`shortlist`, in the MMA's axes."""

    @abstractmethod
    def tags(self, config: KernelConfig) -> Mapping[str, Any]:
        """`arch_tag`, `kernel_schedule`, `epilogue_schedule`, and what the family's own template needs."""

    @abstractmethod
    def pace(self, block: Block, schedule: str) -> cost.Pace: ...

    def gated_tiles(self, product: Product, schedule: str) -> Legal:
        """As `mma_tiles`, with an N that counts the gate's rows and up's."""
        plain = self.mma_tiles(product, schedule)
        doubled = {(m, 2 * n, k) for m, n, k in plain.values}
        tiles = [tile for tile in plain.values if tile in doubled]
        return Legal(tiles, f"{plain.rule}; with gating, that also holds for half its N")

    def block_of(self, config: KernelConfig) -> Block:
        mma = _for_mma(config)
        return _block(self, product_of(config), config.schedule, mma.tile, mma.epilogue_tile)

    def _tile(self, config: KernelConfig) -> Legal:
        return _tiles(self, product_of(config), config.schedule, config.tile_scheduler)

    def _epilogue_tile(self, config: KernelConfig) -> Legal:
        return _subtiles(self, _block(self, product_of(config), config.schedule, _for_mma(config).tile, None))

    def _layouts(self, config: KernelConfig, *, is_cut_into_groups: bool) -> Legal:
        if config.a not in self.column_major_formats:
            return Legal(("row_major",), f"the MMA reads {config.a} only with K contiguous")
        if is_cut_into_groups:
            return Legal(("row_major",), "a group may start at any row, which TMA needs to be aligned")
        return Legal(("row_major", "column_major"), "TMA reads plain matrices")

    def _b_layout(self, config: KernelConfig) -> Legal:
        if config.gating == "interleaved":
            return Legal(("row_major",), _NO_INTERLEAVED_COLUMNS)
        return self._layouts(config, is_cut_into_groups=False)

    def _has_fixed_order(self, config: KernelConfig) -> bool:
        """Under launch control, split-K takes its tiles straight from the grid."""
        return self.has_launch_control and config.split_k != 1

    def _raster(self, config: KernelConfig) -> Legal:
        if self._has_fixed_order(config):
            return Legal(("along_m",), "with split_k, Blackwell takes tiles along M", stays_open=True)
        return Legal(("along_m", "along_n"), "tiles are taken along M or N", stays_open=True)

    def _swizzle(self, config: KernelConfig) -> Legal | None:
        if config.grouping:
            return None
        if self._has_fixed_order(config):
            return Legal((1,), "with split_k, Blackwell does not swizzle", stays_open=True)
        return Legal((1, 2, 4, 8), "CUTLASS swizzles by a power of two up to 8", stays_open=True)

    def serves(self, config: KernelConfig) -> bool:
        is_pair = config.a == config.b or (config.a in FP8_DTYPES and config.b in FP8_DTYPES)
        return config.operation.has_n and config.a in self.formats and is_pair

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        operations = (
            {"op": "gemm"},
            {"op": "grouped_gemm", "grouping": "offsets"},
            {"op": "grouped_gemm", "grouping": "list"},
        )
        for operation, element in itertools.product(operations, self.formats):
            yield KernelConfig(**operation, a=element, b=element, arch=arch)
        for element in self.column_major_formats:
            for layout in ("a_layout", "b_layout"):
                yield KernelConfig(op="gemm", a=element, b=element, arch=arch, **{layout: "column_major"})
        element = self.formats[0]
        yield from gated_samples(KernelConfig(op="gemm", a=element, b=element, arch=arch))

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        for settings in self.mma_shortlist(config):
            if config.gating and self.gates_in_turn and "tile" in settings:
                m, n, k = settings["tile"]
                settings = {**settings, "tile": (m, 2 * n, k)}
            turned = {name: mirrored(settings[name]) for name in AXIS_FIELDS if name in settings}
            yield {**settings, **turned} if config.swap_ab else settings

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        return {**source_context(_for_mma(config), self.block_of(config), self.name), **self.tags(config)}

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        assert config.schedule
        block = self.block_of(config)
        pace = self.pace(block, config.schedule)
        return functools.partial(cost.estimate_us, _for_mma(config), block, pace, gpu)

    def fusion_refusal(self, config: KernelConfig) -> str | None:
        skips_columns = config.gating == "interleaved" and config.b_layout == "column_major"
        return _NO_INTERLEAVED_COLUMNS if skips_columns and config.b in self.column_major_formats else None

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        return limits.refusal(
            config, self.block_of(config), shape, has_launch_control=self.has_launch_control
        )

    def alignment(self, config: KernelConfig) -> Alignment:
        tma_bytes = TMA_ALIGNMENT_BITS // 8
        return Alignment(
            a_bytes=tma_bytes,
            b_bytes=tma_bytes,
            out_bytes=tma_bytes,
            needs_zero_scale_padding=config.a in BYTE_SCALED_FORMATS,
            writes_past_rows=True,
        )


@functools.lru_cache(maxsize=4096)
def _block(
    family: BuilderFamily, product: Product, schedule: str, tile: Extents, subtile: tuple[int, int] | None
) -> Block:
    block = family.block(product, schedule, tile)
    return dataclasses.replace(block, subtile=subtile) if subtile else block


@functools.lru_cache(maxsize=4096)
def _subtiles(family: BuilderFamily, block: Block) -> Legal:
    if not block.has_visitors:
        return Legal((), "this target's direct epilogue has no subtiles, so leave it out", stays_open=True)
    pieces, capacity_bytes = family.subtiles(block), SMEM_CAPACITY_BYTES[block.product.arch]
    fitting = [
        (rows, columns)
        for rows, columns in pieces.values
        if block.rows % rows == 0
        and block.columns % columns == 0
        and dataclasses.replace(block, subtile=(rows, columns)).most_stages(capacity_bytes) >= _LEAST_STAGES
    ]
    rule = f"{pieces.rule}; it must divide a block's tile, and leave room for two stages"
    return Legal(sorted(fitting, key=lambda piece: piece != block.subtile), rule, stays_open=True)


@functools.lru_cache(maxsize=256)
def _tiles(family: BuilderFamily, product: Product, schedule: str, tile_scheduler: str) -> Legal:
    tiles = (family.gated_tiles if product.sums == 2 else family.mma_tiles)(product, schedule)
    capacity_bytes = SMEM_CAPACITY_BYTES[product.arch]
    blocks = (family.block(product, schedule, tile) for tile in dict.fromkeys(tiles.values))
    fitting = [b.tile for b in blocks if b.suits_layouts() and b.most_stages(capacity_bytes) >= _LEAST_STAGES]
    rule = tiles.rule
    if tile_scheduler == "stream_k" and family.unsplit_columns:
        fitting = [tile for tile in fitting if tile[1] != family.unsplit_columns]
        rule += f"; CUTLASS has neither stream_k nor split_k for an N of {family.unsplit_columns}"
    if product.out_bits == 8:
        rule += f"; for an fp8 result its N is a multiple of {LEAST_SWIZZLE_BYTES * product.sums}"
    if product.a_is_column_major or product.b_is_column_major:
        rule += f"; a block's part of a column-major operand must be a multiple of {SWIZZLE_BYTES} bytes wide"
    return Legal(fitting, f"{rule}; and two stages must fit beside the epilogue in {capacity_bytes} bytes")


@functools.lru_cache(maxsize=4096)
def _clusters(family: BuilderFamily, block: Block) -> Legal:
    shapes = family.cluster_shapes(block.product)
    rule = shapes.rule + "; 2sm needs an even M" * (block.sharers == 2)
    if len(shapes.values) > 1:
        rule += f"; and the blocks that share an operand each load a multiple of {SWIZZLE_ROWS} rows of it"
    return Legal([cluster for cluster in shapes.values if block.suits_cluster(cluster)], rule)


@functools.lru_cache(maxsize=4096)
def _stages(block: Block) -> Legal:
    capacity_bytes = SMEM_CAPACITY_BYTES[block.product.arch]
    return Legal(
        range(block.most_stages(capacity_bytes), _LEAST_STAGES - 1, -1),
        f"there are {_LEAST_STAGES} to {MAX_STAGES}, each of {block.stage_bytes} bytes, and the epilogue and "
        f"barriers take {block.smem_bytes(0)} of the {capacity_bytes} bytes of shared memory",
    )


def gated_samples(gemm: KernelConfig) -> list[KernelConfig]:
    gated = gemm.replace(epilogue="silu(gate) * up")
    grouped = gated.replace(op="grouped_gemm", grouping="offsets")
    return [
        gated.replace(gating="pair"),
        grouped.replace(gating="interleaved"),
        gated.replace(gating="halves"),
    ]


def power_of_two_clusters(longest_side: int, most_blocks: int) -> Legal:
    sides = [1 << power for power in range(longest_side.bit_length())]
    shapes = [(m, n, 1) for n in sides for m in sides if m * n <= most_blocks]
    return Legal(
        sorted(shapes, key=math.prod),
        f"M and N are powers of two up to {longest_side}, K is 1, and there are at most {most_blocks} blocks",
    )


DENSE_FORMATS = (*reversed(HALF_DTYPES), *FP8_DTYPES)
