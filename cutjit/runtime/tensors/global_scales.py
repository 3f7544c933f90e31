"""NVFP4's global scale: the forms that it may take, and the values."""

import numbers
from typing import Any

import torch

from cutjit.codegen import spelling
from cutjit.errors import OperandError

GlobalScale = float | torch.Tensor

FP32_LEAST, FP32_MAX = 2.0**-149, torch.finfo(torch.float32).max


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether its values can be read at once. Those of a traced tensor cannot."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    )


def read(value: Any, device: torch.device) -> GlobalScale:
    """A float, or a float32 tensor on `device`, which is `value` if it can be."""
    is_number = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if is_number:
        if value == 0 or FP32_LEAST <= abs(value) <= FP32_MAX:
            return float(value)
        if 0 < abs(value) < FP32_LEAST:
            raise OperandError(f"global_scale={value} is 0 in float32; its magnitude must be positive there.")
    elif isinstance(value, torch.Tensor):
        if not value.is_floating_point():
            raise OperandError(f"global_scale is a {value.dtype} tensor; give a float32 one.")
        if is_on_host(value) and not (is_finite := value.detach().float().isfinite()).all():
            raise OperandError(
                f"global_scale holds {float(value.detach()[~is_finite][0])}, but must be finite in float32."
            )
        is_ready = value.dtype == torch.float32 and value.device == device
        return value if is_ready else value.detach().to(device, torch.float32)
    raise OperandError(
        f"global_scale={spelling.quoted(value)} is neither a tensor nor a finite float32 number."
    )


def shaped(value: GlobalScale, leading: tuple[int, ...], name: str = "global_scale") -> GlobalScale:
    """The same memory, shaped to broadcast against `leading`: (rows) or (groups, rows)."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.requires_grad:
        value = value.detach()
    if value.ndim == 0:
        return value
    if value.numel() == 1:
        return value.reshape(())
    if value.ndim == len(leading) + 1 and value.shape[-1] == 1:
        value = value.squeeze(-1)
    if len(leading) == 2 and value.ndim == 1 and value.shape[0] == leading[0]:
        if leading[0] == leading[1]:
            raise OperandError(
                f"{name} of shape [{leading[0]}] could be one per group or one per row. "
                f"Reshape it to [{leading[0]}, 1] for groups or [1, {leading[0]}] for rows."
            )
        return value.unsqueeze(1)
    pairs = zip(reversed(value.shape), reversed(leading), strict=False)
    if value.ndim > len(leading) or any(given != 1 and given != extent for given, extent in pairs):
        raise OperandError(
            f"{name} has shape {list(value.shape)}, which does not fit rows of shape {list(leading)}. "
            "Give one number, one per row, one per group, or [groups, rows]."
        )
    return value


def distinct(scales: torch.Tensor) -> torch.Tensor:
    """A view without the repeats of dimensions that were expanded."""
    return (
        scales[tuple(slice(None if stride else 1) for stride in scales.stride())] if scales.ndim else scales
    )


def refuse(format: str, value: Any) -> None:
    """Raises `OperandError` for a global scale other than 1, which only NVFP4 has."""
    if value is not None and not (isinstance(value, int | float) and value == 1):
        raise OperandError(f"{format} has no global scale; leave global_scale out, or use nvfp4.")


def strides(global_scale: GlobalScale) -> tuple[int, int]:
    """The row and batch strides, in bytes, of what `shaped` returns."""
    if not isinstance(global_scale, torch.Tensor):
        return 0, 0
    axes = zip(global_scale.shape, global_scale.stride(), strict=True)
    *_, batch, row = 0, 0, *(4 * stride if extent > 1 else 0 for extent, stride in axes)
    return row, batch
