"""What the families that decode FP4 themselves have in common: rules, limits and C++ names."""

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Legal, Shape
from cutjit.codegen.formats import BLOCK_FORMATS

CPP_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float"}
CPP_SCALE_LAYOUTS = {"row_major": "RowMajor", "128x4": "Scales128x4", "aiter": "ScalesAiter"}

SCALE_LAYOUTS = Legal(tuple(CPP_SCALE_LAYOUTS), "these are the scale layouts")
DATA_LAYOUTS = Legal(("row_major", "aiter", "prepared"), "packed data runs along K")


def scale_rounding(config: KernelConfig) -> Legal | None:
    quantizes_to_mx = config.quantize_a and config.b == "mxfp4"
    return Legal(["even", "floor", "ceil"], "these are the roundings") if quantizes_to_mx else None


def grouping(config: KernelConfig) -> Legal | None:
    return Legal(["offsets", "list"], "these are the groupings") if config.op == "grouped_gemm" else None


def scale_layouts(element: str | None, data_layout: str | None) -> Legal | None:
    """An operand's scale layouts. The default for prepared data is the one that `prepare` gives."""
    if element not in BLOCK_FORMATS:
        return None
    if data_layout == "prepared":
        return Legal(["128x4", "row_major", "aiter"], SCALE_LAYOUTS.rule)
    return SCALE_LAYOUTS


def layout_refusal(config: KernelConfig, shape: Shape) -> str | None:
    """Why the FP4 weights, which are a gemv's A and else B, cannot have this shape in their layout."""
    is_gemv = config.op == "gemv"
    element, layout = (config.a, config.a_layout) if is_gemv else (config.b, config.b_layout)
    name, rows = ("M", shape.m) if is_gemv else ("N", shape.n)
    assert element is not None and layout is not None
    k_multiple = {"aiter": 64, "prepared": 32}.get(layout, BLOCK_FORMATS[element].block)
    if shape.k % k_multiple:
        return f"K={shape.k} must be a multiple of {k_multiple}"
    if layout == "aiter" and rows % 16:
        return f"{name}={rows} must be a multiple of 16"
    return None
