"""Finds a place in a model for each of a checkpoint's tensors, and checks that it can go there."""

import contextlib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cutjit.errors import OperandError
from cutjit.nn import packed
from cutjit.nn.checkpoints import Weights
from cutjit.nn.checkpoints.descriptions import Description
from cutjit.nn.checkpoints.dialects import INPUT_SCALES, beside
from cutjit.nn.experts import Experts, refuse_pre_quant_scale
from cutjit.nn.inputs import Rounding
from cutjit.nn.linear import Linear
from cutjit.nn.pretrained import conventions
from cutjit.nn.reloadable import Reloadable
from cutjit.nn.replaceable import Site, is_plain_experts, is_plain_linear, plain_weight, projections, sites
from cutjit.runtime.block_scaled import BlockScaled

# What calibrates a quantised KV cache, for which a model with an ordinary cache has no use.
_KV_CACHE_TENSOR = re.compile(
    r"(^|\.)(([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_scale))$"
)
# Those of them that need no description to be known by.
_KV_CACHE_SCALE = re.compile(r"(attn|attention|[kv]_proj)\.[kv]_scale$")


def _names(site: Site, attribute: str) -> list[str]:
    return [f"{name}.{attribute}" if name else attribute for name in site.names]


def _home(found: BlockScaled, held: torch.Tensor | BlockScaled) -> torch.device:
    return found.device if held.device.type == "meta" else held.device


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OperandError as error:
        raise OperandError(f"{name}: {error}") from None


def _refuse_obstacle(site: Site) -> None:
    if obstacle := site.obstacle():
        raise OperandError(f"{site.names[0]} cannot take quantised weights: {obstacle}.")


def _check_shape(name: str, found: Any, wanted: Any) -> None:
    if tuple(found.shape) != tuple(wanted.shape):
        raise OperandError(
            f"{name} has shape {list(found.shape)} in the checkpoint, but {list(wanted.shape)} in the model."
        )


def _check_plain(name: str, found: torch.Tensor | BlockScaled, held: torch.Tensor) -> None:
    """Raises `OperandError` unless copying `found` into `held` at most rounds it."""
    if isinstance(found, BlockScaled):
        raise OperandError(
            f"{name} is {found.format} in the checkpoint, but the model holds it as a plain tensor "
            "outside a linear layer. Make that attribute a BlockScaled, or load the weights by name."
        )
    is_coded = found.element_size() == 1 or (
        isinstance(held, torch.nn.Parameter) and not found.is_floating_point()
    )
    is_packed = found.dtype == torch.float4_e2m1fn_x2
    if found.dtype != held.dtype and is_coded and (held.is_floating_point() or is_packed):
        raise OperandError(f"{name} is quantised to {found.dtype}; that cannot be loaded.")
    _check_shape(name, found, held)
    if found.dtype == held.dtype or found.is_meta:
        return
    if held.is_floating_point() and found.is_floating_point():
        # fp8 types saturate or give NaN where the others give infinity, so the test is on the source.
        magnitudes, limit = found.abs().nan_to_num_(posinf=0), torch.finfo(held.dtype).max
        is_lost = found.numel() > 0 and magnitudes.max().item() > limit
    else:
        is_lost = not torch.equal(found.to(held.dtype).to(found.dtype), found)
    if is_lost:
        raise OperandError(
            f"{name} has values that the model's {held.dtype} cannot hold. Build the model in {found.dtype}."
        )


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, BlockScaled) or isinstance(second, BlockScaled):
        is_alike = type(first) is type(second) and first.format == second.format
        return is_alike and all(map(_are_equal, packed.tensors(first), packed.tensors(second)))
    if first.is_meta:
        return True
    if first.dtype != second.dtype:
        first, second = first.double(), second.double()
    as_bytes = (tensor.flatten().view(torch.uint8) for tensor in (first, second))
    return first.shape == second.shape and torch.equal(*as_bytes)


def _fill(value: torch.Tensor, held: torch.Tensor, places: list[tuple[Site, str]]) -> None:
    if not held.is_meta:
        packed.write(held, value)
        return
    real = packed.own(value, value.device, held.dtype)
    if isinstance(held, torch.nn.Parameter):
        real = torch.nn.Parameter(real, held.requires_grad)
    for site, attribute in places:
        setattr(site.layer, attribute, real)


