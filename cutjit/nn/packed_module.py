"""A module whose weights stay packed: its buffers, their layouts, and views of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, FLOAT_SCALED_FORMATS, FP4_FORMATS
from cutjit.errors import ConfigError, OperandError
from cutjit.nn import packed
from cutjit.nn.inputs import Rounding, read_input_scale, read_pre_quant_scale
from cutjit.nn.weight_view import WeightView
from cutjit.runtime.block_scaled import BlockScaled, read_format
from cutjit.runtime.ops.quantize import prepared_layouts

BUFFERS = ("weight_packed", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale")
_FORMATS = (*FP4_FORMATS, *FLOAT_SCALED_FORMATS)
_HALVES = (torch.bfloat16, torch.float16)


def read_weight_format(value: Any) -> str:
    format = read_format(value)
    if format not in _FORMATS:
        raise ConfigError(f"format={format} is refused: a layer holds {', '.join(_FORMATS)} weights.")
    return format


def check_weight(name: str, weight: Any, ndim: int, bias_name: str, bias: Any) -> None:
    """Raises `OperandError` unless a layer can be made of these."""
    if not isinstance(weight, BlockScaled) or weight.ndim != ndim:
        found = repr(weight) if isinstance(weight, BlockScaled) else f"a {type(weight).__name__}"
        kind = "matrix" if ndim == 2 else "stack of matrices"
        raise OperandError(f"{name} must be a BlockScaled {kind}, from cutjit.quantize, not {found}.")
    if not isinstance(bias, torch.Tensor | None):
        raise OperandError(f"{bias_name} must be a tensor or None, not {type(bias).__name__}.")
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise OperandError(
            f"{bias_name} has shape {list(bias.shape)}, but {weight!r} needs {list(weight.shape[:-1])}."
        )


class PackedModule(torch.nn.Module):
    """A matrix [out_features, in_features], or a stack of them, with a bias and the scales of its input."""

    weight_packed: torch.Tensor
    weight_scale: torch.Tensor
    weight_scale_2: torch.Tensor | None
    input_scale: torch.Tensor | None
    """The global scale of quantised NVFP4 activations. Without one, it is computed at every call."""
    pre_quant_scale: torch.Tensor | None
    """AWQ's factor for each input feature, by which `x` is multiplied first."""
    bias: torch.nn.Parameter | None
    a_format: str | None = None
    _may_share_memory = False
    _dtype = torch.float32
    """The dtype that a plain weight would have, which a bias shows too."""
    _is_transposed = False
    """Whether the module stands in for one whose weight is [in_features, out_features]."""
    _view: tuple[BlockScaled, WeightView] | None = None
    _stand_in: Any = None
    """The `weight` while transformers loads a model: a tensor on the meta device."""

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        format: str,
        rounding: Rounding,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.format, self._rounding = read_weight_format(format), rounding
        self.out_features, self.in_features = rows, k = shape[-2:]
        block = BLOCK_FORMATS[self.format].k_multiple
        if k % block or min(shape) < 0:
            raise OperandError(
                f"A {self.format} layer cannot have in_features={k}, out_features={rows}: "
                f"neither may be negative, and in_features must be a multiple of {block}."
            )
        for name in BUFFERS:
            self.register_buffer(name, None, persistent=False)
        self._hold(packed.zeros(shape, self.format, device))
        zeros = torch.zeros(shape[:-1], dtype=dtype, device=device)
        self._dtype = zeros.dtype
        self.register_parameter("bias", torch.nn.Parameter(zeros, requires_grad=False) if bias else None)

    @property
    def _rounding(self) -> Rounding:
        return Rounding(self.quantize_a, self.a_format)

    @_rounding.setter
    def _rounding(self, rounding: Rounding) -> None:
        self.quantize_a, self.a_format = rounding

    @property
    def _a_global_scale(self) -> torch.Tensor | None:
        return self.input_scale if self.quantize_a and self.a_format in (None, "nvfp4") else None

    def _take(
        self, weight: BlockScaled, bias: torch.Tensor | None, input_scale: Any, pre_quant_scale: Any
    ) -> None:
        """Gives a module that was made on the meta device copies of these."""
        scales = self._read_scales(weight, self._rounding, input_scale, pre_quant_scale)
        self._adopt(weight, *scales, weight.device, self._rounding)
        if bias is not None:
            self.bias = torch.nn.Parameter(packed.own(bias, weight.device), requires_grad=False)

    def _read_scales(
        self, weight: BlockScaled, rounding: Rounding, input_scale: Any, pre_quant_scale: Any
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return (
            read_input_scale(input_scale, weight.format, rounding.result(weight.format) == "nvfp4"),
            read_pre_quant_scale(pre_quant_scale, self.in_features),
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_view"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "pre_quant_scale" not in self._buffers:
            # The first version's layers could share tensors. They cannot be copied yet: torch's older
            # file format fills them only after unpickling.
            self.register_buffer("pre_quant_scale", None, persistent=False)
            self._may_share_memory = True

    def _adopt(
        self,
        weight: BlockScaled,
        input_scale: torch.Tensor | None,
        pre_quant_scale: torch.Tensor | None,
        device: torch.device,
        rounding: Rounding,
    ) -> None:
        """Replaces the buffers with copies of these."""
        self.format, self._rounding = weight.format, rounding
        self._hold(packed.copied(weight, device))
        self.input_scale, self.pre_quant_scale = (
            None if scale is None else packed.own(scale, device) for scale in (input_scale, pre_quant_scale)
        )
        if self._may_share_memory and self.bias is not None:
            self.bias.data = self.bias.data.clone()
        self._may_share_memory = False

    def _hold(self, weight: BlockScaled) -> None:
        """Makes `weight` the module's; on a GPU, in the layouts that its products read fastest."""
        if weight.device.type == "cuda":
            weight = packed.in_layouts(weight, *self._gpu_layouts())
        self.weight_packed, self.weight_scale = weight.data, weight.scales
        factor = torch.as_tensor(weight.global_scale, dtype=torch.float32, device=weight.device)
        self.weight_scale_2 = factor if self.format == "nvfp4" else None
        self._data_layout, self._scale_layout = weight.data_layout, weight.scale_layout
        self._weight, self._view = self._wrap_buffers(), None

    def _gpu_layouts(self) -> tuple[str, str]:
        return prepared_layouts(self.format, self.in_features, self._rounding.result(self.format))

    def _workloads(self, max_tokens: int) -> list[dict[str, Any]]:
        """What any product with these weights has on a GPU. One in float32 may yet be cast to either half."""
        is_on_gpu = self.weight_packed.is_cuda
        data_layout, scale_layout = (
            (self._data_layout, self._scale_layout) if is_on_gpu else self._gpu_layouts()
        )
        workload = {
            "b": self.format,
            "b_layout": data_layout,
            "b_scale_layout": scale_layout,
            "quantize_a": self.quantize_a or None,
            "a_format": self.a_format,
            "m": range(1, max_tokens + 1),
            "k": self.in_features,
        }
        dtype = self._dtype if self.bias is None else self.bias.dtype
        return [
            workload | {"a": half} for half in ([dtype] if dtype in _HALVES else _HALVES) if self.out_features
        ]

    def _bias_for(self, x: torch.Tensor) -> torch.Tensor | None:
        bias = self.bias
        return bias if bias is None or bias.dtype == x.dtype else bias.to(x.dtype)

    def _wrap_buffers(self) -> BlockScaled:
        return BlockScaled(
            self.weight_packed,
            self.weight_scale,
            self.format,
            scale_layout=self._scale_layout,
            data_layout=self._data_layout,
            global_scale=self.weight_scale_2,
        )

    @property
    def weight(self) -> WeightView:
        """The weights, as a `BlockScaled` view of the module's buffers that torch reads by decoding it."""
        if self._stand_in is not None:
            stand_in: WeightView = self._stand_in
            return stand_in
        held, factors = self._held(), self.pre_quant_scale
        dtype = self._dtype if self.bias is None else self.bias.dtype
        if torch.compiler.is_compiling():
            return WeightView(held, dtype, factors, self._is_transposed)
        source, view = self._view or (None, None)
        if view is None or source is not held or view.dtype != dtype or view._pre_quant_scale is not factors:
            view = WeightView(held, dtype, factors, self._is_transposed)
            self._view = held, view
        return view

    def _held(self) -> BlockScaled:
        # A traced graph must read the buffers themselves, or CUDA graphs would copy them at every replay.
        if torch.compiler.is_compiling():
            return self._wrap_buffers()
        if self._may_share_memory:
            self._adopt(
                self._wrap_buffers(), self.input_scale, None, self.weight_packed.device, self._rounding
            )
        weight, buffers = self._weight, self._buffers
        (data, scales, held_factor), factor = weight.held, buffers["weight_scale_2"]
        if (
            data is not buffers["weight_packed"]
            or scales is not buffers["weight_scale"]
            or (factor is not None and held_factor is not factor)
        ):
            weight = self._weight = self._wrap_buffers()
        return weight

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}, quantize_a={self.quantize_a}"
        ) + (f", a_format={self.a_format}" if self.a_format else "")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        buffers, factor = [self._buffers[name] for name in BUFFERS], self.weight_scale_2

        def keeping_packed_dtypes(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            if tensor is factor and tensor.is_meta:
                # to_empty leaves any bits in it, and a global scale must be finite.
                return torch.ones_like(result, dtype=tensor.dtype)
            is_cast = result.dtype != tensor.dtype and any(tensor is buffer for buffer in buffers)
            return tensor.to(result.device) if is_cast else result

        self._dtype = fn(self.weight_packed.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(keeping_packed_dtypes, recurse)  # type: ignore[no-untyped-call]
        self._hold(self._wrap_buffers())
        return self
