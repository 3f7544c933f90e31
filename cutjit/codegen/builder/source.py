"""A config in CUTLASS's words: the variables of builder/kernel.j2."""

from __future__ import annotations

import math
from typing import Any

from cutjit.codegen.builder.blocks import Block
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.epilogue import OPERANDS, inline_context

TMA_ALIGNMENT_BITS = 128

_ELEMENTS = {
    "float32": "float",
    "float16": "cutlass::half_t",
    "bfloat16": "cutlass::bfloat16_t",
    "float8_e4m3fn": "cutlass::float_e4m3_t",
    "float8_e5m2": "cutlass::float_e5m2_t",
    "nvfp4": "cutlass::nv_float4_t<cutlass::float_e2m1_t>",
    "mxfp4": "cutlass::mx_float4_t<cutlass::float_e2m1_t>",
    "mxfp8": "cutlass::mx_float8_t<cutlass::float_e4m3_t>",
}
_RASTERS = {None: "Heuristic", "along_m": "AlongM", "along_n": "AlongN"}


def _leaves(block: Block) -> list[str]:
    """The children of the visitor tree's root, in the order that `builder::Evaluate` expects."""
    rows, columns = block.rows, block.columns
    nodes = {
        "alpha": "builder::Scalar<&Sources::alpha>",
        "beta": "builder::Scalar<&Sources::beta>",
        "bias": f"builder::Vector<&Sources::bias, ElementD, builder::kPerColumn, {columns}>",
        "c": "epilogue::fusion::Sm90SrcFetch<ElementD>",
        "col_scale": f"builder::Vector<&Sources::col_scale, float, builder::kPerColumn, {columns}>",
        "row_scale": f"builder::Vector<&Sources::row_scale, float, builder::kPerRow, {rows}>",
    }
    scaled = f"builder::ScaledAccumulator<{rows}, {columns}>"
    accumulator = scaled if block.product.is_block_scaled else "epilogue::fusion::Sm90AccFetch"
    return [accumulator, *(nodes[name] for name in OPERANDS if name in block.product.operands)]


def _grouping_context(config: KernelConfig, kernel_name: str) -> dict[str, str]:
    if config.grouping:
        grouping = f"cutjit::Grouping::k{config.grouping.title()}"
        return {
            "problem_shape": "gemm::GroupProblemShape<Shape<int, int, int>>",
            "tile_scheduler": "void",
            "operation": f"GroupedGemm<Kernel, {kernel_name}, Epilogue, {grouping}>",
        }
    scheduler = "StreamK" if config.tile_scheduler == "stream_k" else "Persistent"
    return {
        "problem_shape": "Shape<int, int, int, int>",
        "tile_scheduler": f"gemm::{scheduler}Scheduler",
        "operation": f"Gemm<Kernel, {kernel_name}, Epilogue>",
    }


def source_context(config: KernelConfig, block: Block, kernel_name: str) -> dict[str, Any]:
    """All but the architecture's tags, which its family supplies."""
    assert config.b and config.epilogue and config.cluster and config.stages
    product = block.product

    def layout(is_row_major: bool) -> str:
        # A pointer to a layout asks for an array of strides, one for each group.
        return f"layout::{'Row' if is_row_major else 'Column'}Major" + "*" * product.is_grouped

    return {
        **inline_context(config.epilogue),
        **_grouping_context(config, kernel_name),
        "kernel_name": kernel_name,
        "op_class": "OpClassBlockScaledTensorOp" if product.is_block_scaled else "OpClassTensorOp",
        "element_a": _ELEMENTS[product.element],
        "element_b": _ELEMENTS[config.b],
        "element_c": "ElementD" if "c" in product.operands else "void",
        "element_d": _ELEMENTS[product.out_dtype],
        "layout_a": layout(not product.a_is_column_major),
        # CUTLASS names B's layout as a [K, N] matrix, and we as [N, K].
        "layout_b": layout(product.b_is_column_major),
        "layout_d": layout(True),
        "alignment_ab": TMA_ALIGNMENT_BITS // product.bits,
        "alignment_d": TMA_ALIGNMENT_BITS // product.out_bits,
        "leaves": _leaves(block),
        "smem_bound_bytes": block.smem_bytes(config.stages),
        "is_clustered": math.prod(config.cluster) > 1,
        "raster": _RASTERS[config.raster],
    }