def _packed_attributes(site: Site) -> dict[str, BlockScaled]:
    attributes = vars(site.layer).items()
    return {name: held for name, held in attributes if isinstance(held, BlockScaled) and name[:1] != "_"}


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Match:
    """Matches weights with a model, changing nothing until `replacements` are made and `steps` are taken."""

    def __init__(
        self, weights: Weights, description: Description, model: torch.nn.Module, rounding: Rounding
    ) -> None:
        self.unused = dict(weights)
        self.missing: dict[str, int] = {}
        """The number of dimensions of each of the model's tensors that the checkpoint lacks."""
        self.steps: list[Callable[[], object]] = []
        self.replacements: list[Callable[[], object]] = []
        self.decoded: list[str] = []
        """The quantised matrices that the model can only hold plain."""
        self._rounding, self._description, self._sites = rounding, description, sites(model)
        self._may_decode = conventions.is_pretrained(model)
        self._holders = Counter(
            _storage(tensor)
            for site in self._sites
            for held in _packed_attributes(site).values()
            for tensor in packed.tensors(held)
        )
        # Tied tensors are one tensor in several places, and a checkpoint may hold only one of its names.
        places: dict[torch.Tensor, list[tuple[Site, str]]] = defaultdict(list)
        for site in self._sites:
            layer = site.layer
            is_replaceable = is_plain_linear(layer) and self._is_quantized(_names(site, "weight"))
            # A subclass in transformers reads its weight in a way of its own.
            if is_replaceable and not (self._may_decode and site.is_subclass):
                self._replace_layer(site)
                continue
            if is_plain_experts(layer) and any(
                self._is_quantized(_names(site, f"{part}.weight")) for part in projections(layer)
            ):
                self._replace_experts(site)
                continue
            if isinstance(layer, Experts):
                self._agree_on_format(site, layer)
            if isinstance(layer, Reloadable):
                self._refill_layer(site, layer)
            for attribute, weight in _packed_attributes(site).items():
                self._match_attribute(site, attribute, weight)
            for attribute, held in (layer._parameters | layer._buffers).items():
                if held is not None and attribute not in layer._non_persistent_buffers_set:
                    places[held].append((site, attribute))
        for held, its_places in places.items():
            self._match_tensor(held, its_places)
        self.unused = {name: value for name, value in self.unused.items() if not self._is_inert(name, value)}

    def unapplied(self) -> list[str]:
        """The unused tensors that belong to one of the model's layers, and so to its arithmetic."""
        layers = {
            name
            for site in self._sites
            if is_plain_linear(site.layer)
            or is_plain_experts(site.layer)
            or isinstance(site.layer, Reloadable)
            or (not site.layer._modules and (site.layer._parameters or _packed_attributes(site)))
            for name in site.names
        }
        return [
            name
            for name in self.unused
            if not name.endswith("input_scale")
            and any(name[: dot.start()] in layers for dot in re.finditer(r"\.", name))
        ]

    def _is_inert(self, name: str, value: torch.Tensor | BlockScaled) -> bool:
        if isinstance(value, BlockScaled):
            return False
        if name.endswith(".input_zero_point"):
            return value.is_meta or not value.flatten().view(torch.uint8).any()
        if self._description.quantizes_kv_cache:
            return bool(_KV_CACHE_TENSOR.search(name))
        return value.numel() == 1 and bool(_KV_CACHE_SCALE.search(name))

    def _is_quantized(self, names: list[str]) -> bool:
        return any(isinstance(self.unused.get(name), BlockScaled) for name in names)

    def _take(self, names: list[str]) -> Any:
        """The checkpoint's value for a tensor that the model holds under all these names, or None."""
        found = [(name, self.unused.pop(name)) for name in names if name in self.unused]
        for name, value in found[1:]:
            if not _are_equal(found[0][1], value):
                raise OperandError(
                    f"{found[0][0]} and {name} are tied in the model, but differ in the checkpoint. Untie "
                    "them: in transformers, with tie_word_embeddings=False."
                )
        return found[0][1] if found else None

    def _take_weight(self, site: Site, held: Any, part: str = "") -> tuple[BlockScaled, dict[str, Any]]:
        """The quantised weight of a layer, or of a part of it, and the scales of its activations."""
        names = _names(site, f"{part}weight")
        weight = packed.unpadded(self._take(names), held.shape[0])
        _check_shape(names[0], weight, held)
        scales = {leaf: self._take(_names(site, part + leaf)) for leaf in INPUT_SCALES}
        # Beside other weights an input_scale is that of fp8 activations, whose scales a layer computes.
        return weight, scales if weight.format == "nvfp4" else scales | {"input_scale": None}

    def _take_bias(self, names: list[str], held: torch.Tensor | None) -> torch.Tensor | None:
        if held is not None and (found := self._take(names)) is not None:
            _check_plain(names[0], found, held)
            bias: torch.Tensor = found.to(held.dtype)
            return bias
        if held is not None and held.is_meta:
            raise OperandError(f"it lacks {names[0]}, which has no values in the model either.")
        if held is not None:
            self.missing[names[0]] = 1
        return held

    def _replace_layer(self, site: Site) -> None:
        _refuse_obstacle(site)
        held = plain_weight(site.layer)
        weight, scales = self._take_weight(site, held)
        bias = self._take_bias(_names(site, "bias"), site.layer._parameters["bias"])
        with _naming(site.names[0]):
            layer = Linear.from_weight(
                weight.to(_home(weight, held)),
                bias,
                **self._rounding.in_model(weight.format)._asdict(),
                **scales,
            )
        self.replacements.append(functools.partial(site.replace, layer))

    def _replace_experts(self, site: Site) -> None:
        _refuse_obstacle(site)
        weights, biases, input_scales = [], [], []
        for part, name in projections(site.layer).items():
            if not self._is_quantized(_names(site, f"{part}.weight")):
                raise OperandError(
                    f"it has no quantised {site.names[0]}.{name}, as it has for their other weight."
                )
            held = plain_weight(site.layer, name)
            weight, scales = self._take_weight(site, held, f"{part}.")
            with _naming(site.names[0]):
                refuse_pre_quant_scale(scales["pre_quant_scale"])
            weights.append(weight.to(_home(weight, held)))
            biases.append(
                self._take_bias(_names(site, f"{part}.bias"), site.layer._parameters.get(f"{name}_bias"))
            )
            input_scales.append(scales["input_scale"])
        with _naming(site.names[0]):
            layer = site.experts(weights, biases, self._rounding, (input_scales[0], input_scales[1]))
        self.replacements.append(functools.partial(site.replace, layer))

    def _agree_on_format(self, site: Site, layer: Experts) -> None:
        """Their two weights are refilled one by one, but must end in one format."""
        found = {
            part: {
                name: weight
                for name in _names(site, f"{part}.weight")
                if isinstance(weight := self.unused.get(name), BlockScaled)
            }
            for part in projections(layer)
        }
        weights = {name: weight for each in found.values() for name, weight in each.items()}
        kept = set() if all(found.values()) else {layer.format}
        if len(kept | {weight.format for weight in weights.values()}) > 1:
            weights = {name: packed.widened(weight) for name, weight in weights.items()}
            self.unused |= weights
        if len(formats := kept | {weight.format for weight in weights.values()}) > 1:
            raise OperandError(
                f"{site.names[0]} would hold {' and '.join(sorted(formats))}, but its weights must agree."
            )

    def _refill_layer(self, site: Site, layer: Reloadable) -> None:
        names = _names(site, "weight")
        if not self._is_quantized(names):
            if self._take(names) is not None:
                raise OperandError(f"{names[0]} is not quantised; load it first, then call quantize_model.")
            self.missing[names[0]] = 2
            return
        weight, scales = self._take_weight(site, layer._held())
        with _naming(site.names[0]):
            self.steps.append(
                layer._plan_load(weight, rounding=self._rounding.in_model(weight.format), **scales)
            )

    def _match_attribute(self, site: Site, attribute: str, held: BlockScaled) -> None:
        names = _names(site, attribute)
        if not self._is_quantized(names):
            self.missing[names[0]] = held.ndim
            return
        found = self._take(names)
        _check_shape(names[0], found, held)
        if held.device.type == "meta":
            reason: str | None = "it has no memory"
        elif any(
            self._holders[_storage(tensor)] > 1 or not tensor.is_contiguous()
            for tensor in packed.tensors(held)
        ) or getattr(held, "shares_global_scale", False):
            reason = "it shares memory with other weights"
        else:
            reason = packed.why_no_room(held, found)
        if reason is None:
            self.steps.append(functools.partial(packed.overwrite, held, found))
            return
        with _naming(names[0]):
            packed.refuse_to_move_under_graphs(held.device, reason)
        moved = packed.copied(found, _home(found, held))
        self.steps.append(functools.partial(setattr, site.layer, attribute, moved))

    def _match_tensor(self, held: torch.Tensor, places: list[tuple[Site, str]]) -> None:
        names = [name for site, attribute in places for name in _names(site, attribute)]
        found = self._take(names)
        if found is None:
            self.missing[names[0]] = held.ndim
            return
        if isinstance(found, BlockScaled) and self._may_decode and held.ndim == 2:
            found = packed.decoded_like(found, held)
            self.decoded.append(names[0])
            for name in names:
                self.unused.pop(beside(name, "input_scale"), None)
        _check_plain(names[0], found, held)
        self.steps.append(functools.partial(_fill, found, held, places))
