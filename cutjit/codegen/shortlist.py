"""The few kernels that selection weighs for a partial config, and what each makes of a shape."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from cutjit.codegen.config import KernelConfig, unchecked_replace
from cutjit.codegen.decoding import Decoding
from cutjit.codegen.family import Alignment, Estimator, Family, Shape
from cutjit.codegen.formats import DATA_LAYOUTS
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.legality import Resolved, resolve, resolve_in, routes
from cutjit.codegen.lowering import Lowering

# Scales come first because they are the cheaper to convert.
LAYOUT_FIELDS = ("a_scale_layout", "b_scale_layout", "a_layout", "b_layout")


def _with_layouts_opened(config: KernelConfig) -> Iterator[KernelConfig]:
    """The config as it is, then with more and more of its layouts left to the family."""
    given = [name for name in LAYOUT_FIELDS if getattr(config, name)] if config.operation.multiplies else []
    for count in range(len(given) + 1):
        for opened in itertools.combinations(given, count):
            yield unchecked_replace(config, **dict.fromkeys(opened))


def _by_rows(decoder: KernelConfig | None) -> KernelConfig | None:
    return decoder if not decoder or decoder.a_layout in DATA_LAYOUTS else decoder.replace(a_layout=None)


def _shortlist_of(family: Family, way: Lowering) -> list[Resolved]:
    if decoded := way.decoding:
        # A decoder reads every packed layout. Plain operands in any other are copied first.
        decoded = dataclasses.replace(decoded, a=_by_rows(decoded.a), b=_by_rows(decoded.b))
        way = dataclasses.replace(way, decoding=decoded)
    if way.quantizer:
        # A quantiser reads only rows, so any other A is copied first.
        way = dataclasses.replace(way, quantizer=unchecked_replace(way.quantizer, a_layout=None))
    for config in _with_layouts_opened(way.config):
        if default := resolve_in(family, way, config):
            given = config.to_dict()
            variants = (config.replace(**{**settings, **given}) for settings in family.shortlist(config))
            legal = (resolve_in(family, way, variant) for variant in dict.fromkeys(variants))
            return [resolved for resolved in legal if resolved] or [default]
    return []


@functools.lru_cache(maxsize=512)
def shortlist(config: KernelConfig) -> tuple[Resolved, ...]:
    """Every serving family's shortlist, with the config's fields fixed.

    A family that cannot read the config's layouts enters with layouts of its own, to which the operands
    would be converted. Raises `ConfigError` if no family accepts the other fields.
    """
    found = [_shortlist_of(family, way) for family, way in routes(config, unnamed_views=True)]
    return tuple(dict.fromkeys(itertools.chain(*found))) or (resolve(config),)


def _of_both_halves(shape: Shape) -> Shape:
    """The plain product that has as many sums as a gated one."""
    return dataclasses.replace(shape, n=2 * shape.n)


def _family_shape(resolved: Resolved, shape: Shape) -> Shape:
    if resolved.finisher and resolved.finisher.config.gating in ("halves", "interleaved"):
        shape = _of_both_halves(shape)
    return resolved.view.lower_shape(shape) if resolved.view else shape


def _result_shape(resolved: Resolved, shape: Shape) -> Shape:
    """As the kernel that quantises the result sees it."""
    return (
        Shape(shape.m, 1, shape.n, shape.batch)
        if resolved.requested.operation.has_n
        else Shape(shape.batch, 1, shape.m)
    )


@functools.lru_cache(maxsize=1024)
def _decoding_refusal(decoded: Decoding, shape: Shape) -> str | None:
    for side, (decoder, matrix) in decoded.matrices(shape).items():
        if why := refusal(resolve(decoder), matrix):
            return why if side == "a" else why.replace("M=", "2N=" if matrix.m > shape.n else "N=")
    return None


@functools.lru_cache(maxsize=512)
def _decoding_estimator(decoded: Decoding, is_list: bool, gpu: Gpu) -> Estimator:
    """All the dense kernels of a shortlist share it, and ask it about the same shapes."""
    decoders = {side: estimator(resolve(each), gpu) for side, each in decoded.decoders.items()}

    @functools.lru_cache(maxsize=64)
    def estimate_us(shape: Shape) -> float:
        # Only groups that have rows are decoded. Each group of a list has launches of its own.
        shape = dataclasses.replace(shape, groups=max(min(shape.groups, shape.m), 1))
        return sum(
            decoders[side](matrix) + is_list * (shape.groups - 1) * decoders[side](Shape(0, 1, 0))
            for side, (_, matrix) in decoded.matrices(shape).items()
        )

    return estimate_us


def refusal(resolved: Resolved, shape: Shape) -> str | None:
    """Why a kernel cannot compute a shape, which is in the user's axes."""
    view, quantizer, encoder = resolved.view, resolved.quantizer, resolved.encoder
    own_shape = _family_shape(resolved, shape)
    if view and (extent := getattr(view.lower_shape(own_shape), view.unit_extent)) != 1:
        return f"{view.unit_extent.upper()}={extent}, but schedule={resolved.requested.schedule} needs 1"
    if quantizer and (why := refusal(quantizer, shape)):
        return why
    if resolved.decoding and (why := _decoding_refusal(resolved.decoding, shape)):
        return why
    if encoder and (why := refusal(encoder, _result_shape(resolved, shape))):
        return f"the result's {resolved.requested.operation.outputs_axis.upper()}{why.removeprefix('K')}"
    why = resolved.family.refusal(resolved.config, own_shape)
    return view.lift_words(why) if view and why else why


def estimator(resolved: Resolved, gpu: Gpu) -> Estimator:
    """A kernel's expected time, with that of its helpers, for shapes in the user's axes."""
    plain = resolved.family.estimator(resolved.config, gpu)
    is_gated = resolved.config.gating and resolved.config.operation.multiplies
    own: Estimator = (lambda shape: plain(_of_both_halves(shape))) if is_gated else plain
    if resolved.config.grouping == "ids":
        # Each row is a group of its own.
        return lambda shape: own(dataclasses.replace(shape, groups=max(shape.m, 1)))
    if not (resolved.view or resolved.helpers):
        return own
    launches = 2 if resolved.finisher and resolved.finisher.config.gating == "pair" else 1
    helpers = [estimator(each, gpu) for each in (resolved.quantizer, resolved.finisher) if each]
    if resolved.decoding:
        helpers.append(_decoding_estimator(resolved.decoding, resolved.config.grouping == "list", gpu))
    if resolved.encoder:
        encoding = estimator(resolved.encoder, gpu)
        helpers.append(lambda shape: encoding(_result_shape(resolved, shape)))
    return lambda shape: sum(each(shape) for each in helpers) + launches * own(_family_shape(resolved, shape))


def alignment(resolved: Resolved) -> Alignment:
    """What a kernel needs of its operands, by the user's names for them."""
    needs = resolved.family.alignment(resolved.config)
    if resolved.view and resolved.view.is_transposed:
        needs = dataclasses.replace(needs, a_bytes=needs.b_bytes, b_bytes=needs.a_bytes)
    if not resolved.decoding:
        return needs
    own = {side: alignment(decoder).a_bytes for side, decoder in resolved.decoders.items()}
    return dataclasses.replace(needs, a_bytes=own.get("a", needs.a_bytes), b_bytes=own["b"])
