"""Turns a checkpoint's tensors into a model's: renames, splits, fuses and stacks them, quantised or not."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from cutjit.codegen.formats import FLOAT_SCALED_FORMATS
from cutjit.errors import OperandError
from cutjit.nn import packed
from cutjit.nn.checkpoints import Checkpoint, Weights, fp8
from cutjit.nn.checkpoints.dialects import INPUT_SCALES, beside
from cutjit.nn.experts import Experts
from cutjit.nn.pretrained import conventions
from cutjit.nn.pretrained.conventions import Tensors
from cutjit.nn.reloadable import Reloadable
from cutjit.nn.replaceable import Site, is_plain_experts, is_transposed, projections, sites
from cutjit.runtime.block_scaled import BlockScaled

# Quantisers give each expert linear layers of its own, also where the model's own checkpoints have none.
_OF_ONE_EXPERT = re.compile(r"(?P<layer>.+)\.(?P<expert>\d{1,9})\.(?P<role>\w+)\.(?P<leaf>weight|bias)")
_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}


@dataclass(frozen=True)
class Recipe:
    """Makes some of a model's tensors from some of a checkpoint's."""

    sources: Sequence[str]
    make: Callable[[Sequence[torch.Tensor], bool], Tensors]
    """Takes the sources, and whether to keep K last whatever the model's plain tensor has there."""
    is_own: bool = False
    """Whether transformers would not know it."""


def _renamed(name: str, tensors: Sequence[torch.Tensor], keeps_k_last: bool) -> Tensors:
    return {name: tensors[0]}


def _stacked(
    name: str, site: Site, roles: int, tensors: Sequence[torch.Tensor], keeps_k_last: bool
) -> Tensors:
    """Takes each expert's tensor for each role in turn."""
    is_interleaved = roles == 2 and (
        site.layer.gating == "interleaved"
        if isinstance(site.layer, Experts)
        else not getattr(site.layer, "is_concatenated", True)
    )
    stack = torch.unflatten(torch.stack(list(tensors)), 0, (-1, roles))
    stack = (stack.transpose(1, 2) if is_interleaved else stack).flatten(1, 2)
    return {name: stack.mT if stack.ndim == 3 and is_transposed(site.layer) and not keeps_k_last else stack}


def _by_rows(recipe: Recipe, weights: Sequence[BlockScaled]) -> dict[str, BlockScaled]:
    """Follows a recipe with the rows' numbers in place of the rows, and then gathers those."""
    stand_ins, count = [], 0
    for weight in weights:
        rows = torch.Size(weight.shape[:-1])
        numbers = torch.arange(count, count + rows.numel(), device="cpu").view(rows)
        # Two columns, so that whatever moves columns shows.
        stand_ins.append(torch.stack([numbers, ~numbers], dim=-1))
        count += rows.numel()
    results = {}
    for name, made in recipe.make(stand_ins, True).items():
        if made.shape[-1] != 2 or made[..., 0].min() < 0 or not torch.equal(made[..., 1], ~made[..., 0]):
            raise OperandError(f"making {name} of it would move its columns, whose blocks share scales.")
        is_whole = len(weights) == 1 and torch.equal(made, stand_ins[0])
        results[name] = weights[0] if is_whole else packed.gathered(weights, made[..., 0])
    return results


