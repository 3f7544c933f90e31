"""A mixture of experts whose weights stay packed."""

from __future__ import annotations

import math
import re
from typing import Any, Self

import torch

from cutjit.codegen import spelling
from cutjit.codegen.config import KernelConfig
from cutjit.errors import ConfigError, OperandError
from cutjit.nn import packed
from cutjit.nn.inputs import Rounding, for_product
from cutjit.nn.packed_module import check_weight
from cutjit.nn.reloadable import Reloadable
from cutjit.nn.weight_view import WeightView
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.ops.moe import moe
from cutjit.runtime.ops.quantize import prepared_layouts
from cutjit.runtime.schedule import experts as schedule
from cutjit.runtime.schedule.experts import DEFAULT_ACTIVATION

_read_gating = spelling.one_of(("halves", "interleaved"))


def refuse_pre_quant_scale(scale: object) -> None:
    if scale is not None:
        raise OperandError("experts cannot apply AWQ's pre_quant_scale. Quantise them without AWQ.")


class Projection(Reloadable):
    """One of the two matrices of every expert: [experts, out_features, in_features]."""

    def __init__(self, common_k: int, *arguments: Any) -> None:
        self._common_k = common_k
        """What divides the K of both matrices, which are stored alike."""
        super().__init__(*arguments)

    def _gpu_layouts(self) -> tuple[str, str]:
        return prepared_layouts(self.format, self._common_k, self._rounding.result(self.format))

    def _read_scales(
        self, weight: BlockScaled, rounding: Rounding, input_scale: Any, pre_quant_scale: Any
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        refuse_pre_quant_scale(pre_quant_scale)
        return super()._read_scales(weight, rounding, input_scale, None)


class Experts(torch.nn.Module):
    """One `cutjit.moe` on weights that the layer holds. It is given its routing, and is for inference only.

    `activation` and `gating` are those of `moe`. With `gating=None` the experts have no gate: the first
    weight is [E, I, H], and `activation` is a function of `up`. `top_k`, the number of experts for each
    token, is needed only for prewarming.

    A new layer's weights are zeros: load a state dict, or use `from_weights` or `quantize_model`. The modules
    `gate_up` and `down` hold them, each with the attributes and the state dict of a `Linear`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        top_k: int | None = None,
        activation: str = DEFAULT_ACTIVATION,
        gating: str | None = "halves",
        format: str = "nvfp4",
        quantize_a: bool = False,
        a_format: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_experts = spelling.count("num_experts", num_experts)
        self.hidden_size = spelling.count("hidden_size", hidden_size)
        self.intermediate_size = spelling.count("intermediate_size", intermediate_size)
        self.top_k = None if top_k is None else spelling.count("top_k", top_k)
        self.gating = None if gating is None else _read_gating("gating", gating)
        self.activation = _read_activation(activation, self.gating)
        rounding, common_k = Rounding.read(quantize_a, a_format), math.gcd(hidden_size, intermediate_size)
        rows = intermediate_size * (2 if self.gating else 1)
        self.gate_up, self.down = (
            Projection(common_k, (num_experts, *shape), bias, format, rounding, device, dtype)
            for shape in ((rows, hidden_size), (hidden_size, intermediate_size))
        )

    @classmethod
    def from_weights(
        cls,
        gate_up: BlockScaled,
        down: BlockScaled,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        top_k: int | None = None,
        activation: str = DEFAULT_ACTIVATION,
        gating: str | None = "halves",
        quantize_a: bool = False,
        a_format: str | None = None,
        input_scales: tuple[float | torch.Tensor | None, float | torch.Tensor | None] = (None, None),
    ) -> Self:
        """A layer with copies of these weights, [E, 2I, H] and [E, H, I], on their device."""
        check_weight("gate_up", gate_up, 3, "gate_up_bias", gate_up_bias)
        check_weight("down", down, 3, "down_bias", down_bias)
        if gate_up.format != down.format:
            gate_up, down = packed.widened(gate_up), packed.widened(down)
        experts, hidden, intermediate = down.shape
        layer = cls(
            *(experts, hidden, intermediate, False),
            top_k=top_k,
            activation=activation,
            gating=gating,
            format=down.format,
            quantize_a=quantize_a,
            a_format=a_format,
            device="meta",
        )
        if gate_up.shape != (wanted := layer.gate_up._held().shape):
            raise OperandError(f"gate_up has shape {list(gate_up.shape)}, but {down!r} needs {list(wanted)}.")
        for field in ("format", "device"):
            if (first := getattr(gate_up, field)) != (second := getattr(down, field)):
                raise OperandError(f"gate_up has {field}={first} and down has {second}, but they must agree.")
        layer.gate_up._take(gate_up, gate_up_bias, input_scales[0], None)
        layer.down._take(down, down_bias, input_scales[1], None)
        return layer

    @property
    def format(self) -> str:
        return self.down.format

    @property
    def quantize_a(self) -> bool:
        return self.down.quantize_a

    @property
    def a_format(self) -> str | None:
        return self.down.a_format

    # transformers' names, for model code that reads them.

    @property
    def gate_up_proj(self) -> WeightView:
        return self.gate_up.weight

    @property
    def down_proj(self) -> WeightView:
        return self.down.weight

    @property
    def gate_up_proj_bias(self) -> torch.Tensor | None:
        return self.gate_up.bias

    @property
    def down_proj_bias(self) -> torch.Tensor | None:
        return self.down.bias

    up_proj, up_proj_bias = gate_up_proj, gate_up_proj_bias

    def cutjit_workloads(self, max_tokens: int) -> list[dict[str, Any]]:
        """The layer's calls on a GPU, for `cutjit.prewarm`."""
        if self.top_k is None:
            raise ConfigError("Prewarming Experts needs the number of them for each token. Set its top_k.")
        own = {
            "op": "moe",
            "groups": self.num_experts,
            "top_k": self.top_k,
            "n": self.intermediate_size,
            "epilogue": self.activation,
            "gating": self.gating or "pair",
        }
        return [each | own for each in self.gate_up._workloads(max_tokens)]

    def forward(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        expert_weights: torch.Tensor,
        *,
        residual: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`x` and `residual` are [..., H], and the routing is [..., top_k]."""
        x = for_product(x, self.hidden_size, "hidden_size")
        first, second = self.gate_up, self.down
        weight, bias = first._held(), first._bias_for(x)
        if not self.gating and bias is not None:
            bias = bias.repeat(1, 2)
        y: torch.Tensor = moe(
            _rows(x),
            weight if self.gating else (weight, weight),
            second._held(),
            _rows(expert_ids),
            _rows(expert_weights),
            activation=self.activation,
            gating=self.gating or "halves",
            gate_up_bias=bias,
            down_bias=second._bias_for(x),
            residual=None if residual is None else _rows(residual),
            expert_map=expert_map,
            a_global_scale=(first._a_global_scale, second._a_global_scale),
            quantize_a=second.quantize_a,
            a_format=second.a_format,
        )
        return y if x.ndim == 2 else y.view(x.shape)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, top_k={self.top_k}, activation={self.activation!r}, "
            f"gating={self.gating}"
        )


class SlicedExperts(Experts):
    """As in Llama 4: each expert is given a slice of the rows, with zeros for the others' tokens."""

    def cutjit_workloads(self, max_tokens: int) -> list[dict[str, Any]]:
        return super().cutjit_workloads(max_tokens * self.num_experts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        x = _rows(x)
        owners = torch.arange(len(x), device=x.device) // max(len(x) // self.num_experts, 1)
        # With no biases, a row of zeros gives zeros, and no expert need be read for it.
        ids = torch.where(x.any(dim=-1), owners, -1).unsqueeze(-1)
        return super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 2 else tensor.unsqueeze(0).flatten(0, -2)


def _read_activation(activation: Any, gating: str | None) -> str:
    text = str(schedule.checked(KernelConfig(epilogue=activation)).epilogue)
    if gating is None and re.search(r"\bgate\b", text):
        raise ConfigError(
            f"Experts with gating=None have no gate, so {text!r} must be a function of up alone."
        )
    return text
