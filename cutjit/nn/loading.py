"""`load_checkpoint`: a checkpoint's weights by name, or put into a model."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar, overload

import torch

from cutjit.errors import OperandError
from cutjit.nn import checkpoints
from cutjit.nn.linear import Linear
from cutjit.nn.replaceable import Site, is_plain_linear, plain_weight, sites
from cutjit.runtime.block_scaled import BlockScaled

Model = TypeVar("Model", bound=torch.nn.Module)

_NAMES_SHOWN = 5


def _joined(module_name: str, attribute: str) -> str:
    return f"{module_name}.{attribute}" if module_name else attribute


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _real_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device


def _check_shape(name: str, found: Any, wanted: Any) -> None:
    if tuple(found.shape) != tuple(wanted.shape):
        raise OperandError(
            f"{name} has shape {list(found.shape)} in the checkpoint, but {list(wanted.shape)} in the model."
        )


def _fill(value: torch.Tensor, held: torch.Tensor, places: list[tuple[Site, str]]) -> None:
    if not held.is_meta:
        held.detach().copy_(value)
        return
    real = value.to(held.dtype)
    if isinstance(held, torch.nn.Parameter):
        real = torch.nn.Parameter(real, held.requires_grad)
    for site, attribute in places:
        setattr(site.layer, attribute, real)


class _Load:
    """Matches a checkpoint with a model, changing nothing until `steps` are taken."""

    def __init__(self, weights: checkpoints.Weights, model: torch.nn.Module, quantize_a: bool) -> None:
        self.unused = dict(weights)
        self.missing: list[str] = []
        self.steps: list[Callable[[], object]] = []
        self._quantize_a = quantize_a
        # Tied tensors are one tensor in several places, and a checkpoint holds only one of its names.
        places: dict[torch.Tensor, list[tuple[Site, str]]] = defaultdict(list)
        for site in sites(model):
            if self._match_linear(site):
                continue
            self._match_attributes(site)
            layer = site.layer
            for attribute, held in (layer._parameters | layer._buffers).items():
                if held is not None and attribute not in layer._non_persistent_buffers_set:
                    places[held].append((site, attribute))
        for held, its_places in places.items():
            self._match_tensor(held, its_places)

    def _take(self, names: list[str]) -> Any:
        """The checkpoint's value under the first of these names that it has. All count as used."""
        values = [self.unused.pop(name) for name in names if name in self.unused]
        return values[0] if values else None

    def _match_linear(self, site: Site) -> bool:
        """Whether the layer is to be replaced by a `Linear` with the checkpoint's quantised weight."""
        layer, is_ours = site.layer, isinstance(site.layer, Linear)
        weights, biases, input_scales = (
            [_joined(name, attribute) for name in site.names]
            for attribute in ("weight", "bias", "input_scale")
        )
        if not any(isinstance(self.unused.get(name), BlockScaled) for name in weights):
            if is_ours and self._take(weights) is not None:
                raise OperandError(f"{weights[0]} is not quantised; load it first, then call quantize_model.")
            self.missing += weights[:1] if is_ours else []
            return False
        if not is_ours and not is_plain_linear(layer):
            return False
        if not is_ours and (obstacle := site.obstacle()):
            raise OperandError(f"{site.names[0]} cannot take quantised weights: {obstacle}.")
        weight, held = self._take(weights), layer.weight if isinstance(layer, Linear) else plain_weight(layer)
        _check_shape(weights[0], weight, held)
        bias = layer._parameters["bias"]
        if bias is not None and (found := self._take(biases)) is not None:
            _check_shape(biases[0], found, bias)
            bias = found.to(bias.dtype)
        elif bias is not None:
            self.missing.append(biases[0])
        replacement = Linear.from_weight(
            weight.to(_real_device(held.device)),
            bias,
            quantize_a=self._quantize_a or (isinstance(layer, Linear) and layer.quantize_a),
            input_scale=self._take(input_scales),
        )
        self.steps.append(functools.partial(site.replace, replacement))
        return True

    def _match_attributes(self, site: Site) -> None:
        for attribute, held in vars(site.layer).items():
            if isinstance(held, BlockScaled) and not attribute.startswith("_"):
                names = [_joined(name, attribute) for name in site.names]
                if not isinstance(self.unused.get(names[0]), BlockScaled):
                    self.missing.append(names[0])
                    continue
                found = self._take(names)
                _check_shape(names[0], found, held)
                moved = found.to(_real_device(held.device))
                self.steps.append(functools.partial(setattr, site.layer, attribute, moved))

    def _match_tensor(self, held: torch.Tensor, places: list[tuple[Site, str]]) -> None:
        names = [_joined(name, attribute) for site, attribute in places for name in site.names]
        found = self._take(names)
        if found is None:
            self.missing.append(names[0])
            return
        if isinstance(found, BlockScaled):
            raise OperandError(
                f"{names[0]} is {found.format} in the checkpoint, but the model holds it as a plain tensor "
                "outside a linear layer. Make that attribute a BlockScaled, or load the weights by name."
            )
        if found.dtype != held.dtype and found.element_size() == 1 and held.is_floating_point():
            raise OperandError(
                f"{names[0]} is quantised to {found.dtype}; only NVFP4 and MXFP4 can be loaded."
            )
        _check_shape(names[0], found, held)
        self.steps.append(functools.partial(_fill, found, held, places))


@overload
def load_checkpoint(path: str | os.PathLike[str], model: None = None) -> checkpoints.Weights: ...


@overload
def load_checkpoint(
    path: str | os.PathLike[str], model: Model, *, strict: bool = True, quantize_a: bool = False
) -> Model: ...


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    strict: bool = True,
    quantize_a: bool = False,
) -> checkpoints.Weights | torch.nn.Module:
    """Reads ModelOpt, compressed-tensors or gpt-oss FP4 weights, without requantising them.

    `path` is a safetensors file, an index of shards, or their folder. With no model, the result is the
    tensors by name, on the CPU, with each quantised weight as one `BlockScaled`.

    With a model, each linear layer whose weight is quantised becomes a `cutjit.nn.Linear`, the other tensors
    are copied in, and the model is returned. What was on the meta device arrives on the CPU. Unless `strict`
    is false, a name that only one side has is an error. On `OperandError` the model is unchanged.
    """
    weights = checkpoints.read(Path(path).expanduser())
    if model is None:
        return weights
    load = _Load(weights, model, quantize_a)
    if strict and (load.missing or load.unused):
        faults = [f"it lacks {_listed(load.missing)}"] if load.missing else []
        faults += [f"the model has no place for {_listed(load.unused)}"] if load.unused else []
        raise OperandError(f"{path} does not fit: {'; '.join(faults)}. Pass strict=False to load the rest.")
    for step in load.steps:
        step()
    return model
