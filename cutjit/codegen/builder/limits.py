"""The shapes that a kernel from CUTLASS's collective builders cannot compute."""

from __future__ import annotations

from cutjit.codegen.builder.blocks import Block, Product, ceil_div
from cutjit.codegen.builder.source import TMA_ALIGNMENT_BITS
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import BLOCK_FORMATS

_LARGEST_EXTENT = (1 << 31) - 1024
"""CUTLASS holds extents in an `int`, and rounds them up to whole tiles there."""
_LARGEST_GRID_SIDE = 65535


def refusal(config: KernelConfig, block: Block, shape: Shape, *, has_launch_control: bool) -> str | None:
    product = block.product
    limits = dict.fromkeys(("M", "N", "K", "batch"), _LARGEST_EXTENT)
    if product.is_grouped:
        limits["groups"] = _LARGEST_GRID_SIDE
    elif has_launch_control:
        sides = _LARGEST_GRID_SIDE - 15  # Leaves room to round up to whole clusters.
        batches = _LARGEST_GRID_SIDE // (config.split_k or 1)  # The grid's z counts the parts of each.
        down, across = "NM" if product.is_swapped else "MN"
        limits |= {down: sides * block.rows, across: sides * block.columns, "batch": batches}
    extents = {"M": shape.m, "N": shape.n, "K": shape.k, "batch": shape.batch, "groups": shape.groups}
    for name, limit in limits.items():
        if extents[name] > limit:
            return f"{name}={extents[name]} is above this kernel's limit of {limit}"
    multiple = TMA_ALIGNMENT_BITS // product.bits
    if config.gating == "halves" and product.b_is_column_major and shape.n % multiple:
        return f"N={shape.n} is not a multiple of {multiple}, so that TMA could not start at up's rows"
    return _block_scaled_refusal(product, shape) if product.is_block_scaled else None


def _block_scaled_refusal(product: Product, shape: Shape) -> str | None:
    """What `can_implement` refuses. Dense kernels have no family to fall back on, and take padded copies."""
    for name, extent, bits in (("K", shape.k, product.bits), ("N", shape.n, product.out_bits)):
        if extent % (multiple := TMA_ALIGNMENT_BITS // bits):
            return f"{name}={extent} is not a multiple of {multiple}"
    scales = max(shape.m, shape.n) * ceil_div(shape.k, BLOCK_FORMATS[product.element].block)
    if scales > _LARGEST_EXTENT // 2:
        return (
            f"an operand has {scales} block scales, and CUTLASS's layout of them holds {_LARGEST_EXTENT // 2}"
        )
    return None
