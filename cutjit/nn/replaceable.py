"""Which of a model's layers a `Linear` or an `Experts` can stand in for."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from cutjit.errors import OperandError
from cutjit.nn import activations
from cutjit.nn.experts import Experts, SlicedExperts
from cutjit.nn.inputs import Rounding
from cutjit.nn.linear import Linear
from cutjit.runtime.block_scaled import BlockScaled

# These read their linear layers' weights as plain tensors, instead of calling the layers.
_READERS_OF_WEIGHTS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
# What transformers' experts interface sets on each module that takes part in it.
_EXPERTS_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")
_TOP_K_NAMES = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_selected_experts")


def _is_of_transformers(module: torch.nn.Module, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def _is_transposed_linear(module: torch.nn.Module) -> bool:
    """Whether this is the layer that GPT-2 and its kin use, whose weight is [in_features, out_features]."""
    return _is_of_transformers(module, "Conv1D")


def _is_sliced_experts(module: torch.nn.Module) -> bool:
    return _is_of_transformers(module, "Llama4TextExperts")


def is_plain_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or _is_transposed_linear(module)


def is_plain_experts(module: torch.nn.Module) -> bool:
    is_known = all(hasattr(module, name) for name in _EXPERTS_INTERFACE) or _is_sliced_experts(module)
    return is_known and "down_proj" in module._parameters


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether a plain layer's weights, or those that a `Linear` or `Experts` replaced, have K first."""
    if isinstance(module, Linear | Experts):
        return (module if isinstance(module, Linear) else module.down)._is_transposed
    return (
        _is_transposed_linear(module) or _is_sliced_experts(module) or getattr(module, "is_transposed", False)
    )


def projections(module: torch.nn.Module) -> dict[str, str]:
    """transformers' name for each of the two weights of experts, by ours."""
    is_gated = module.gating if isinstance(module, Experts) else getattr(module, "has_gate", True)
    return {"gate_up": "gate_up_proj" if is_gated else "up_proj", "down": "down_proj"}


def plain_weight(module: torch.nn.Module, name: str = "weight") -> torch.Tensor:
    """A weight of a plain layer, with K last."""
    weight = module.get_parameter(name)
    return weight.mT if is_transposed(module) else weight


@dataclass(frozen=True)
class Site:
    """A layer of a model, and every name under which the model holds it."""

    model: torch.nn.Module
    layer: torch.nn.Module
    names: list[str]

    @property
    def weight_names(self) -> list[str]:
        """The parameters of a plain layer that would be packed."""
        return list(projections(self.layer).values()) if is_plain_experts(self.layer) else ["weight"]

    @property
    def is_subclass(self) -> bool:
        return isinstance(self.layer, torch.nn.Linear) and type(self.layer) is not torch.nn.Linear

    def parents(self) -> list[torch.nn.Module]:
        return [self.model.get_submodule(name.rpartition(".")[0]) for name in self.names]

    def obstacle(self) -> str | None:
        """Why swapping out this plain layer would change more than its weights' precision."""
        layer = self.layer
        for parent in self.parents():
            if isinstance(parent, _READERS_OF_WEIGHTS):
                return f"its parent, a {type(parent).__name__}, reads its weight directly"
        if self.is_subclass:
            return f"it is a {type(layer).__name__}, which may do more than torch.nn.Linear"
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return "it has hooks, which would be lost"
        return self._obstacle_of_experts() if is_plain_experts(layer) else None

    def _obstacle_of_experts(self) -> str | None:
        if getattr(self.layer, "has_post_expert_norm", False):
            return "it normalises each expert's result"
        known = {name + suffix for name in self.weight_names for suffix in ("", "_bias")}
        if others := [name for name in self.layer.state_dict() if name not in known]:
            return f"it has {others[0]}, for which cutjit's Experts has no place"
        try:
            _ = self.activation
        except OperandError as error:
            return str(error)
        return None

    @functools.cached_property
    def activation(self) -> tuple[str, str | None]:
        """The `activation` and the `gating` of plain experts."""
        layer: Any = self.layer
        if _is_sliced_experts(layer):
            text, _ = activations.trace(layer.act_fn, is_gated=False)
            return f"({text.replace('up', 'gate')}) * up", "halves"
        return activations.trace(layer._apply_gate if layer.has_gate else layer.act_fn, layer.has_gate)

    def _top_k(self) -> int | None:
        """As the block of the experts, its router or the model's config has it."""
        if _is_sliced_experts(self.layer):
            return 1
        parent = self.parents()[0]
        holders = (parent, *parent.children(), getattr(self.layer, "config", None))
        values = (getattr(holder, name, None) for holder in holders for name in _TOP_K_NAMES)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    def experts(
        self,
        weights: list[BlockScaled],
        biases: list[torch.Tensor | None],
        rounding: Rounding,
        input_scales: tuple[Any, Any] = (None, None),
    ) -> Experts:
        """What computes as these plain experts do, with other weights."""
        activation, gating = self.activation
        return (SlicedExperts if _is_sliced_experts(self.layer) else Experts).from_weights(
            *(weights[0], weights[1], biases[0], biases[1]),
            top_k=self._top_k(),
            activation=activation,
            gating=gating,
            input_scales=input_scales,
            **rounding.in_model(weights[0].format)._asdict(),
        )

    def replace(self, replacement: Linear | Experts) -> None:
        parts = [replacement] if isinstance(replacement, Linear) else [replacement.gate_up, replacement.down]
        for part, name in zip(parts, self.weight_names, strict=True):
            part._dtype, part._is_transposed = self.layer.get_parameter(name).dtype, is_transposed(self.layer)
        for name, parent in zip(self.names, self.parents(), strict=True):
            setattr(parent, name.rpartition(".")[2], replacement.train(self.layer.training))


def sites(model: torch.nn.Module) -> list[Site]:
    """Each module of `model` once, the model itself first."""
    if not isinstance(model, torch.nn.Module):
        raise OperandError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if is_plain_linear(model) or is_plain_experts(model) or isinstance(model, Linear | Experts):
        raise OperandError("A lone layer cannot be replaced in place; put it in a torch.nn.Sequential.")
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return [Site(model, module, its_names) for module, its_names in names.items()]
