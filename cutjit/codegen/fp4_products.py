"""What the families that decode FP4 themselves have in common: rules and limits."""

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Legal, Shape
from cutjit.codegen.formats import BLOCK_FORMATS, DATA_LAYOUTS, HALF_DTYPES, SCALE_LAYOUTS, has_scale_rounding

ANY_DATA_LAYOUT = Legal(tuple(DATA_LAYOUTS), "packed data runs along K")


def a_layouts(config: KernelConfig) -> Legal:
    can_gather = config.a in HALF_DTYPES and config.grouping == "offsets"
    return Legal(
        ["row_major", *["indexed"] * can_gather],
        "A is read with K contiguous, and is indexed only in 16 bits and with offsets",
    )


def scale_rounding(config: KernelConfig) -> Legal | None:
    quantizes_to_mx = has_scale_rounding(config.rounded_format)
    return Legal(["even", "floor", "ceil"], "these are the roundings") if quantizes_to_mx else None


def scale_layouts(element: str | None, data_layout: str | None) -> Legal | None:
    """An operand's scale layouts. The default for prepared data is the one that `prepare` gives."""
    if element not in BLOCK_FORMATS:
        return None
    default = "128x4" if data_layout == "prepared" else "row_major"
    return Legal(sorted(SCALE_LAYOUTS, key=lambda name: name != default), "these are the scale layouts")


def layout_refusal(config: KernelConfig, shape: Shape, *, loads_by_tiles: bool = False) -> str | None:
    """Why the FP4 weights, which are a gemv's A and else B, cannot have this shape in their layout."""
    if config.operation.has_n:
        element, layout, name, rows = config.b, config.b_layout, "N", shape.n
        if config.gating == "interleaved" or (config.gating == "halves" and not loads_by_tiles):
            name, rows = "2N", 2 * rows
    else:
        element, layout, name, rows = config.a, config.a_layout, "M", shape.m
    assert element is not None and layout is not None
    tile = DATA_LAYOUTS[layout]
    if shape.k % (k_multiple := max(tile.columns, BLOCK_FORMATS[element].k_multiple)):
        return f"K={shape.k} must be a multiple of {k_multiple}"
    if rows % tile.rows:
        return f"{name}={rows} must be a multiple of {tile.rows}"
    return None
