"""The formats that operands come in, and the layouts in which they are stored: one record for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    element_bits: int
    element_dtype: str
    """torch's name for the elements as they are stored."""
    cpp_type: str
    """In cutjit's own headers."""
    cutlass_type: str
    block: int = 0
    """How many consecutive elements along K share a scale; 0 if there are no scales."""
    scale_dtype: str = ""
    has_global_scale: bool = False
    block_rows: int = 1
    """How many consecutive rows share a scale."""
    suits: str = ""
    """What `quantize_a` rounds A to beside such weights, if that is another format."""

    @property
    def has_float_scales(self) -> bool:
        """Such scales are always row-major, and the last block of a row or a column may be short."""
        return self.scale_dtype == "float32"

    @property
    def k_multiple(self) -> int:
        return 1 if self.has_float_scales else self.block

    @property
    def scale_bytes(self) -> float:
        """An element's share of a scale."""
        return (4 if self.has_float_scales else 1) / (self.block * self.block_rows) if self.block else 0

    @property
    def element_bytes(self) -> float:
        """The storage of one element, with its share of a scale."""
        return self.element_bits / 8 + self.scale_bytes


_E2M1, _E4M3, _E8M0 = "float4_e2m1fn_x2", "float8_e4m3fn", "float8_e8m0fnu"

WHOLE_ROW = 1 << 40
"""A block that is longer than any row."""

FORMATS = {
    "nvfp4": Format(
        4, _E2M1, "Nvfp4", "cutlass::nv_float4_t<cutlass::float_e2m1_t>", 16, _E4M3, has_global_scale=True
    ),
    "mxfp4": Format(4, _E2M1, "Mxfp4", "cutlass::mx_float4_t<cutlass::float_e2m1_t>", 32, _E8M0),
    "mxfp8": Format(8, _E4M3, "Mxfp8", "cutlass::mx_float8_t<cutlass::float_e4m3_t>", 32, _E8M0),
    "fp8_rowwise": Format(8, _E4M3, "Fp8Rowwise", "cutlass::float_e4m3_t", WHOLE_ROW, "float32"),
    "fp8_1x128": Format(8, _E4M3, "Fp8By1x128", "cutlass::float_e4m3_t", 128, "float32"),
    "fp8_128x128": Format(
        8, _E4M3, "Fp8By128x128", "cutlass::float_e4m3_t", 128, "float32", block_rows=128, suits="fp8_1x128"
    ),
    "float8_e4m3fn": Format(8, _E4M3, "__nv_fp8_e4m3", "cutlass::float_e4m3_t"),
    "float8_e5m2": Format(8, "float8_e5m2", "__nv_fp8_e5m2", "cutlass::float_e5m2_t"),
    "float16": Format(16, "float16", "__half", "cutlass::half_t"),
    "bfloat16": Format(16, "bfloat16", "__nv_bfloat16", "cutlass::bfloat16_t"),
    "float32": Format(32, "float32", "float", "float"),
}

ELEMENT_BITS = {name: format.element_bits for name, format in FORMATS.items()}
BLOCK_FORMATS = {name: format for name, format in FORMATS.items() if format.block}
FLOAT_SCALED_FORMATS = tuple(name for name, format in FORMATS.items() if format.has_float_scales)
BYTE_SCALED_FORMATS = tuple(name for name in BLOCK_FORMATS if name not in FLOAT_SCALED_FORMATS)
FP4_FORMATS = tuple(name for name, bits in ELEMENT_BITS.items() if bits == 4)
FP8_DTYPES = tuple(name for name, bits in ELEMENT_BITS.items() if bits == 8 and name not in BLOCK_FORMATS)
HALF_DTYPES = tuple(name for name, bits in ELEMENT_BITS.items() if bits == 16)
OUT_DTYPES = (*HALF_DTYPES, "float32")
SATURATING_DTYPE = "float8_e4m3fn"


def has_global_scale(name: str | None) -> bool:
    return name in FORMATS and FORMATS[name].has_global_scale


def has_scale_rounding(name: str | None) -> bool:
    """Whether its scales are powers of two, among which `scale_rounding` chooses."""
    return name in FORMATS and FORMATS[name].scale_dtype == _E8M0


def suited_to(weights: str | None) -> str | None:
    """The format that `quantize_a` rounds A to, unless `a_format` names another."""
    return BLOCK_FORMATS[weights].suits or weights if weights in BLOCK_FORMATS else None


@dataclass(frozen=True)
class Layout:
    """An order in memory, made of tiles of `rows` by `columns`: of scales, or of elements along K."""

    rows: int
    columns: int
    cpp_tag: str
    """In templates/common/layouts.cuh."""


SCALE_LAYOUTS = {
    "row_major": Layout(1, 1, "RowMajor"),
    "128x4": Layout(128, 4, "Scales128x4"),
    "aiter": Layout(256, 8, "ScalesAiter"),
}
"""Scales are padded to whole tiles. All but the first are for one-byte scales."""

DATA_LAYOUTS = {
    "row_major": Layout(1, 1, "RowMajor"),
    "aiter": Layout(16, 64, "Aiter"),
    "prepared": Layout(1, 32, "Prepared"),
}
"""Of block-scaled data, which must fill whole tiles. All but the first are for 4-bit formats."""
