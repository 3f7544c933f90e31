"""`quantize` and `prepare`."""

import torch

from cutjit.codegen import spelling
from cutjit.codegen.formats import BLOCK_FORMATS, FP4_FORMATS
from cutjit.errors import OperandError
from cutjit.runtime import layouts, quantize_torch
from cutjit.runtime.block_scaled import (
    BlockScaled,
    GlobalScale,
    read_format,
    read_global_scale,
    read_scale_layout,
    refuse_global_scale,
)

global_scale_of = quantize_torch.global_scale_of


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    scale_layout: str | None = None,
    global_scale: GlobalScale | None = None,
    scale_rounding: str | None = None,
    out: BlockScaled | None = None,
) -> BlockScaled:
    """Quantises `x` in blocks along its last dimension."""
    format = read_format(format)
    layout = read_scale_layout(scale_layout or (out.scale_layout if out is not None else "row_major"))
    if x.shape[-1] % BLOCK_FORMATS[format].block:
        raise OperandError(f"K={x.shape[-1]} is not a multiple of {BLOCK_FORMATS[format].block}.")
    factor: GlobalScale = 1.0
    if format != "nvfp4":
        refuse_global_scale(format, global_scale)
    elif global_scale is None:
        factor = global_scale_of(x.detach())
    else:
        factor = read_global_scale(global_scale, x.shape[:-1], x.device)
    rounding = spelling.scale_rounding("scale_rounding", scale_rounding or "even")
    data, scales = quantize_torch.encode(x.detach(), format, factor, rounding)
    scales = layouts.scales_to(layout, scales)
    if out is not None:
        data, scales = out.data.copy_(data), out.scales.copy_(scales)
    return BlockScaled(data, scales, format, scale_layout=layout, global_scale=factor)


def prepare(weights: BlockScaled) -> BlockScaled:
    """The same weights in the layouts that run fastest with 16-bit activations. Nothing is lost."""
    if not isinstance(weights, BlockScaled):
        raise OperandError(f"prepare takes a BlockScaled, not {type(weights).__name__}; quantize it first.")
    can_shuffle = (
        weights.format in FP4_FORMATS and weights.shape[-1] % layouts.DATA_MULTIPLES["prepared"][1] == 0
    )
    return weights.with_layout(scale_layout="128x4", data_layout="prepared" if can_shuffle else "row_major")
