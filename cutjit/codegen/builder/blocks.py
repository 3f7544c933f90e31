"""One thread block's part in a kernel: its tile, its shared memory, and its share of a multicast."""

from __future__ import annotations

from dataclasses import dataclass

from cutjit.codegen.config import Extents
from cutjit.codegen.formats import BLOCK_FORMATS, BYTE_SCALED_FORMATS, ELEMENT_BITS, FLOAT_SCALED_FORMATS

SCALE_TILE_ROWS = 128
SWIZZLE_ROWS = 8
"""Shared memory is swizzled in groups of eight rows, which a multicast must not cut through."""
SWIZZLE_BYTES = 128
"""The widest swizzle, by which column-major operands are laid out."""
LEAST_SWIZZLE_BYTES = 32
MAX_STAGES = 16
"""CUTLASS has no limit. Past this one nothing is gained, and the barriers outgrow their room."""

_ALIGNMENT_BYTES = 1024
_BARRIER_BYTES = 1024
_TENSOR_MAP_BYTES = 1024
_EMPTY_STRUCT_BYTES = 16
_SCALE_PIPELINE_BYTES = 16


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Product:
    """The part of a config that says what to compute, as far as tiles depend on it, in the MMA's axes."""

    arch: str
    element: str
    """A's format. B's is as wide."""
    out_dtype: str
    operand_axes: tuple[str, ...]
    """Of each of the epilogue's operands."""
    a_is_column_major: bool
    b_is_column_major: bool
    is_grouped: bool
    is_swapped: bool = False
    """Whether this is the transpose of the caller's product, so that the result is column-major."""
    is_direct: bool = False
    """Whether the epilogue stores from registers, not through shared memory."""
    source: int | None = None
    """The operand that CUTLASS loads as its C: the first matrix of the result's dtype that is read."""
    in_root: tuple[int, ...] = ()
    """The operands that builder/program.cuh loads, stores or reduces, without shared memory."""
    sums: int = 1
    """How many make one element of the result: two, if it is gated."""

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def out_bits(self) -> int:
        return ELEMENT_BITS[self.out_dtype]

    @property
    def matrices(self) -> int:
        return self.operand_axes.count("mn")

    @property
    def has_source(self) -> bool:
        return self.source is not None

    @property
    def leaf_axes(self) -> tuple[str | None, ...]:
        """Of each operand that a leaf of the visitor tree reads."""
        return tuple(
            None if i in self.in_root and i != self.source else axes
            for i, axes in enumerate(self.operand_axes)
        )

    @property
    def is_block_scaled(self) -> bool:
        """Whether the tensor cores apply scales."""
        return self.element in BYTE_SCALED_FORMATS

    @property
    def is_blockwise(self) -> bool:
        """Whether the mainloop applies float32 scales."""
        return self.element in FLOAT_SCALED_FORMATS


@dataclass(frozen=True)
class Block:
    product: Product
    tile: Extents
    """The MMA's tile, which `2sm` shares between two blocks. Its N counts the gate's rows and up's."""
    sharers: int
    subtile: tuple[int, int]
    """The piece of the output that the epilogue passes through shared memory at a time."""
    source_stages: int = 4
    """How many subtiles of a matrix operand the epilogue loads ahead."""
    has_visitors: bool = True
    """Whether the epilogue is CUTLASS's, which runs a visitor tree, and not builder/direct_epilogue.cuh."""
    warps: tuple[int, int] = (4, 1)
    """How many of the epilogue's warps lie down a tile, and across it."""
    has_own_subtile: bool = False
    """Whether `subtile` is ours, and not what the builder would choose."""
    passes: int = 1
    """How often the mainloop goes along K: twice, if it multiplies by the gate's weights and up's in turn."""
    keeps_sums_in_tmem: bool = False

    @property
    def rows(self) -> int:
        return self.tile[0] // self.sharers

    @property
    def columns(self) -> int:
        """The result's."""
        return self.tile[1] // self.product.sums

    @property
    def mma_columns(self) -> int:
        """The rows of weights that a stage multiplies by."""
        return self.tile[1] // self.passes

    @property
    def b_rows(self) -> int:
        """The rows of one matrix of weights in the block's own shared memory."""
        return self.columns // self.sharers

    @property
    def stage_bytes(self) -> int:
        product, k = self.product, self.tile[2]
        data_bytes = (self.rows + self.mma_columns // self.sharers) * k * product.bits // 8
        if product.is_blockwise:
            return data_bytes + round_up(4 * (self.rows + 1), _SCALE_PIPELINE_BYTES) + _SCALE_PIPELINE_BYTES
        if not product.is_block_scaled:
            return data_bytes
        # Each block of a pair holds all of B's scales, in whole tiles.
        scale_rows = self.rows + round_up(self.columns, SCALE_TILE_ROWS)
        return data_bytes + scale_rows * k // BLOCK_FORMATS[product.element].block

    @property
    def epilogue_bytes(self) -> int:
        """The subtiles, counted as the epilogue builders' dispatch policies do, and our staged vectors."""
        product, (rows, columns) = self.product, self.subtile
        if not self.has_visitors:
            return _EMPTY_STRUCT_BYTES
        subtiles = (self.rows // rows) * (self.columns // columns)
        buffers = min(subtiles, 2)
        if product.has_source:
            buffers = max(min(subtiles, self.source_stages), buffers + 1)
        per_row = product.leaf_axes.count("m") + product.is_block_scaled * product.sums
        per_column = product.leaf_axes.count("n") + product.is_block_scaled * product.sums
        vector_bytes = 4 * (per_row * self.rows + per_column * self.columns)
        # sm_100a's direct epilogue keeps a byte for each element, in case a tree reduces.
        element_bytes = 1 if product.is_direct else buffers * product.out_bits // 8
        return rows * columns * element_bytes + vector_bytes + _EMPTY_STRUCT_BYTES

    def smem_bytes(self, stages: int) -> int:
        """An upper bound, which every generated source asserts."""
        parts = (
            _BARRIER_BYTES + _TENSOR_MAP_BYTES * self.product.is_grouped * self.product.sums,
            self.epilogue_bytes,
            stages * self.stage_bytes,
        )
        return sum(round_up(part, _ALIGNMENT_BYTES) for part in parts)

    def most_stages(self, capacity_bytes: int) -> int:
        return min((capacity_bytes - self.smem_bytes(0)) // self.stage_bytes, MAX_STAGES)

    def suits_layouts(self) -> bool:
        """Whether each column-major operand, and an 8-bit result, fills whole swizzles."""
        product = self.product
        if product.out_bits == 8 and self.columns % LEAST_SWIZZLE_BYTES:
            return False
        extents = [self.rows] * product.a_is_column_major + [self.b_rows] * product.b_is_column_major
        return all(extent * product.bits // 8 % SWIZZLE_BYTES == 0 for extent in extents)

    def suits_cluster(self, cluster: Extents) -> bool:
        """Whether the blocks that share an operand can each load an equal slice of it for all."""
        product, k = self.product, self.tile[2]
        a_extent = k if product.a_is_column_major else self.rows
        b_extent = k if product.b_is_column_major else self.b_rows
        return (
            cluster[0] % self.sharers == 0
            and a_extent % (SWIZZLE_ROWS * cluster[1]) == 0
            and b_extent % (SWIZZLE_ROWS * cluster[0] // self.sharers) == 0
        )
