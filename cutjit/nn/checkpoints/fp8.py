"""Tells an fp8 weight's format from the shape of its scales, which each tool arranges in its own way."""

from collections.abc import Collection

import torch

from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.tensors import layouts

FORMATS = ("fp8_128x128", "fp8_rowwise", "fp8_1x128")
"""Where scales fit several of them, the values are the same in each, and the first is taken."""


def _rowwise(data: torch.Tensor, scales: torch.Tensor) -> BlockScaled | None:
    *stack, rows, k = data.shape
    if scales.numel() == 1:
        return BlockScaled(data, scales.reshape(()), "fp8_rowwise")
    if stack and scales.shape[0] == scales.numel() == stack[0]:
        return BlockScaled(data, scales.reshape(-1, 1), "fp8_rowwise")
    if scales.shape in ((*stack, rows), (*stack, rows, 1)):
        return BlockScaled(data, scales.reshape(*stack, rows), "fp8_rowwise")
    if stack and scales.shape in ((*stack, k), (*stack, 1, k)):  # Experts that have K first.
        return BlockScaled(data.mT.contiguous(), scales.reshape(*stack, k), "fp8_rowwise")
    return None


def weight_of(data: torch.Tensor, scales: torch.Tensor, formats: Collection[str]) -> BlockScaled:
    """Raises `OperandError` unless the scales fit one of these formats."""
    shape, scales = list(scales.shape), scales.float()
    if data.ndim == 2 and scales.ndim == 4 and shape[1] == shape[3] == 1:  # ModelOpt's blocks.
        scales = scales[:, 0, :, 0]
    for format in (format for format in FORMATS if format in formats):
        if format == "fp8_rowwise":
            if (weight := _rowwise(data, scales)) is not None:
                return weight
            continue
        wanted = torch.Size(layouts.scale_shape(format, data.shape, "row_major"))
        if scales.shape == wanted or (scales.numel() == wanted.numel() == 1 and len(formats) == 1):
            return BlockScaled(data, scales.reshape(wanted), format)
    raise OperandError(
        f"its elements have shape {list(data.shape)} and its scales {shape}, which is not "
        f"{' or '.join(sorted(formats))}."
    )


def transposed(weight: BlockScaled) -> BlockScaled:
    """A stack with its rows and columns swapped. Raises `OperandError` if a row would need several scales."""
    data, scales = weight.data.mT.contiguous(), weight.scales
    if weight.format == "fp8_128x128":
        return BlockScaled(data, scales.mT.contiguous(), weight.format)
    if weight.format != "fp8_rowwise" or scales.stride(1):
        raise OperandError("it has K first, and a scale for each input feature, which no format can hold.")
    return BlockScaled(data, scales[:, 0], weight.format)
