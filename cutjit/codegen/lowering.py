"""Requests that a family serves under another description.

A family knows `quantize_a` only as false or `fused`, and only its own `op`. A separate quantisation is a
second kernel in front of a block-scaled product, and a product with one row or column is both a gemm and a
gemv. An epilogue that is not fused, and the quantisation of a result, are kernels behind a float32 product.
Narrow operands that a family cannot read are decoded in front of a dense one.
Lowering turns a user's config into the family's; lifting turns the completed config back.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cutjit.codegen import decoding, epilogue
from cutjit.codegen.config import HOW_FIELDS, STEP_FIELDS, KernelConfig, unchecked_replace
from cutjit.codegen.decoding import Decoding
from cutjit.codegen.epilogue import configs
from cutjit.codegen.family import Shape, float_outputs
from cutjit.codegen.formats import BLOCK_FORMATS, suited_to
from cutjit.codegen.operands import transposed_keyword
from cutjit.errors import ConfigError

AXIS_FIELDS = ("tile", "cluster", "epilogue_tile", "raster")
_MIRRORED_FIELDS = (("a", "b"), ("a_layout", "b_layout"), ("a_scale_layout", "b_scale_layout"))
_MIRRORED_RASTERS = {"along_m": "along_n", "along_n": "along_m"}
_MIRRORED_NAMES = _MIRRORED_RASTERS | {
    one: other
    for pair in (("M", "N"), ("A", "B"), *_MIRRORED_FIELDS[1:])
    for one, other in (pair, pair[::-1])
}


def mirrored(value: Any) -> Any:
    """A tile, a cluster or a raster, with M and N exchanged."""
    return (value[1], value[0], *value[2:]) if isinstance(value, tuple) else _MIRRORED_RASTERS.get(value)


def mirrored_how(config: KernelConfig) -> KernelConfig:
    """The config with the fields that say how to compute turned to the axes of the transpose."""
    return unchecked_replace(config, **{name: mirrored(getattr(config, name)) for name in AXIS_FIELDS})


def mirrored_words(text: str) -> str:
    """What is said of a product's axes, operands and fields, said of its transpose's."""
    return re.sub(r"\w+", lambda word: _MIRRORED_NAMES.get(word[0], transposed_keyword(word[0])), text)


def _transposed(config: KernelConfig) -> KernelConfig:
    """The config that computes D^T = B A^T."""
    changes: dict[str, Any] = {}
    for one, other in _MIRRORED_FIELDS:
        changes |= {one: getattr(config, other), other: getattr(config, one)}
    if config.epilogue:
        changes["epilogue"] = epilogue.transposed(config.epilogue)
    return unchecked_replace(mirrored_how(config), **changes)


@dataclass(frozen=True)
class View:
    """One operation seen as another. The user's config names it by `prefix` and the family's schedule."""

    prefix: str
    op: str
    family_op: str
    is_transposed: bool
    unit_extent: str
    """The user's dimension that must be 1."""

    def suits(self, config: KernelConfig) -> bool:
        if config.gating:
            return False
        if self.op == "gemv" and config.b in BLOCK_FORMATS and BLOCK_FORMATS[config.b].block_rows > 1:
            return False  # The vectors of a batch would share their scales.
        if self.is_transposed:
            return not config.quantize_a
        # Untransposed, a gemm's bias has one element and a gemv's has M.
        return all(operand.name != "bias" for operand in config.operands)

    def lower(self, config: KernelConfig) -> KernelConfig:
        schedule = (config.schedule or "").removeprefix(self.prefix)
        config = unchecked_replace(config, op=self.family_op, schedule=schedule or None)
        return _transposed(config) if self.is_transposed else config

    def lift(self, config: KernelConfig) -> KernelConfig:
        config = unchecked_replace(config, op=self.op, schedule=self.prefix + (config.schedule or ""))
        return _transposed(config) if self.is_transposed else config

    def lift_field(self, name: str, value: Any) -> Any:
        """A value of one of the family's fields, as the user would write it for `lift_words(name)`."""
        return getattr(self.lift(unchecked_replace(KernelConfig(), **{name: value})), self.lift_words(name))

    def lift_words(self, text: str) -> str:
        """What the family says of its axes, operands and fields, said of the user's."""
        return mirrored_words(text) if self.is_transposed else text

    def lower_shape(self, shape: Shape) -> Shape:
        return Shape(shape.n, shape.m, shape.k, shape.batch, shape.groups) if self.is_transposed else shape


VIEWS = (
    View("m1_", op="gemm", family_op="gemv", is_transposed=True, unit_extent="m"),
    View("n1_", op="gemm", family_op="gemv", is_transposed=False, unit_extent="n"),
    View("gemm_", op="gemv", family_op="gemm", is_transposed=True, unit_extent="n"),
)