def _shared_scale(leaf: str, scales: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """What an input is scaled by, if it goes to all the weights that had these scales."""
    if any(scale is None for scale in scales):
        if leaf == "pre_quant_scale" and any(scale is not None for scale in scales):
            raise OperandError("only some of them have a pre_quant_scale.")
        return None
    first, *others = given = [scale for scale in scales if scale is not None]
    if leaf == "input_scale":
        # An expert that calibration never reached may have any.
        return torch.cat([scale.flatten().float() for scale in given]).nan_to_num(posinf=0).max()
    if not (first.is_meta or all(torch.equal(first, other) for other in others)):
        raise OperandError(
            "each has a pre_quant_scale of its own, but they become one layer. Do without AWQ."
        )
    return first


class Arrangement:
    """The recipes for a model's tensors. What the model has no place for is at most renamed."""

    def __init__(self, checkpoint: Checkpoint, model: torch.nn.Module, key_mapping: object = None) -> None:
        self._experts: dict[str, Site] = {}
        self._parts: dict[str, str] = {}
        """The module of `Experts` that stands for each of transformers' stacked weights."""
        self._places: Tensors = {}
        """Each tensor of the model, if all its layers were plain."""
        for site in sites(model):
            self._survey(site)
        self._stack_shapes = {checkpoint.weights[name].shape for name in checkpoint.parts}
        scales = {beside(name, leaf) for name in checkpoint.parts for leaf in INPUT_SCALES}
        names = [name for name in checkpoint.weights if name not in scales]
        own_names = {f"{part}.{leaf}" for part in self._parts.values() for leaf in ("weight", "bias")}
        is_bare_state_dict = (
            not checkpoint.description.formats and not (checkpoint.stored.folder / "config.json").exists()
        )
        keeps_names = checkpoint.description.has_model_names or (
            is_bare_state_dict and all(name in self._places or name in own_names for name in names)
        )
        renamer = conventions.Renamer(model, self._places, key_mapping, is_off=keeps_names)
        self.recipes = list(self._recipes(renamer, names))
        self._ties = conventions.ties(model)
        self._twins: dict[str, list[str]] = {}
        """For a name that the checkpoint has, those tied to it that it leaves out."""

    def _survey(self, site: Site) -> None:
        layer = site.layer
        held = {name: each for name, each in (layer._parameters | layer._buffers).items() if each is not None}
        if isinstance(layer, Reloadable):
            held["weight"] = layer.weight.hollow()
        if is_plain_experts(layer) or isinstance(layer, Experts):
            self._experts |= dict.fromkeys(site.names, site)
            for part, theirs in projections(layer).items():
                self._parts |= {f"{name}.{theirs}": f"{name}.{part}" for name in site.names}
                if isinstance(layer, Experts):
                    module = getattr(layer, part)
                    held[theirs] = module.weight.hollow()
                    held |= {} if module.bias is None else {f"{theirs}_bias": module.bias}
        for name in site.names:
            self._places |= {f"{name}.{leaf}" if name else leaf: each for leaf, each in held.items()}

    def _recipes(self, renamer: conventions.Renamer, names: list[str]) -> Iterator[Recipe]:
        plain, converted = renamer.sort(names)
        yield from (Recipe(sources, make) for sources, make in converted)
        by_expert: dict[tuple[str, str, str], dict[tuple[int, str], str]] = defaultdict(dict)
        for source, name in plain.items():
            found = None if name in self._places else _OF_ONE_EXPERT.fullmatch(name)
            if found and found["role"] in _ROLES and (layer := renamer.among(found["layer"], self._experts)):
                role = _ROLES[found["role"]]
                part = "down" if role == "down" else "gate_up"
                by_expert[layer, part, found["leaf"]][int(found["expert"]), role] = source
            else:
                yield Recipe([source], functools.partial(_renamed, name))
        for (layer, part, leaf), sources in by_expert.items():
            yield self._stacking(layer, part, leaf, sources)

    def _stacking(self, layer: str, part: str, leaf: str, sources: dict[tuple[int, str], str]) -> Recipe:
        site = self._experts[layer]
        weight = projections(site.layer)[part]
        roles = weight.removesuffix("_proj").split("_")
        wanted = [
            (expert, role) for expert in range(len(self._places[f"{layer}.{weight}"])) for role in roles
        ]
        for expert, role in sorted(set(wanted) ^ set(sources)):
            fault = "the model has no place for" if (expert, role) in sources else "the checkpoint lacks"
            raise OperandError(f"In {layer}, {fault} the {leaf} of expert {expert}'s {role} projection.")
        name = f"{layer}.{weight}" + ("_bias" if leaf == "bias" else "")
        return Recipe(
            [sources[key] for key in wanted], functools.partial(_stacked, name, site, len(roles)), True
        )

    def follow_all(self, weights: Weights) -> list[Weights]:
        """What each recipe makes. From then on, a tied weight is made under all its names."""
        made = [self.follow(recipe, weights) for recipe in self.recipes]
        given = {name for each in made for name in each}
        for names in self._ties:
            if source := next((name for name in names if name in given), None):
                self._twins[source] = [
                    name for name in names if name not in given and self._is_still_tied(name, source)
                ]
        return [self._with_twins(each) for each in made]

    def _is_still_tied(self, name: str, source: str) -> bool:
        """A user may have replaced one by hand. On the meta device they are yet to be tied."""
        first, second = self._places.get(name), self._places.get(source)
        if first is None or second is None:
            return False
        is_plain = isinstance(first, torch.nn.Parameter) and isinstance(second, torch.nn.Parameter)
        return first is second or first.is_meta or not is_plain

    def _with_twins(self, made: Weights) -> Weights:
        twins: Weights = {}
        for name, value in made.items():
            for twin in self._twins.get(name, ()):
                twins[twin] = value
                for leaf in INPUT_SCALES:
                    if beside(name, leaf) in made:
                        twins[beside(twin, leaf)] = made[beside(name, leaf)]
        return made | twins

    def follow(self, recipe: Recipe, weights: Weights) -> Weights:
        """What a recipe makes. Raises `OperandError`, naming its first source, if it cannot be followed."""
        try:
            return self._with_twins(self._follow(recipe, weights))
        except (OperandError, RuntimeError, ValueError) as error:
            others = f" and the {len(recipe.sources) - 1} that it is joined with" * (len(recipe.sources) > 1)
            raise OperandError(f"{recipe.sources[0]}{others}: {error}") from None

    def _follow(self, recipe: Recipe, weights: Weights) -> Weights:
        values = [weights[name] for name in recipe.sources]
        quantized = [value for value in values if isinstance(value, BlockScaled)]
        if not quantized:
            return dict(recipe.make([value for value in values if isinstance(value, torch.Tensor)], False))
        kinds = {getattr(value, "format", "plain") + f" with K={value.shape[-1]}" for value in values}
        if len(kinds) > 1:
            raise OperandError(f"they become one weight, but are {' and '.join(sorted(kinds))}.")
        made: Weights = {}
        for name, weight in _by_rows(recipe, quantized).items():
            made[name] = fp8.transposed(weight) if self._has_k_first(name, weight, quantized[0]) else weight
            for leaf in INPUT_SCALES:
                found = (weights.get(beside(source, leaf)) for source in recipe.sources)
                scales = [each if isinstance(each, torch.Tensor) else None for each in found]
                is_single = len(scales) == 1 and weight.ndim < 3
                if (scale := scales[0] if is_single else _shared_scale(leaf, scales)) is not None:
                    made[beside(name, leaf)] = scale
        return made

    def _has_k_first(self, name: str, weight: BlockScaled, source: BlockScaled) -> bool:
        """Of stacked fp8 experts only the shape can tell or, if that is square, their other weight's."""
        if name not in self._parts or source.ndim < 3 or weight.format not in FLOAT_SCALED_FORMATS:
            return False
        layer = self._experts[prefix := name.rpartition(".")[0]].layer
        names = sorted((f"{prefix}.{each}" for each in projections(layer).values()), key=name.__ne__)
        for place, found in zip(names, ({weight.shape}, self._stack_shapes), strict=True):
            wanted = self._places[place].mT if is_transposed(layer) else self._places[place]
            if wanted.shape != wanted.mT.shape:
                return tuple(wanted.shape) not in found and tuple(wanted.mT.shape) in found
        return is_transposed(layer)

    def place_of(self, name: str, is_packed: Callable[[str], bool]) -> str:
        """The name in the state dict of `Experts` for a tensor of theirs, if its weight `is_packed`."""
        for suffix in ("", "bias", *INPUT_SCALES):
            weight = name.removesuffix(f"_{suffix}")
            if weight in self._parts and is_packed(weight):
                return f"{self._parts[weight]}.{suffix or 'weight'}"
        return name

    def placed(self, made: Sequence[Weights]) -> Weights:
        """What the recipes made, under the names that the model has once its layers are replaced."""
        weights: Weights = {}
        for name, value in (item for each in made for item in each.items()):
            if weights.setdefault(name, value) is not value:
                raise OperandError(f"it holds {name} twice, in different forms.")
        quantized = {name for name, value in weights.items() if isinstance(value, BlockScaled)}
        return {self.place_of(name, quantized.__contains__): value for name, value in weights.items()}
