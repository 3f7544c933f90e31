"""fp16, bf16 and fp8 products on Hopper, from CUTLASS's TMA warp-specialised mainloops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cutjit.codegen.builder import warp_groups
from cutjit.codegen.builder.blocks import Block, Product
from cutjit.codegen.builder.cost import Pace
from cutjit.codegen.builder.family import DENSE_FORMATS, BuilderFamily, power_of_two_clusters
from cutjit.codegen.config import Extents, KernelConfig
from cutjit.codegen.epilogue import Call, nodes_of, parse
from cutjit.codegen.family import Legal
from cutjit.codegen.formats import FP8_DTYPES, HALF_DTYPES

_WGMMA_ROWS = 64
_COMMON_WGMMA_COLUMNS = {8, 16, 32, 64, 96, 128, 192, 256}
"""CuTe has the other widths only on request, as they add much to every compile."""

_LIGHT_FUNCTIONS = {"add", "sub", "mul", "neg", "abs", "relu", "min", "max"}

_MAC_BITS_PER_CLOCK = 2048 * 16
_SMEM_BYTES_PER_CLOCK = 128
# Fitted on an H100, together with the constants of `builder.cost`.
_EPILOGUE_BYTES_PER_CLOCK = 45.0
_GATING_SLOWDOWN = 3
"""Of the epilogue, for each byte of the result. From `dense_mlp`, whose activation is silu."""
_PROMOTION_CLOCKS = 300.0
"""For one warp group to see its fp8 wgmmas end, add their sums, and start the next."""

# Schedule, tile, cluster and split. The large tiles differ in width so that one of them fills its last wave.
_HALF_KERNELS = (
    ("cooperative", (128, 256, 64), (2, 1), 1),
    ("cooperative", (128, 224, 64), (2, 1), 1),
    ("cooperative", (128, 192, 64), (2, 1), 1),
    ("cooperative", (128, 160, 64), (2, 1), 1),
    ("pingpong", (128, 128, 64), (2, 1), 1),
    ("cooperative", (128, 64, 64), (1, 2), 1),
    ("pingpong", (64, 64, 128), (1, 1), 1),
    ("pingpong", (64, 32, 128), (1, 1), 1),
    ("cooperative", (128, 64, 64), (1, 1), 4),
)
# Its epilogue goes in subtiles of 16 columns, and hides behind the other warp group's mainloop only if light.
_WIDE_PINGPONG = ("pingpong", (128, 176, 64), (2, 1), 1)
_FP8_KERNELS = (
    ("cooperative", (256, 128, 128), (1, 2), 1),
    ("cooperative", (128, 192, 128), (2, 1), 1),
    ("cooperative", (128, 176, 128), (2, 1), 1),
    ("cooperative", (128, 128, 128), (2, 1), 1),
    ("cooperative", (128, 64, 128), (1, 2), 1),
    ("pingpong", (64, 128, 128), (1, 1), 1),
    ("pingpong", (64, 32, 128), (1, 1), 1),
    ("cooperative", (128, 64, 128), (1, 1), 4),
)
# With gating: a wide tile for few rows, and one that hides the activation. Timed on an H100 with `dense_mlp`.
_GATED_HALF_KERNELS = (("pingpong", (64, 256, 64), (2, 1), 1), ("pingpong", (128, 192, 64), (2, 1), 1))
# For the few rows that swap_ab makes the MMA's N.
_NARROW_KERNELS = (("pingpong", (64, 16, 128), (1, 1), 1), ("cooperative", (128, 16, 128), (1, 1), 4))


class _Pieces(NamedTuple):
    """The wgmmas in which a warp group multiplies 64 rows of a stage."""

    columns: int
    overlap: bool
    """Whether one piece's fp8 sums are promoted while the next is multiplied."""


