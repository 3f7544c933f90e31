"""What the families on `mma.sync` share: operands as templates/warp names them, limits and costs."""

from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Alignment, Shape
from cutjit.codegen.formats import BLOCK_FORMATS, DATA_LAYOUTS, FORMATS, SCALE_LAYOUTS
from cutjit.codegen.fp4_products import layout_refusal
from cutjit.codegen.gpus import TARGETS, Gpu

PIECE_ELEMENTS = 32
"""A thread reads FP4 data 16 bytes at a time."""

SCHEDULER_THREADS = 4 * 32
"""A block has one warp on each of an SM's schedulers for this many threads."""

# The share of the nominal bandwidth at which an H100 streams weights.
_STREAMING_EFFICIENCY = 0.97
_LARGEST_EXTENT = (1 << 31) - (1 << 16) - 1


def cpp_matrix(config: KernelConfig, operand: str) -> str:
    """The `Fp4Matrix` type of operand `a` or `b`."""
    element, layout, scales = (getattr(config, operand + end) for end in ("", "_layout", "_scale_layout"))
    tags = FORMATS[element].cpp_type, DATA_LAYOUTS[layout].cpp_tag, SCALE_LAYOUTS[scales].cpp_tag
    return f"Fp4Matrix<{', '.join(tags)}>"


def cpp_source(config: KernelConfig, operand: str) -> str:
    """The type that gives operand `a` or `b` as 16-bit values."""
    element = getattr(config, operand)
    if element in BLOCK_FORMATS:
        return f"Decoded<{cpp_matrix(config, operand)}>"
    if not config.quantize_a:
        return f"Plain<{FORMATS[element].cpp_type}>"
    assert config.b is not None
    rounding = (config.scale_rounding or "even").capitalize()
    return f"Quantized<{FORMATS[element].cpp_type}, {FORMATS[config.b].cpp_type}, ScaleRounding::k{rounding}>"


def common_context(config: KernelConfig) -> dict[str, Any]:
    assert config.out_dtype is not None
    return {
        "output": FORMATS[config.out_dtype].cpp_type,
        "overlap": TARGETS[str(config.arch)].has_dependent_launch,
    }


def alignment(config: KernelConfig) -> Alignment:
    """NVFP4 rows may end in half a piece, so a second kernel in the library takes them 8 bytes at a time."""
    a_bytes, b_bytes = (
        8 if operand == ("nvfp4", "row_major") else 16
        for operand in ((config.a, config.a_layout), (config.b, config.b_layout))
    )
    return Alignment(a_bytes, b_bytes)


def extent_refusal(shape: Shape) -> str | None:
    is_large = max(shape.m, shape.n, shape.k) > _LARGEST_EXTENT
    return f"M, N and K may be at most {_LARGEST_EXTENT}" if is_large else None


def refusal(config: KernelConfig, shape: Shape) -> str | None:
    return extent_refusal(shape) or layout_refusal(config, shape)


def memory_us(size_bytes: float, gpu: Gpu) -> float:
    return size_bytes / (_STREAMING_EFFICIENCY * gpu.memory_gb_per_s * 1e3)
