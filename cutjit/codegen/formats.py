"""The element formats that operands come in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockFormat:
    """A format in which each `block` consecutive elements along K share a one-byte scale."""

    element_bits: int
    block: int


BLOCK_FORMATS = {
    "nvfp4": BlockFormat(element_bits=4, block=16),
    "mxfp4": BlockFormat(element_bits=4, block=32),
    "mxfp8": BlockFormat(element_bits=8, block=32),
}
FP4_FORMATS = ("nvfp4", "mxfp4")
HALF_DTYPES = ("float16", "bfloat16")
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")
OUT_DTYPES = (*HALF_DTYPES, "float32")

ELEMENT_BITS = {
    **{name: block_format.element_bits for name, block_format in BLOCK_FORMATS.items()},
    **dict.fromkeys(FP8_DTYPES, 8),
    **dict.fromkeys(HALF_DTYPES, 16),
    "float32": 32,
}
