"""A product of narrow operands as an exact decoding to 16 bits, and then a dense product.

A decoder leaves a float32 factor for each row of a format that has scales. The dense product's epilogue
begins by applying those to its sums, so that any family can be that product.

MXFP4 weights beside an MXFP8 A may instead be widened to MXFP8, under the scales that they have.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from cutjit.codegen import epilogue
from cutjit.codegen.config import KernelConfig, unchecked_replace
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import BLOCK_FORMATS, FP8_DTYPES, HALF_DTYPES
from cutjit.errors import ConfigError

DECODED_DTYPES = {
    "nvfp4": ("bfloat16", "float16"),
    "mxfp4": ("bfloat16", "mxfp8"),
    "mxfp8": ("bfloat16",),
    **dict.fromkeys(("fp8_rowwise", *FP8_DTYPES), ("bfloat16", "float16")),
}
"""Those that hold each format exactly. None holds an element times a float32 scale that changes along K."""

MOST_OPTIONAL_BYTES = 1 << 30
"""The most that selection spends on decoded operands where some kernel reads them as they are."""


@dataclass(frozen=True)
class Decoding:
    """What stands in front of a dense product."""

    a: KernelConfig | None
    b: KernelConfig | None
    """The decoders. A 16-bit A has none."""
    epilogue: str
    """The product's, before the factors joined it."""
    factors: tuple[tuple[str, str], ...]
    """The operand of the epilogue that holds those of `a`, and of the weights of `acc`, `gate` or `up`."""
    gating: str | None = None
    """The call's, whether or not the product fuses it."""

    @property
    def widens(self) -> bool:
        return self.b is not None and self.b.out_dtype in BLOCK_FORMATS

    @property
    def decoders(self) -> dict[str, KernelConfig]:
        return {side: decoder for side, decoder in (("a", self.a), ("b", self.b)) if decoder}

    def matrices(self, shape: Shape) -> dict[str, tuple[KernelConfig, Shape]]:
        """Each decoder, and all of its operand as it sees that."""
        rows = shape.n * (2 if self.gating in ("halves", "interleaved") else 1)
        count = shape.batch * shape.groups * (2 if self.gating == "pair" else 1)
        extents = {"a": Shape(shape.m, 1, shape.k, shape.batch), "b": Shape(rows, 1, shape.k, count)}
        return {side: (decoder, extents[side]) for side, decoder in self.decoders.items()}

    def size_bytes(self, shape: Shape) -> int:
        """The most that a call takes. Rows of 16-bit numbers are padded to 16 bytes, and have a factor."""
        rows = sum(matrix.batch * matrix.m for _, matrix in self.matrices(shape).values())
        return rows * (shape.k if self.widens else 16 * -(-shape.k // 8) + 4)

    def lift(self, product: KernelConfig) -> KernelConfig:
        if self.b and self.widens:
            return unchecked_replace(product, b=self.b.a, b_layout=self.b.a_layout, decoding="widened")
        fields = {
            side + end: getattr(decoder, "a" + end)
            for side, decoder in self.decoders.items()
            for end in ("", "_layout", "_scale_layout")
        }
        return unchecked_replace(product, **fields, epilogue=self.epilogue, decoding="separate")


def _dense_dtype(a: str | None, b: str | None) -> str | None:
    """The type in which a pair of formats is multiplied, if it is one of those that are decoded."""
    if b not in DECODED_DTYPES:
        return None
    if a in HALF_DTYPES:
        return a if b in BLOCK_FORMATS and a in DECODED_DTYPES[b] else None
    return "bfloat16" if a == b or {a, b} <= set(FP8_DTYPES) or (a, b) == ("mxfp8", "mxfp4") else None


def _decoder(config: KernelConfig, side: str, dtype: str) -> KernelConfig | None:
    stored = {"a" + end: getattr(config, side + end) for end in ("", "_layout", "_scale_layout")}
    if stored["a"] == dtype:
        return None
    return unchecked_replace(KernelConfig(), op="decode", out_dtype=dtype, arch=config.arch, **stored)


def _factors(config: KernelConfig) -> tuple[tuple[str, str], ...]:
    sums = ("gate", "up") if config.gating else ("acc",)
    owners = ("a",) * (config.a in BLOCK_FORMATS) + sums * (config.b in BLOCK_FORMATS)
    taken = {operand.name for operand in config.operands}

    def free_name(owner: str) -> str:
        names = (f"{'b' if owner == 'acc' else owner}_factor{number or ''}" for number in itertools.count())
        return next(name for name in names if name not in taken)

    return tuple((owner, free_name(owner)) for owner in owners)


def widened(config: KernelConfig) -> tuple[KernelConfig, Decoding] | None:
    """The product of MXFP8 on both sides, and its decoder."""
    if (config.a, config.b) != ("mxfp8", "mxfp4"):
        return None
    decoder = _decoder(unchecked_replace(config, b_scale_layout=None), "b", "mxfp8")
    decoding = Decoding(None, decoder, config.epilogue or "acc", (), config.gating)
    return unchecked_replace(config, b="mxfp8", b_layout=None), decoding


@functools.lru_cache(maxsize=1024)
def lowered(config: KernelConfig) -> tuple[KernelConfig, Decoding] | None:
    """The dense product and its decoders. `None` if there are none, or the epilogue has no room for more."""
    dtype = _dense_dtype(config.a, config.b)
    if dtype is None or config.quantize_a:
        return None
    decoders = _decoder(config, "a", dtype), _decoder(config, "b", dtype)
    decoding = Decoding(*decoders, config.epilogue or "acc", _factors(config), config.gating)
    try:
        scaled = epilogue.with_scaled_sums(decoding.epilogue, dict(decoding.factors))
    except ConfigError:
        return None
    sides = itertools.compress("ab", decoders)
    opened = {side + end: None for side in sides for end in ("_layout", "_scale_layout")}
    return unchecked_replace(config, a=dtype, b=dtype, epilogue=scaled, **opened), decoding
