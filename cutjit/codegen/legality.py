"""Completes, checks and enumerates configs by walking the families' rules."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from cutjit.codegen.config import FIELDS, HOW_FIELDS, KernelConfig, unchecked_replace
from cutjit.codegen.decoding import Decoding
from cutjit.codegen.epilogue import configs
from cutjit.codegen.family import Family, Legal, all_families
from cutjit.codegen.formats import BLOCK_FORMATS, FORMATS
from cutjit.codegen.gpus import ARCHS
from cutjit.codegen.lowering import Lowering, View, is_open, lift, lowerings
from cutjit.codegen.spelling import shown
from cutjit.errors import ConfigError

if TYPE_CHECKING:
    from cutjit.codegen.render import Source

_NAMING_FIELDS = ("op", "a", "b", "arch", "nvcc_flags", "gating", "dtypes")
_NEAREST_SHOWN = 4
# What a family without a rule for the field does anyway.
_IMPLIED = {
    "quantize_a": False,
    "scale_rounding": "even",
    "a_layout": "row_major",
    "b_layout": "row_major",
    "out_layout": "row_major",
}

# Imported with this module, so that the first request does not pay for it.
_FAMILIES = all_families()

SWEPT_FIELDS = ("schedule", "tile", "cluster", "split_k", "tile_scheduler")
"""What `completions` varies unless told otherwise. The other fields multiply the list by hundreds."""


@dataclass(frozen=True)
class Resolved:
    """A complete, legal config and the family that builds it."""

    config: KernelConfig
    """As the family sees it, and so what is rendered and keyed."""
    family: Family
    view: View | None = None
    quantizer: Resolved | None = None
    """The kernel that runs first if A is quantised separately."""
    own_source: Source | None = None
    """A person's text, which is built in place of what the config renders to."""
    finisher: Resolved | None = None
    """The kernel that applies the epilogue to the float32 sums, if that is separate."""
    encoder: Resolved | None = None
    """The kernel that quantises a float32 result."""
    decoding: Decoding | None = None
    """With complete decoders, if the product is a dense one of operands that are decoded first."""

    @functools.cached_property
    def decoders(self) -> dict[str, Resolved]:
        """Of `a` and `b`, for each that has one."""
        configs = self.decoding.decoders if self.decoding else {}
        return {side: resolve(config) for side, config in configs.items()}

    @property
    def helpers(self) -> tuple[Resolved, ...]:
        decoders = dict.fromkeys(self.decoders.values())
        return tuple(filter(None, (self.quantizer, *decoders, self.finisher, self.encoder)))

    @functools.cached_property
    def product(self) -> Resolved:
        """The kernel without its helpers."""
        return (
            Resolved(self.config, self.family, self.view, own_source=self.own_source)
            if self.helpers
            else self
        )

    @functools.cached_property
    def library(self) -> Resolved:
        """The kernel that is built for this one, whatever the view and the helpers."""
        return replace(self.product, view=None) if self.view else self.product

    @functools.cached_property
    def config_json(self) -> str:
        """Of `requested` and `mark`. Kernels are filed under this text, because a string keeps its hash."""
        return json.dumps(self.requested.to_dict() | self.mark)

    @property
    def mark(self) -> dict[str, str]:
        """What is added to a config's fields to tell a kernel with its own source from the generated one."""
        return {"source": self.own_source.digest} if self.own_source else {}

    @functools.cached_property
    def requested(self) -> KernelConfig:
        """The config as the user sees it, which resolves to this again."""
        config = lift(
            self.config, self.view, self.decoding, self.quantizer.config if self.quantizer else None
        )
        if self.finisher:
            config = configs.with_finisher(config, self.finisher.config)
        return configs.with_encoder(config, self.encoder.config) if self.encoder else config


@dataclass(order=True)
class _DeadEnd:
    """The furthest that a walk came, which is what the user is told about."""

    owns_schedule: bool = False
    depth: int = -1
    name: str = field(default="", compare=False)
    config: KernelConfig = field(default=KernelConfig(), compare=False)
    legal: Legal = field(default=Legal((), ""), compare=False)
    family: str = field(default="", compare=False)

    def seen_through(self, view: View | None) -> _DeadEnd:
        """The dead end in the user's axes and names."""
        if view is None:
            return self
        values = [view.lift_field(self.name, value) for value in self.legal.values]
        legal = Legal(values, view.lift_words(self.legal.rule))
        return replace(self, name=view.lift_words(self.name), config=view.lift(self.config), legal=legal)


