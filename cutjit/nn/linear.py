"""A linear layer whose weights stay packed."""

from __future__ import annotations

from typing import Any, Self

import torch

from cutjit.codegen.config import KernelConfig, as_config
from cutjit.errors import ConfigError, OperandError
from cutjit.nn.inputs import Rounding, for_product
from cutjit.nn.packed_module import check_weight
from cutjit.nn.reloadable import Reloadable
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.kernel import Kernel, KernelLike
from cutjit.runtime.launch import gradients
from cutjit.runtime.ops.operations import gemm
from cutjit.runtime.ops.quantize import as_multiplied, quantize


def _fields_of(config: KernelLike) -> KernelConfig:
    return config.config if isinstance(config, Kernel) else as_config(config)


class Linear(Reloadable):
    """`x @ weight.T + bias` for FP4 or fp8 weights, with any leading dimensions. For inference only.

    On a GPU it is one `cutjit.gemm` of float16 or bfloat16 activations. `quantize_a` first quantises them to
    the format that suits the weights, and `a_format` to another. On the CPU it decodes the weights at every
    call, which is exact and slow. `config` goes to that `gemm`: a `Kernel` to pin, or fields that bind
    selection.

    A new layer's weights are zeros: load a state dict, or use `from_weight` or `quantize_model`. `dtype` is
    that of the bias and of `weight` when it is decoded. The state dict is row-major, under ModelOpt's names:
    `weight`, `weight_scale`, and for NVFP4 the global scales `weight_scale_2` and, if there is one,
    `input_scale`; also `pre_quant_scale`, if there is one. A layer shares no memory with what it was made or
    loaded from.
    """

    _config: Kernel | KernelConfig | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str = "nvfp4",
        quantize_a: bool = False,
        a_format: str | None = None,
        config: KernelLike = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        fields = _fields_of(config)
        rounding = Rounding.read(quantize_a or bool(fields.quantize_a), a_format or fields.a_format)
        super().__init__((out_features, in_features), bias, format, rounding, device, dtype)
        self.config = config

    @classmethod
    def from_weight(
        cls,
        weight: BlockScaled,
        bias: torch.Tensor | None = None,
        *,
        quantize_a: bool = False,
        a_format: str | None = None,
        config: KernelLike = None,
        input_scale: float | torch.Tensor | None = None,
        pre_quant_scale: torch.Tensor | None = None,
    ) -> Self:
        """A layer with a copy of these weights, [out_features, in_features], on their device."""
        check_weight("weight", weight, 2, "bias", bias)
        rows, k = weight.shape
        layer = cls(
            k,
            rows,
            False,
            format=weight.format,
            quantize_a=quantize_a,
            a_format=a_format,
            config=config,
            device="meta",
        )
        layer._take(weight, bias, input_scale, pre_quant_scale)
        return layer

    @property
    def config(self) -> Kernel | KernelConfig | None:
        """Setting it may move the weights to other layouts, so do that before capturing a graph."""
        return self._config

    @config.setter
    def config(self, config: KernelLike) -> None:
        self._config = self._checked(config)
        self._hold(self._held())

    def _checked(self, config: KernelLike) -> Kernel | KernelConfig | None:
        fields, is_kernel = _fields_of(config), isinstance(config, Kernel)
        facts: dict[str, tuple[Any, Any]] = {"op": (fields.op, "gemm"), "b": (fields.b, self.format)}
        if is_kernel or fields.quantize_a is not None:
            facts["quantize_a"] = bool(fields.quantize_a), bool(self.quantize_a)
        if is_kernel or fields.a_format:
            facts["a_format"] = fields.rounded_format, self._rounding.result(self.format)
        for name, (theirs, ours) in facts.items():
            if theirs not in (None, ours):
                raise ConfigError(f"The config has {name}={theirs}, but the layer needs {name}={ours}.")
        return config if isinstance(config, Kernel | None) else fields

    def _gpu_layouts(self) -> tuple[str, str]:
        (data_layout, scale_layout), wanted = super()._gpu_layouts(), _fields_of(self._config)
        if isinstance(self._config, Kernel):
            data_layout = "row_major"
        return wanted.b_layout or data_layout, wanted.b_scale_layout or scale_layout

    def cutjit_workloads(self, max_tokens: int) -> list[dict[str, Any] | Kernel]:
        """The layer's calls on a GPU, for `cutjit.prewarm`."""
        if isinstance(self._config, Kernel):
            return [self._config]
        own = {"op": "gemm", "epilogue": "acc" if self.bias is None else "acc + bias", "n": self.out_features}
        return [each | own | _fields_of(self._config).to_dict() for each in self._workloads(max_tokens)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = for_product(x, self.in_features, "in_features")
        if (factors := self._buffers["pre_quant_scale"]) is not None:
            x = (x * factors).to(x.dtype)
        rows = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), self.in_features)
        y = (self._on_gpu if x.device.type == "cuda" else self._decoded)(rows, self._bias_for(x))
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def _on_gpu(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight, config = self._held(), self._config
        if self.quantize_a:
            rounding: dict[str, Any] = {"a_format": self.a_format, "a_global_scale": self._a_global_scale}
            y = gemm(x, weight, bias=bias, config=config, quantize_a=True, **rounding)
        else:
            y = gemm(x, weight, bias=bias, config=config)
        result: torch.Tensor = y
        return result

    def _decoded(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = self._held()
        if weight.device != x.device:
            raise OperandError(f"x is on {x.device} and the layer on {weight.device}; move one of them.")
        values = x.float()
        if format := self._rounding.result(self.format):
            rounded = quantize(x, format, global_scale=self._a_global_scale).dequantize()
            values = gradients.refused(lambda: [rounded], [{"a": x}])[0]
        with torch.autocast("cpu", enabled=False):
            y = values @ as_multiplied(weight, format).dequantize().T
        return (y if bias is None else y + bias).to(x.dtype)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", config={self._config}" if self._config else "")
