"""What a layer does to its input before the product: rounding it, and scaling it."""

import numbers
from typing import Any, NamedTuple

import torch

from cutjit.codegen import spelling
from cutjit.codegen.formats import FP4_FORMATS, suited_to
from cutjit.errors import OperandError
from cutjit.nn import packed


class Rounding(NamedTuple):
    """The keywords that say whether, and to what, activations are quantised."""

    quantize_a: bool = False
    a_format: str | None = None

    @staticmethod
    def read(quantize_a: bool, a_format: Any) -> "Rounding":
        if a_format is None:
            return Rounding(quantize_a)
        return Rounding(True, spelling.block_format("a_format", a_format))

    def in_model(self, format: str) -> "Rounding":
        """For a layer with such weights: a model's `a_format` is for its FP4 layers."""
        return self if format in FP4_FORMATS else Rounding(self.quantize_a)

    def result(self, format: str) -> str | None:
        """What activations become beside such weights, unless they stay as they are."""
        return self.a_format or (suited_to(format) if self.quantize_a else None)


def for_product(x: torch.Tensor, features: int, name: str) -> torch.Tensor:
    """`x` as autocast would have it. Raises `OperandError` unless a layer of this width can take it."""
    if x.ndim == 0 or x.shape[-1] != features:
        raise OperandError(f"x has shape {list(x.shape)}, but {name} is {features}.")
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
    if device_type == "cuda" and x.dtype != torch.bfloat16 and x.dtype != torch.float16:
        raise OperandError(
            f"A cutjit layer takes bfloat16 or float16 activations on a GPU, not {x.dtype}. Cast the "
            "model with .bfloat16(), which leaves its packed weights alone, or use torch.autocast."
        )
    return x


def read_input_scale(value: Any, format: str, is_used: bool) -> torch.Tensor | None:
    if value is None:
        return None
    if not isinstance(value, torch.Tensor | numbers.Real):
        raise OperandError(f"input_scale must be a number or a tensor, not {type(value).__name__}.")
    if isinstance(value, torch.Tensor) and not packed.is_float(value):
        raise OperandError(f"input_scale is a {value.dtype} tensor; give a float32 one.")
    scale = (value if isinstance(value, torch.Tensor) else torch.tensor(value)).detach().float()
    if format != "nvfp4" or scale.numel() != 1:
        raise OperandError(
            f"input_scale is one number, for nvfp4 only; this {format} layer got {scale.numel()}."
        )
    # An uncalibrated checkpoint may hold anything here, which does no harm while it is unused.
    if is_used and not scale.is_meta and not 0 < scale.item() < torch.inf:
        raise OperandError(
            f"input_scale={scale.item()} must be positive and finite; leave it out to compute one."
        )
    return scale.reshape(())


def read_pre_quant_scale(value: Any, in_features: int) -> torch.Tensor | None:
    if value is None:
        return None
    if not isinstance(value, torch.Tensor) or not packed.is_float(value):
        raise OperandError("pre_quant_scale must be a floating-point tensor.")
    if value.shape[-1:] != (in_features,) or value.numel() != in_features:
        raise OperandError(f"pre_quant_scale has shape {list(value.shape)}, but needs [{in_features}].")
    scale = value.detach().float().flatten()
    if not scale.is_meta and not scale.isfinite().all():
        raise OperandError("pre_quant_scale holds an infinity or a NaN. Calibrate the layer again.")
    return scale
