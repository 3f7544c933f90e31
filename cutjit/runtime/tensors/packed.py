"""Checks packed data and scales against each other, and views them as bytes in their usual shapes."""

from typing import Any

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, WHOLE_ROW
from cutjit.errors import OperandError
from cutjit.runtime.tensors import global_scales, layouts

DATA_DTYPES = {name: getattr(torch, format.element_dtype) for name, format in BLOCK_FORMATS.items()}
SCALE_DTYPES = {name: getattr(torch, format.scale_dtype) for name, format in BLOCK_FORMATS.items()}


def as_bytes(name: str, tensor: Any, format: str, native: torch.dtype) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise OperandError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype == torch.uint8:
        return tensor
    if tensor.dtype != native:
        raise OperandError(f"{format} {name} must be torch.uint8 or {native}, not {tensor.dtype}.")
    return tensor.detach().view(torch.uint8)


def _float_scales(scales: Any, format: str, shape: tuple[int, ...]) -> torch.Tensor:
    if not isinstance(scales, torch.Tensor) or scales.dtype != torch.float32:
        found = scales.dtype if isinstance(scales, torch.Tensor) else type(scales).__name__
        raise OperandError(f"{format} scales must be a torch.float32 tensor, not {found}. Convert them.")
    if BLOCK_FORMATS[format].block != WHOLE_ROW:
        return scales.detach() if scales.requires_grad else scales
    by_row = global_scales.shaped(scales, shape[:-1], "scales")
    assert isinstance(by_row, torch.Tensor)
    return by_row.expand(shape[:-1]).unsqueeze(-1)


def _check_k_contiguous(name: str, tensor: torch.Tensor) -> None:
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel() > 0:
        raise OperandError(
            f"{name} has stride {tensor.stride(-1)} along K, its last dimension, and needs stride 1. "
            "Permute it so that K comes last, or pass a contiguous copy."
        )


def _check_dense_batches(name: str, tensor: torch.Tensor, layout: str, is_batched: bool) -> None:
    if tensor.numel() > 0 and not (tensor[0] if is_batched else tensor).is_contiguous():
        raise OperandError(
            f"{name} in the {layout} layout must be contiguous within each matrix, but shape "
            f"{list(tensor.shape)} has strides {list(tensor.stride())}. Pass the buffer in its stored order."
        )


def shaped_scales(given: Any, format: str, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    layouts.check_scale_layout(layout, format)
    if has_floats := BLOCK_FORMATS[format].has_float_scales:
        scales = _float_scales(given, format, shape)
    else:
        scales = as_bytes("scales", given, format, SCALE_DTYPES[format])
    wanted = layouts.scale_shape(format, shape, layout)
    if layout == "row_major":
        if tuple(scales.shape) != wanted:
            raise OperandError(
                f"scales has shape {list(scales.shape)}, but {format} values of shape {list(shape)} need "
                f"row_major scales of shape {list(wanted)}."
                + " For swizzled scales, name their scale_layout."
                * (not has_floats)
            )
        _check_k_contiguous("scales", scales)
        return scales
    batch = shape[0] if len(shape) == 3 else 1
    if scales.numel() != batch * wanted[-2] * wanted[-1]:
        raise OperandError(
            f"scales has shape {list(scales.shape)}, but {format} values of shape {list(shape)} need "
            f"{batch * wanted[-2] * wanted[-1]} scales in the {layout} layout: {list(wanted)} with padding."
        )
    if layout == "128x4" and tuple(scales.shape) == (32, 4, wanted[-2] // 128, 4, wanted[-1] // 4, batch):
        scales = scales.permute(5, 2, 4, 0, 1, 3)
    _check_dense_batches("scales", scales, layout, len(shape) == 3 and scales.shape[0] == batch)
    return scales if tuple(scales.shape) == wanted else scales.view(wanted)


def check_data(data: torch.Tensor, format: str, layout: str) -> None:
    if not 1 <= data.ndim <= 3:
        raise OperandError(f"data has shape {list(data.shape)}; it must have 1 to 3 dimensions, K last.")
    shape, block = layouts.value_shape(format, data), BLOCK_FORMATS[format].k_multiple
    if shape[-1] % block:
        raise OperandError(
            f"data of shape {list(data.shape)} holds K={shape[-1]}, but {format} needs a multiple of "
            f"{block}. K must be the last dimension."
        )
    _check_k_contiguous("data", data)
    layouts.check_data_layout(layout, format, shape)
    if layout == "aiter":
        _check_dense_batches("data", data, layout, data.ndim == 3)