class _Walk:
    """A depth-first walk through one family's rules, trying each field's default first."""

    def __init__(self, family: Family, swept: Sequence[str]) -> None:
        self._family = family
        self._swept = swept
        self._names = [*family.rules, *(n for n in FIELDS if n not in (*family.rules, *_NAMING_FIELDS))]
        self.dead_end = _DeadEnd()
        self._is_hopeless = False

    def completions(self, config: KernelConfig, depth: int = 0) -> Iterator[KernelConfig]:
        if depth == len(self._names):
            yield config
            return
        name = self._names[depth]
        given = getattr(config, name)
        legal = self._legal(name, config)
        if legal is None:
            if given is None or given == _IMPLIED.get(name):
                yield from self.completions(unchecked_replace(config, **{name: None}), depth + 1)
            else:
                self._note(depth, config, Legal((), "the field does not apply, so leave it out"))
                # No other value of an earlier field gives the family a rule that it lacks.
                self._is_hopeless = name not in self._family.rules
            return
        if name == "epilogue" and given is not None:
            why = self._family.fusion_refusal(config)
            legal = Legal((), f"{why}; add fusion=separate") if why else Legal([given], legal.rule)
        if name == "quantize_a" and given is None:
            config, given = unchecked_replace(config, quantize_a=False), False
        # Only how a kernel computes may give way to a later field, never what it computes.
        choices = legal.values if name in HOW_FIELDS else legal.values[:1]
        if legal.stays_open and (name not in self._swept or not choices):
            choices = [None]
        values = choices if given is None else [given] if given in legal.values else []
        if not values:
            self._note(depth, config, legal)
        for value in values:
            found = False
            for complete in self.completions(unchecked_replace(config, **{name: value}), depth + 1):
                found = True
                yield complete
            if self._is_hopeless or (found and name not in self._swept):
                return

    def _legal(self, name: str, config: KernelConfig) -> Legal | None:
        rule = self._family.rules.get(name)
        return rule(config) if rule else None

    def _note(self, depth: int, config: KernelConfig, legal: Legal) -> None:
        if depth > self.dead_end.depth:
            name = self._names[depth]
            self.dead_end = _DeadEnd(name != "schedule", depth, name, config, legal, self._family.name)


def _distance(value: Any, wanted: Any) -> float:
    if isinstance(wanted, tuple):
        return sum(map(_distance, value, wanted))
    return abs(math.log(value / wanted)) if type(wanted) is int else 0.0


def _refusal(dead_ends: Sequence[_DeadEnd]) -> ConfigError:
    end = next((end for end in dead_ends if end.owns_schedule), dead_ends[0])
    given = getattr(end.config, end.name)
    values = list(end.legal.values)
    if not end.owns_schedule:
        values = [value for other in dead_ends for value in other.legal.values]
    subject = f"No {end.name} is legal" if given is None else f"{end.name}={shown(given)} is refused"
    message = f"{subject} by the {end.family} family on {end.config.arch}: {end.legal.rule}."
    if values:
        nearest = sorted(values, key=lambda value: _distance(value, given))[:_NEAREST_SHOWN]
        label = "Legal" if len(nearest) == len(values) else "Nearest legal"
        message += f" {label}: {', '.join(map(shown, nearest))}."
    return ConfigError(message)


def _families_serving(config: KernelConfig) -> list[Family]:
    able = (family for family in _FAMILIES if not config.a_format or "a_format" in family.rules)
    return [family for family in able if config.arch in family.archs and family.serves(config)]


def _routes(config: KernelConfig, unnamed_views: bool) -> list[tuple[Family, Lowering]]:
    ways = lowerings(config, unnamed_views=unnamed_views)
    found = [
        (family, way)
        for way in ways
        for family in _families_serving(way.config)
        if not way.unless_fused or family.fusion_refusal(way.unless_fused)
    ]
    if not found and config.operation.has_vectors and not unnamed_views:
        return _routes(config, unnamed_views=True)
    direct = [route for route in found if not route[1].decoding]
    # Beside kernels that read the operands as they are, only selection weighs decoding them, and for no gemv.
    if direct and not (unnamed_views and is_open(config) and config.operation.has_n):
        found = direct
    elif direct:
        # That is for many rows, where the target's own dense family is the fastest.
        native = max((family.priority for family, way in found if way.decoding), default=0)
        found = [(family, way) for family, way in found if not way.decoding or family.priority == native]
    return sorted(found, key=lambda route: (bool(route[1].decoding), -route[0].priority))


def needs_decoding(config: KernelConfig) -> bool:
    """Whether no kernel reads the operands as they are, or the config rules those out."""
    return all(way.decoding for _, way in _routes(config, unnamed_views=True))


def _check_decoding(config: KernelConfig) -> None:
    """Raises `ConfigError` if kernels compute the config, but none with the `decoding` that it gives."""
    if config.decoding and _routes(unchecked_replace(config, decoding=None), unnamed_views=True):
        operands = f"a={config.a} and b={config.b}"
        rule = {
            "fused": f"no kernel for {config.arch} reads {operands} as they are",
            "widened": "it is for a=mxfp8 and b=mxfp4, on targets that multiply mxfp8",
            "separate": f"{operands} have no exact decoding to one 16-bit type, or need none",
        }[config.decoding]
        if not _routes(config, unnamed_views=True):
            raise ConfigError(f"decoding={config.decoding} is refused: {rule}. Leave it out.")


