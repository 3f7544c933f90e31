"""A random expert layer, with the result that it should give, for the self-test and the benchmark."""

from __future__ import annotations

import functools
from typing import Any

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import LayerShape
from cutjit.deploy.probe_operands import encoded, relaid, stored_bytes, values_of
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.ops.quantize import as_multiplied

_CHECKED_TOKENS = 64
# Of a token's norm. Rounding it to bfloat16 takes half of the first. An activation that is close to a tie
# may be rounded either way, which shows only in eight bits.
_TOLERANCE, _ROUNDED_TOLERANCE = 2.0**-8, 2.0**-6


class LayerProbe:
    """`silu(gate) * up` on weights in halves. The config gives the formats, the layouts and `a_format`."""

    def __init__(self, config: KernelConfig, shape: LayerShape, device: torch.device | str = "cuda") -> None:
        self._config, self._shape = config, shape
        self._generator = torch.Generator(device).manual_seed(0)
        self.x = self._normal(shape.m, shape.k).to(getattr(torch, str(config.a)))
        self.weights = self._experts(2 * shape.n, shape.k), self._experts(shape.k, shape.n)
        self.routing = self.routing_number(0)
        self._tokens = torch.linspace(0, shape.m - 1, min(shape.m, _CHECKED_TOKENS), device=device).long()

    def _normal(self, *extents: int) -> torch.Tensor:
        return torch.randn(extents, generator=self._generator, device=self._generator.device)

    def _experts(self, rows: int, k: int) -> BlockScaled:
        """One at a time, since all together would take gigabytes before they are quantised."""
        format, layouts = str(self._config.b), (self._config.b_layout, self._config.b_scale_layout)
        each: list[Any] = [
            encoded(self._normal(rows, k) * k**-0.5, format) for _ in range(self._shape.groups)
        ]
        each = [relaid(matrix, *layouts) for matrix in each]
        data, scales = (
            torch.stack([getattr(matrix, part) for matrix in each]) for part in ("data", "scales")
        )
        return BlockScaled(
            data, scales, format, data_layout=each[0].data_layout, scale_layout=each[0].scale_layout
        )

    def routing_number(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and the weights of the top k of random logits, which `number` seeds."""
        self._generator.manual_seed(1 + number)
        logits, ids = self._normal(self._shape.m, self._shape.groups).topk(self._shape.top_k)
        return ids, logits.softmax(-1)

    @property
    def weight_bytes(self) -> int:
        """Of the experts that `routing` uses."""
        return stored_bytes(self.weights) * len(set(self.routing[0].flatten().tolist())) // self._shape.groups

    def _computed(self, a_format: str | None) -> torch.Tensor:
        def product(a: torch.Tensor, weights: BlockScaled) -> torch.Tensor:
            rounded = encoded(a.float(), a_format or str(self._config.a))
            return values_of(rounded) @ values_of(as_multiplied(weights, a_format)).T

        x, ids, factors = (each[self._tokens] for each in (self.x, *self.routing))
        sums = torch.zeros_like(x, dtype=torch.float64)
        for expert in set(ids.flatten().tolist()):
            tokens, choices = (ids == expert).nonzero().T
            gate, up = product(x[tokens], self.weights[0][expert]).chunk(2, dim=1)
            results = product(gate * gate.sigmoid() * up, self.weights[1][expert])
            sums.index_add_(0, tokens, results * factors[tokens, choices, None])
        return sums

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        return self._computed(None)

    def errors(self, result: torch.Tensor, a_format: str | None = None) -> torch.Tensor:
        """For a sample of the tokens, the norm of the error over that of the float64 result."""
        expected = self._computed(a_format) if a_format else self._exact
        errors: torch.Tensor = (result[self._tokens] - expected).norm(dim=1) / expected.norm(dim=1)
        return errors

    def fault(self, result: torch.Tensor) -> str | None:
        """What is wrong with the result for `routing`, if anything."""
        a_format = self._config.a_format
        worst = float(self.errors(result, a_format).max())
        if worst <= (_ROUNDED_TOLERANCE if a_format else _TOLERANCE):
            return None
        return f"a token's result is off by {worst:.2g} of its norm"