def _pieces(block: Block, schedule: str) -> _Pieces:
    """In fp8, the widest of which two fit in registers beside the accumulators."""
    columns = block.mma_columns
    if block.product.bits == 8:
        accumulators = block.rows * columns // warp_groups.threads_per_tile(schedule)
        if accumulators + columns <= warp_groups.MOST_ACCUMULATORS:
            return _Pieces(columns, overlap=True)
        if columns % 16 == 0:
            return _Pieces(columns // 2, overlap=True)
    return _Pieces(columns, overlap=False)


def _is_light(config: KernelConfig) -> bool:
    """Whether it has no matrix, and takes one instruction for each operation."""
    functions = {
        node.function for node in nodes_of(parse(config.epilogue or "acc")) if isinstance(node, Call)
    }
    return functions <= _LIGHT_FUNCTIONS and not any(operand.is_matrix for operand in config.operands)


class HopperDense(BuilderFamily):
    name = "hopper_dense"
    archs = ("sm_90a",)
    formats = DENSE_FORMATS
    column_major_formats = HALF_DTYPES
    schedules = warp_groups.SCHEDULES
    has_launch_control = False
    gates_in_turn = False

    def mma_tiles(self, product: Product, schedule: str) -> Legal:
        threads = warp_groups.threads_per_tile(schedule)
        row_step = _WGMMA_ROWS * threads // 128
        # fp8 is summed one stage and one wgmma at a time, in registers of its own, and then added in fp32.
        is_fp8 = product.bits == 8
        depths = (128, 64) if is_fp8 else (64, 32, 128)
        partial_rows = row_step * is_fp8
        most_elements = warp_groups.MOST_ACCUMULATORS * threads
        default = (row_step, 128 if is_fp8 else 256, depths[0])
        # CuTe slices a swizzled layout only at whole periods, of 8 rows in fp8 and 16 in 16 bits.
        column_step = product.bits
        tiles = itertools.product(
            range(row_step, 257, row_step), range(column_step, 257, column_step), depths
        )
        return Legal(
            [default, *(tile for tile in tiles if (tile[0] + partial_rows) * tile[1] <= most_elements)],
            f"a {schedule} tile's M is a multiple of {row_step} and its N of {column_step}, both up to 256, "
            f"and its K is one of {sorted(depths)}; {f'(M + {partial_rows})' if is_fp8 else 'M'} x N is at "
            f"most {most_elements}, to fit in registers",
        )

    def cluster_shapes(self, product: Product) -> Legal:
        return power_of_two_clusters(longest_side=8, most_blocks=8)

    def block(self, product: Product, schedule: str, tile: Extents) -> Block:
        subtile = (warp_groups.threads_per_tile(schedule) // 2, math.gcd(32, tile[1] // product.sums))
        warps = (warp_groups.threads_per_tile(schedule) // 32, 1)
        is_own = product.out_bits == 8  # The builder would take wider subtiles for that.
        return Block(
            product, tile, 1, subtile, has_visitors=not product.is_direct, warps=warps, has_own_subtile=is_own
        )

    def subtiles(self, block: Block) -> Legal:
        return Legal(
            [(block.subtile[0], columns) for columns in (16, 32, 64, 128)],
            "its M is 128 if cooperative and 64 if pingpong, and its N is a power of two from 16 to 128",
        )

    def tags(self, config: KernelConfig) -> Mapping[str, Any]:
        assert config.schedule
        block = self.block_of(config)
        pieces = _pieces(block, config.schedule)
        return {
            "arch_tag": "Sm90",
            "is_fp8": config.a in FP8_DTYPES,
            "needs_extended_shapes": not {block.columns, block.mma_columns, pieces.columns}
            <= _COMMON_WGMMA_COLUMNS,
            "pieces": pieces,
            **warp_groups.schedule_tags(config),
        }

    def pace(self, block: Block, schedule: str) -> Pace:
        product, k_bits = block.product, block.tile[2] * block.product.bits
        pieces = _pieces(block, schedule)
        # A narrow wgmma is bound by reading its 64 rows of A, and all of B, from shared memory.
        slab_clocks = max(
            _WGMMA_ROWS * block.mma_columns * k_bits / _MAC_BITS_PER_CLOCK,
            (_WGMMA_ROWS * block.mma_columns // pieces.columns + block.mma_columns)
            * k_bits
            / 8
            / _SMEM_BYTES_PER_CLOCK,
        )
        if product.bits == 8:
            # Only a second warp group on the same tile can fill the gap that promotion leaves.
            warp_groups_on_tile = warp_groups.threads_per_tile(schedule) // 128
            slab_clocks = max(slab_clocks, (slab_clocks + _PROMOTION_CLOCKS) / warp_groups_on_tile)
        output_bytes = block.rows * block.columns * product.out_bits / 8
        return Pace(
            block.rows // _WGMMA_ROWS * slab_clocks,
            output_bytes
            * ((_GATING_SLOWDOWN if product.sums == 2 else 1) + product.matrices)
            / _EPILOGUE_BYTES_PER_CLOCK,
            hides_epilogue=schedule == "pingpong",
        )

    def mma_shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        half_kernels = [*_HALF_KERNELS, *[_WIDE_PINGPONG] * _is_light(config)]
        if config.gating and not any(operand.is_matrix or operand.result for operand in config.operands):
            half_kernels += _GATED_HALF_KERNELS
        kernels = _FP8_KERNELS if config.a in FP8_DTYPES else half_kernels
        narrow = _NARROW_KERNELS if config.swap_ab else ()
        for schedule, tile, (cluster_m, cluster_n), split_k in (*kernels, *narrow):
            yield {
                "schedule": schedule,
                "tile": tile,
                "cluster": (cluster_m, cluster_n, 1),
                "split_k": split_k,
            }


FAMILY = HopperDense()