def _check_view_is_named(config: KernelConfig) -> None:
    """Raises `ConfigError` if kernels compute the config, but none under the schedule that it gives."""
    opened = unchecked_replace(config, **dict.fromkeys(HOW_FIELDS))
    if opened == config or not _routes(opened, unnamed_views=False):
        return
    schedules = dict.fromkeys(each.requested.schedule for each in completions(opened, swept=("schedule",)))
    product = f"op={config.op} with a={config.a}, b={config.b} on {config.arch}"
    if config.schedule:
        fault = f"schedule={config.schedule} is refused: it does not compute {product}"
    else:
        given = " and ".join(name for name in HOW_FIELDS if getattr(config, name))
        fault = f"{product} runs as a gemm, so name a schedule beside {given}"
    raise ConfigError(f"{fault}. Legal: {', '.join(map(shown, schedules))}.")


def _pairs_that_work(config: KernelConfig) -> str:
    """A sentence that gives the other formats of A that go with this B, or else those of B for this A."""
    if not config.operation.multiplies:
        return ""
    plain = KernelConfig(op=config.op, a=config.a, b=config.b, arch=config.arch)
    for kept, name in (("b", "a_format"),) if config.rounded_format else (("b", "a"), ("a", "b")):
        tried = BLOCK_FORMATS if name == "a_format" else FORMATS
        if found := [each for each in tried if _routes(unchecked_replace(plain, **{name: each}), True)]:
            return f" With {kept}={getattr(config, kept)} on {config.arch}, {name} may be {', '.join(found)}."
    return ""


def routes(config: KernelConfig, *, unnamed_views: bool = False) -> list[tuple[Family, Lowering]]:
    """The families for a config's operation, formats and target, each with the config as it would see it.

    Raises `ConfigError` if there is none.
    """
    if config.operation.is_layer:
        raise ConfigError(
            f"op={config.op} is several kernels, which depend on the extents. Give m, n, k, groups and top_k "
            "to cutjit.select, or in a [[workload]] entry."
        )
    required = ("op", "a", "b", "arch") if config.operation.multiplies else ("op", "a", "arch")
    if missing := [name for name in required if getattr(config, name) is None]:
        raise ConfigError(f"The config needs {' and '.join(missing)}.")
    if not config.operation.multiplies and config.b is not None:
        raise ConfigError(f"op={config.op} has no b; name the result's format in out_dtype.")
    if found := _routes(config, unnamed_views):
        return found
    _check_decoding(config)
    _check_view_is_named(config)
    elsewhere = [arch for arch in ARCHS if _routes(unchecked_replace(config, arch=arch), unnamed_views)]
    operands = f"a={config.a}" + (f", b={config.b}" if config.b else "")
    operands += f", a_format={config.a_format}" if config.a_format else ""
    remedy = f"It is available on {', '.join(elsewhere)}." if elsewhere else "No target has it."
    remedy += _pairs_that_work(config)
    raise ConfigError(f"No kernel computes op={config.op} with {operands} on {config.arch}. {remedy}")


def _resolved(complete: KernelConfig, family: Family, way: Lowering) -> Resolved:
    quantizer, decoding = way.quantizer, way.decoding
    if decoding:
        a, b = (resolve(each).config if each else None for each in (decoding.a, decoding.b))
        decoding = replace(decoding, a=a, b=b)
    if quantizer:
        read = lift(complete, way.view, decoding, None)
        quantizer = unchecked_replace(quantizer, out_scale_layout=read.a_scale_layout)
    first, finisher, encoder = (
        resolve(each) if each else None for each in (quantizer, way.finisher, way.encoder)
    )
    return Resolved(complete, family, way.view, first, finisher=finisher, encoder=encoder, decoding=decoding)


def completions(config: KernelConfig, swept: Sequence[str] = SWEPT_FIELDS) -> Iterator[Resolved]:
    """Every legal way to fill the open `swept` fields, the default first; other fields take defaults.

    Raises `ConfigError`, naming the field, the rule and the nearest legal values, if there is none.
    """
    if unknown := [name for name in swept if name not in HOW_FIELDS]:
        raise ConfigError(f"{unknown[0]!r} cannot be swept; choose among {', '.join(HOW_FIELDS)}.")
    dead_ends = []
    found = False
    for family, way in routes(config):
        walk = _Walk(family, swept)
        for complete in walk.completions(way.config):
            found = True
            yield _resolved(complete, family, way)
        if not found:
            dead_ends.append(walk.dead_end.seen_through(way.view))
    if not found:
        raise _refusal(dead_ends)


@functools.lru_cache(maxsize=4096)
def resolve(config: KernelConfig) -> Resolved:
    """Fills a config's open fields with the first defaults that go with the given ones."""
    return next(completions(config, swept=()))


def resolve_in(family: Family, way: Lowering, config: KernelConfig) -> Resolved | None:
    """`resolve` on one of `routes`, for a variant of its config; `None` if the family refuses that."""
    complete = next(_Walk(family, swept=()).completions(config), None)
    return _resolved(complete, family, way) if complete else None
