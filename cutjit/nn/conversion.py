"""`quantize_model`."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.errors import OperandError
from cutjit.nn import packed
from cutjit.nn.experts import Experts
from cutjit.nn.inputs import Rounding
from cutjit.nn.linear import Linear
from cutjit.nn.packed_module import read_weight_format
from cutjit.nn.pretrained import conventions
from cutjit.nn.replaceable import Site, is_plain_experts, is_plain_linear, plain_weight, sites
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.ops.quantize import SOURCE_DTYPES, quantize

Filter = Callable[[str, torch.nn.Module], bool]

_KINDS_SHOWN = 5


@dataclass(frozen=True)
class Report:
    """What became of a model's linear layers and experts, and of the rest of its weights."""

    converted: tuple[str, ...]
    skipped: dict[str, str]
    """Why each of the others was left alone, by its name."""
    converted_bytes: int
    """The size that the converted weights had."""
    left_bytes: dict[str, int]
    """The size of each parameter that stays as it was, by its name."""
    experts: tuple[str, ...] = ()
    """Which of the converted and the skipped are experts."""

    @property
    def share(self) -> float:
        """The part of the parameters' bytes that was converted."""
        return self.converted_bytes / max(self.converted_bytes + sum(self.left_bytes.values()), 1)

    def __str__(self) -> str:
        total, left = len(self.converted) + len(self.skipped), sum(self.left_bytes.values())
        done = len(set(self.experts) - set(self.skipped))
        experts = f", and {done} of {len(self.experts)} layers of experts" if self.experts else ""
        kinds: Counter[str] = Counter()
        for name, size in self.left_bytes.items():
            kinds[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)] += size
        largest = ", ".join(f"{name} ({size:,})" for name, size in kinds.most_common(_KINDS_SHOWN))
        lines = [
            f"Converted {len(self.converted) - done} of {total - len(self.experts)} linear layers{experts}.",
            f"They held {self.share:.1%} of the weights' {self.converted_bytes + left:,} bytes.",
            *([f"Left {left:,} bytes as they were, the most in {largest}."] if left else []),
            *(f"Left {name} alone: {reason}." for name, reason in self.skipped.items()),
        ]
        return "\n".join(lines)


def _reason_to_skip(site: Site, format: str, filter: Filter | None, holders: Counter[int]) -> str | None:
    if filter is not None and not all(filter(name, site.layer) for name in site.names):
        return "the filter left it out"
    if obstacle := site.obstacle():
        return obstacle
    for name in site.weight_names:
        if holders[id(site.layer.get_parameter(name))] > 1:
            return f"its {name} is tied to another module's"
        weight, block = plain_weight(site.layer, name), BLOCK_FORMATS[format].k_multiple
        if weight.dtype not in SOURCE_DTYPES:
            return f"its {name} is {weight.dtype}"
        if weight.shape[-1] % block:
            return f"in_features={weight.shape[-1]} is not a multiple of {block}"
    return None


def quantized_experts(
    weights: torch.Tensor, format: str, has_halves: bool, device: torch.device
) -> BlockScaled:
    """Each expert has its own global scale, as has each half of one, just as in published checkpoints."""
    if weights.is_meta:
        return packed.zeros(weights.shape, format, weights.device)
    halves = 2 if has_halves and BLOCK_FORMATS[format].has_global_scale else 1
    parts = [packed.quantized(part.to(device), format) for matrix in weights for part in matrix.chunk(halves)]
    return packed.gathered(
        parts, torch.arange(weights.shape[:-1].numel(), device="cpu").view(weights.shape[:-1])
    )


def _converted(site: Site, format: str, rounding: Rounding) -> Linear | Experts:
    layer = site.layer
    if is_plain_linear(layer):
        plain = plain_weight(layer)
        weight = packed.quantized(plain, format) if plain.is_meta else quantize(plain, format)
        return Linear.from_weight(weight, layer._parameters["bias"], **rounding._asdict())
    first, second = (plain_weight(layer, name) for name in site.weight_names)
    weights = [
        quantized_experts(first, format, site.activation[1] == "halves", first.device),
        quantized_experts(second, format, False, second.device),
    ]
    return site.experts(
        weights, [layer._parameters.get(f"{name}_bias") for name in site.weight_names], rounding
    )


def check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise OperandError(f"filter must be a function of a name and a layer, not {type(filter).__name__}.")


def quantize_model(
    model: torch.nn.Module,
    format: str,
    *,
    filter: Filter | None = None,
    quantize_a: bool = False,
    a_format: str | None = None,
) -> Report:
    """Replaces the linear layers of `model` with `cutjit.nn.Linear`, and transformers' experts with
    `cutjit.nn.Experts`, in place, each on its own device.

    `filter(name, layer)` says whether to convert a layer. The report gives the `converted` names, their
    `share` of the parameters' bytes, and why each of the `skipped` was left alone. If anything is raised,
    the model is unchanged.
    """
    format = read_weight_format(format)
    rounding = Rounding.read(quantize_a, a_format).in_model(format)
    check_filter(filter)
    modules = sites(model)
    holders = Counter(id(parameter) for site in modules for parameter in site.layer.parameters(recurse=False))
    experts = tuple(site.names[0] for site in modules if is_plain_experts(site.layer))
    replacements, skipped = [], {}
    for site in (site for site in modules if is_plain_linear(site.layer) or site.names[0] in experts):
        if reason := _reason_to_skip(site, format, filter, holders):
            skipped[site.names[0]] = reason
        else:
            replacements.append((site, _converted(site, format, rounding)))
    weights = (site.layer.get_parameter(name) for site, _ in replacements for name in site.weight_names)
    converted = {id(weight): weight.nbytes for weight in weights}
    left = {
        name: tensor.nbytes
        for name, tensor in model.named_parameters()
        if id(tensor) not in converted and not torch.nn.parameter.is_lazy(tensor)
    }
    for site, layer in replacements:
        site.replace(layer)
    if replacements:
        conventions.keep_names_when_saved(model)
    names = tuple(site.names[0] for site, _ in replacements)
    return Report(names, skipped, sum(converted.values()), left, experts)
