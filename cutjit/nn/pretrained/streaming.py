"""Gives a model on the meta device its cutjit layers, and later reads their weights, a layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.errors import OperandError
from cutjit.nn import checkpoints, conversion, loading, packed
from cutjit.nn.arranging import Arrangement, Recipe
from cutjit.nn.checkpoints.dialects import INPUT_SCALES, beside
from cutjit.nn.inputs import Rounding
from cutjit.nn.pretrained import conventions
from cutjit.nn.reloadable import Reloadable
from cutjit.nn.replaceable import is_plain_experts
from cutjit.runtime.block_scaled import BlockScaled


@dataclass(frozen=True)
class Options:
    """What `from_pretrained` was asked for."""

    format: str | None = None
    filter: conversion.Filter | None = None
    rounding: Rounding = field(default_factory=Rounding)
    key_mapping: object = None
    is_dtype_given: bool = True
    stops_when_planned: bool = False


class Job(NamedTuple):
    recipe: Recipe
    places: dict[str, str]
    """The name in the model's state dict of each tensor that the recipe makes."""


def _default_filter(model: Any) -> conversion.Filter:
    """Leaves out what published checkpoints do: the head, routers, and what the model keeps in float32."""
    left = {model.get_output_embeddings()}
    for block in model.modules():
        children = dict(block.named_children())
        has_experts = "experts" in children or any(map(is_plain_experts, children.values()))
        for name, child in children.items():
            if name == "router" or (has_experts and name.endswith("gate")):
                left.update(child.modules())
    wide = [f".{name}." for name in model._keep_in_fp32_modules_strict or ()]
    return lambda name, layer: layer not in left and not any(each in f".{name}." for each in wide)


def _convert(model: Any, format: str, options: Options) -> None:
    wanted = options.filter or _default_filter(model)
    # Until a model is loaded, its tied weights are apart.
    tied = {name.rpartition(".")[0] for names in conventions.ties(model) for name in names}
    report = conversion.quantize_model(
        model,
        format,
        filter=lambda name, layer: name not in tied and wanted(name, layer),
        **options.rounding._asdict(),
    )
    if not report.converted:
        raise OperandError(f"No layer of the {type(model).__name__} can be converted to {format}.\n{report}")


class Stream:
    """Reads only headers until `fill`. Raises `OperandError` for a checkpoint that the model cannot take."""

    def __init__(self, model: Any, files: Sequence[Path], options: Options) -> None:
        if others := [file for file in files if file.suffix != ".safetensors"]:
            raise OperandError(f"{others[0]} is not a safetensors file, and cutjit reads no other kind.")
        self._model = model
        self.checkpoint = checkpoints.read(files[0].parent, files, hollow=True)
        self._arrangement = Arrangement(self.checkpoint, model, options.key_mapping)
        made = self._replace_layers(options)
        modules = model.named_modules(remove_duplicate=False)
        self.layers = {f"{name}.weight": each for name, each in modules if isinstance(each, Reloadable)}
        state = model.state_dict(keep_vars=True)
        plain = {name for name in state if not self._is_packed(name)}
        self.jobs: list[Job] = []
        self.left: set[str] = set()
        """The stored tensors that transformers loads, as it always does."""
        for recipe, values in zip(self._arrangement.recipes, made, strict=True):
            places = {name: self._place_of(name) for name in values}
            if not recipe.is_own and all(name in plain and torch.is_tensor(values[name]) for name in values):
                self.left.update(recipe.sources)
            elif any(place in state for place in places.values()):
                self.jobs.append(Job(recipe, places))
        self.targets = plain & {place for job in self.jobs for place in job.places.values()}
        """The plain tensors that jobs write."""
        self.theirs = plain - self.targets
        """The model's tensors that transformers fills."""

    def _replace_layers(self, options: Options) -> list[checkpoints.Weights]:
        """Returns what each recipe makes."""
        checkpoint, folder = self.checkpoint, self.checkpoint.stored.path
        if options.format and checkpoint.parts:
            raise OperandError(
                f"{folder} is quantised already, so leave format out. quantize_model converts the rest."
            )
        match, made = loading.fit(
            checkpoint, self._arrangement, self._model, options.rounding, is_being_built=True
        )
        if options.format:
            _convert(self._model, options.format, options)
        elif not checkpoint.parts:
            raise OperandError(f"{folder} is not quantised. To convert it, pass a format, such as nvfp4.")
        elif not match.replacements:
            raise OperandError(f"cutjit's layers can stand in for none of those that {folder} has quantised.")
        for replace in match.replacements:
            replace()
        return made

    def _is_packed(self, place: str) -> bool:
        layer, _, leaf = place.rpartition(".")
        return leaf != "bias" and f"{layer}.weight" in self.layers

    def _place_of(self, name: str) -> str:
        return self._arrangement.place_of(
            name, lambda weight: f"{name.rpartition('.')[0]}.down.weight" in self.layers
        )

    def fill(self, job: Job) -> None:
        """Reads the job's tensors to the devices that the model has been given."""
        weights = self.checkpoint.reread(job.recipe.sources)
        self._quantize_single_experts(job, weights)
        made = {
            job.places[name]: value for name, value in self._arrangement.follow(job.recipe, weights).items()
        }
        for place, value in made.items():
            try:
                if place in self.layers:
                    self._fill_layer(place, value, *(made.get(beside(place, leaf)) for leaf in INPUT_SCALES))
                elif place in self.targets:
                    held = self._model.get_parameter_or_buffer(place)
                    packed.write(
                        held, value if isinstance(value, torch.Tensor) else packed.decoded_like(value, held)
                    )
            except OperandError as error:
                raise OperandError(
                    f"Cannot load {place} from {self.checkpoint.stored.path}: {error}"
                ) from None

    def _quantize_single_experts(self, job: Job, weights: checkpoints.Weights) -> None:
        """Before they are stacked, so that no stack is held in 16 bits."""
        layers = [self.layers.get(place) for place in job.places.values()]
        if len(layers) > 1 or (layer := layers[0]) is None or layer.weight_packed.ndim < 3:
            return
        for name, value in weights.items():
            if (
                isinstance(value, torch.Tensor)
                and value.ndim == 2
                and BLOCK_FORMATS[layer.format].block_rows == 1
            ):
                weights[name] = packed.quantized(value.to(layer.weight_packed.device), layer.format)

    def _fill_layer(self, place: str, value: torch.Tensor | BlockScaled, *scales: Any) -> None:
        layer = self.layers[place]
        device, shape = layer.weight_packed.device, layer._held().shape
        if isinstance(value, BlockScaled):
            weight = packed.unpadded(value, shape[0]).to(device)
            if weight.shape != shape:
                raise OperandError(
                    f"it has {len(weight)} rows, not {shape[0]}, and the others are not zeros."
                )
        elif value.ndim == 2:
            weight = packed.quantized((value.T if layer._is_transposed else value).to(device), layer.format)
        else:
            experts = self._model.get_submodule(place.rsplit(".", 2)[0])
            has_halves = layer is experts.gate_up and experts.gating == "halves"
            value = value.mT if layer._is_transposed else value
            weight = conversion.quantized_experts(value, layer.format, has_halves, device)
        input_scale, pre_quant_scale = scales
        layer._plan_load(
            weight, input_scale if weight.format == "nvfp4" else None, pre_quant_scale, assigns=True
        )()