@dataclass(frozen=True)
class Lowering:
    """A partial config as families see it, and those of the kernels that run before and after it."""

    config: KernelConfig
    view: View | None = None
    quantizer: KernelConfig | None = None
    finisher: KernelConfig | None = None
    encoder: KernelConfig | None = None
    unless_fused: KernelConfig | None = None
    """If it is set, the way is only for families that cannot fuse this config's epilogue."""
    decoding: Decoding | None = None


def _ways_to_quantize(config: KernelConfig) -> Iterator[Lowering]:
    if not config.operation.multiplies or not config.quantize_a:
        yield Lowering(config)
        return
    if config.b not in BLOCK_FORMATS or config.a in BLOCK_FORMATS:
        raise ConfigError(
            f"{'a_format' if config.a_format else 'quantize_a'} is refused with a={config.a}, b={config.b}: "
            "it quantises a plain A for a block-scaled B. Leave out both quantize_a and a_format."
        )
    if config.quantize_a != "separate":
        yield Lowering(unchecked_replace(config, quantize_a="fused"))
    if config.quantize_a != "fused":
        quantizer = KernelConfig(
            op="quantize",
            a=config.a,
            out_dtype=config.rounded_format,
            scale_rounding=config.scale_rounding,
            a_layout=config.a_layout,
            arch=config.arch,
        )
        left = dict.fromkeys(("a_layout", "quantize_a", "a_format", "scale_rounding"))
        product = unchecked_replace(config, a=config.rounded_format, **left)
        yield Lowering(product, quantizer=quantizer)


def _ways_to_decode(config: KernelConfig) -> Iterator[Lowering]:
    for way in _ways_to_quantize(unchecked_replace(config, decoding=None)):
        if config.decoding in (None, "fused"):
            yield way
        for name, lower in (("widened", decoding.widened), ("separate", decoding.lowered)):
            if config.decoding in (None, name) and (wider := lower(way.config)):
                yield replace(way, config=wider[0], decoding=wider[1])


def _ways_to_multiply(config: KernelConfig, tries_views: bool) -> Iterator[Lowering]:
    views = [view for view in VIEWS if view.op == config.op]
    named = [view for view in views if (config.schedule or "").startswith(view.prefix)]
    for way in _ways_to_decode(config):
        usable = [view for view in named or (views if tries_views else ()) if view.suits(way.config)]
        if not (named and usable):
            yield way
        for view in usable:
            yield replace(way, config=view.lower(way.config), view=view)


def is_open(config: KernelConfig) -> bool:
    """Whether it leaves open how the product's own kernel computes."""
    return all(getattr(config, name) is None for name in HOW_FIELDS if name not in STEP_FIELDS)


def lowerings(config: KernelConfig, *, unnamed_views: bool) -> Iterator[Lowering]:
    """The descriptions under which families may serve a config, the plain one first.

    A view that the schedule does not name is included only with `unnamed_views`, and only if the config
    leaves open how to compute. The latter goes for an unfused epilogue too, unless `fusion` asks for one.
    """
    if not config.operation.multiplies:
        yield Lowering(configs.checked(config))
        return
    # The default follows the user's A, which is not always the family's.
    config = unchecked_replace(config, out_dtype=config.out_dtype or float_outputs(config).values[0])
    fusion, config, encoder = config.fusion, unchecked_replace(configs.checked(config), fusion=None), None
    tries_views = unnamed_views and is_open(config)
    if configs.is_encoded(config):
        config, encoder = configs.without_encoder(config)
    fused = [] if fusion == "separate" else list(_ways_to_multiply(config, tries_views))
    yield from (replace(way, encoder=encoder) for way in fused)
    if fusion == "separate" or (is_open(config) and not fusion):
        product, finisher = configs.without_finisher(config)
        for way in _ways_to_multiply(product, tries_views and not config.gating):
            # A program at the language's limits has no room for the factors of decoded operands.
            has_twin = any({each.config.a, each.config.b} == {way.config.a, way.config.b} for each in fused)
            way = replace(way, decoding=way.decoding and replace(way.decoding, gating=config.gating))
            yield replace(way, finisher=finisher, encoder=encoder, unless_fused=config if has_twin else None)


def lift(
    config: KernelConfig, view: View | None, decoded: Decoding | None, quantizer: KernelConfig | None
) -> KernelConfig:
    """The user's complete config of a product, given the complete ones that it was lowered to."""
    if view:
        config = view.lift(config)
    if decoded:
        config = decoded.lift(config)
    if quantizer:
        config = unchecked_replace(
            config,
            a=quantizer.a,
            a_layout=quantizer.a_layout,
            quantize_a="separate",
            a_format=None if quantizer.out_dtype == suited_to(config.b) else quantizer.out_dtype,
            scale_rounding=quantizer.scale_rounding,
        )
    return config
