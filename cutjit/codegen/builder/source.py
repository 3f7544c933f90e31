"""A config in CUTLASS's words: the variables of builder/kernel.j2."""

from __future__ import annotations

import math
from typing import Any

from cutjit.codegen.builder.blocks import Block
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.formats import FORMATS

TMA_ALIGNMENT_BITS = 128

_RASTERS = {None: "Heuristic", "along_m": "AlongM", "along_n": "AlongN"}


def _sums(block: Block) -> list[str]:
    """The nodes that give `acc`, or `gate` and `up`."""
    product, stock = block.product, "epilogue::fusion::Sm90AccFetch"
    scaled = f"builder::ScaledAccumulator<{block.rows}, {block.columns}"
    if product.sums == 1:
        return [f"{scaled}>" if product.is_block_scaled else stock]
    in_registers = ("builder::GateFetch", "builder::UpFetch")
    gate, up = (stock, "builder::TmemUpFetch") if block.keeps_sums_in_tmem else in_registers
    if product.is_block_scaled:
        return [f"{scaled}, {gate}>", f"{scaled}, {up}, builder::kScaleOfUp>"]
    return [gate, up]


def _leaves(block: Block) -> list[str]:
    """The children of the visitor tree's root, in the order that `builder::Evaluate` expects."""
    rows, columns = block.rows, block.columns
    nodes = {
        "": "builder::Scalar<{source}>",
        "m": f"builder::Vector<{{source}}, builder::kPerRow, {rows}>",
        "n": f"builder::Vector<{{source}}, builder::kPerColumn, {columns}>",
        "mn": "epilogue::fusion::Sm90SrcFetch<ElementD>",
        None: "builder::InRoot",
    }
    operands = enumerate(block.product.leaf_axes)
    return [
        *_sums(block),
        *(nodes[axes].format(source=f"builder::kFirstOperand + {i}") for i, axes in operands),
    ]


def _parts(config: KernelConfig, block: Block) -> tuple[int | str, ...]:
    """The arguments of `epilogue::Parts`, in the caller's axes: each warp of each tile gives one part."""
    step = -1 if block.product.is_swapped else 1
    (rows, columns), (down, across) = (block.rows, block.columns)[::step], block.warps[::step]
    return columns, rows, down, f"cutjit::Grouping::k{(config.grouping or 'none').title()}", across


def _grouping_context(config: KernelConfig, kernel_name: str) -> dict[str, str]:
    if config.grouping:
        grouping = f"cutjit::Grouping::k{config.grouping.title()}"
        return {
            "problem_shape": "gemm::GroupProblemShape<Shape<int, int, int>>",
            "tile_scheduler": "void",
            "operation": f"GroupedGemm<Kernel, {kernel_name}, Epilogue, Parts, {grouping}>",
        }
    scheduler = "StreamK" if config.tile_scheduler == "stream_k" else "Persistent"
    return {
        "problem_shape": "Shape<int, int, int, int>",
        "tile_scheduler": f"gemm::{scheduler}Scheduler",
        "operation": f"Gemm<Kernel, {kernel_name}, Epilogue, Parts>",
    }


def source_context(config: KernelConfig, block: Block, kernel_name: str) -> dict[str, Any]:
    """All but the architecture's tags, which its family supplies. `config` is in the MMA's axes."""
    assert config.a and config.b and config.cluster and config.stages
    product = block.product
    has_own_subtile = config.epilogue_tile or block.has_own_subtile or product.is_direct

    def layout(is_row_major: bool) -> str:
        # A pointer to a layout asks for an array of strides, one for each group.
        return f"layout::{'Row' if is_row_major else 'Column'}Major" + "*" * product.is_grouped

    def with_scales(data: str, side: str) -> str:
        scales = f"Scales::LayoutSF{side}" + "*" * product.is_grouped
        return f"cute::tuple<{data}, {scales}>" if product.is_blockwise else data

    return {
        **_grouping_context(config, kernel_name),
        "kernel_name": kernel_name,
        "op_class": "OpClassBlockScaledTensorOp" if product.is_block_scaled else "OpClassTensorOp",
        "element_a": FORMATS[product.element].cutlass_type,
        "element_b": FORMATS[config.a if product.is_swapped else config.b].cutlass_type,
        "element_c": "ElementD" if product.has_source else "void",
        "element_d": FORMATS[product.out_dtype].cutlass_type,
        "layout_a": with_scales(layout(not product.a_is_column_major), "A"),
        # CUTLASS names B's layout as a [K, N] matrix, and we as [N, K].
        "layout_b": with_scales(layout(product.b_is_column_major), "B"),
        "layout_d": layout(not product.is_swapped),
        "tile": (block.tile[0], block.columns, block.tile[2]),
        "cluster": config.cluster,
        "subtile": block.subtile if has_own_subtile else None,
        "has_visitors": block.has_visitors,
        "is_blockwise": product.is_blockwise,
        "is_block_scaled": product.is_block_scaled,
        "alignment_ab": TMA_ALIGNMENT_BITS // product.bits,
        "alignment_d": TMA_ALIGNMENT_BITS // product.out_bits,
        "is_program": bool(product.in_root),
        "is_swapped": product.is_swapped,
        "parts": _parts(config, block),
        "leaves": _leaves(block),
        "smem_bound_bytes": block.smem_bytes(config.stages),
        "is_clustered": math.prod(config.cluster) > 1,
        "raster": _RASTERS[config.raster],
    }
