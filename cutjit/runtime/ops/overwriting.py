"""Writing to a `BlockScaled`: a write changes exactly its values, or is refused before anything changes."""

from typing import Any

import torch

from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.launch.overlap import Footprint
from cutjit.runtime.launch.plans import note_writes
from cutjit.runtime.tensors import layouts
from cutjit.runtime.tensors.global_scales import GlobalScale, distinct

_RUN_ELEMENTS = 16
"""What one thread of a kernel stores."""


def _check_global_scale(out: BlockScaled, factor: GlobalScale | None) -> None:
    held = out.global_scale
    if not isinstance(held, torch.Tensor):
        if isinstance(factor, torch.Tensor) or factor != held:
            raise OperandError(
                f"The global scale of out is the number {held}, which cannot be overwritten. Pass "
                f"global_scale={held}, or make out with a float32 tensor as its global scale."
            )
    elif out.shares_global_scale and factor is not held:
        raise OperandError(
            "out is a slice whose global scale also serves other values, which a new one would rescale. Pass "
            "global_scale=out.global_scale, or give the whole one global scale for each row or group."
        )
    elif factor is None and held.ndim:
        raise OperandError("out has several global scales, but only one is computed; pass global_scale.")
    elif isinstance(factor, torch.Tensor) and factor is not held:
        room = distinct(held)
        if torch.broadcast_tensors(room, factor)[0].shape != room.shape:  # type: ignore[no-untyped-call]
            raise OperandError(
                f"global_scale has shape {list(factor.shape)}, but out has room for {list(room.shape)}."
            )


def check(
    out: Any,
    like: Any,
    format: str,
    layout: str,
    data_layout: str,
    factor: GlobalScale | None,
) -> None:
    """Raises `OperandError` unless `out` suits the shape and device of `like`, and `factor` if given."""
    if not isinstance(out, BlockScaled):
        raise OperandError(f"out must be a BlockScaled, not {type(out).__name__}.")
    if out.is_copy:
        raise OperandError(
            "out is a slice that cuts through tiles or blocks of rows, and so a copy: a write to it "
            "would not reach the whole. Slice at whole tiles of rows, or keep the whole row_major."
        )
    if out.shares_scales:
        raise OperandError(
            "out is a slice whose scales also serve other values, which new ones would rescale. Slice it "
            "between blocks, each of which has a scale of its own."
        )
    wanted = (format, like.shape, layout, data_layout, like.device)
    if (out.format, out.shape, out.scale_layout, out.data_layout, out.device) != wanted:
        raise OperandError(
            f"out is {out!r}, but the result is {format} of shape {list(like.shape)} with {layout} scales "
            f"and {data_layout} data, on {like.device}."
        )
    for name, part in zip(("out.data", "out.scales"), out.checked(), strict=False):
        assert isinstance(part, torch.Tensor)
        if not (torch.compiler.is_compiling() or part.is_contiguous()):
            Footprint.of(name, part).check_writable()
    _check_global_scale(out, factor)


def suits_a_kernel(out: BlockScaled, x: torch.Tensor) -> bool:
    """Whether a kernel that reads `x` can write straight to `out`, padding and all."""
    data, scales, factor = out.held
    run_bytes = _RUN_ELEMENTS * BLOCK_FORMATS[out.format].element_bits // 8
    row_bytes, batch_bytes = layouts.byte_strides(data)
    if out.shares_scale_padding or (data.data_ptr() | row_bytes | batch_bytes) % run_bytes:
        return False
    source = x.untyped_storage()
    return not any(
        isinstance(part, torch.Tensor) and part.untyped_storage() is source for part in (data, scales, factor)
    )


def _set_global_scale(out: BlockScaled, factor: GlobalScale | None) -> None:
    held = out.global_scale
    if isinstance(held, torch.Tensor) and factor is not None and factor is not held:
        distinct(held).copy_(factor) if isinstance(factor, torch.Tensor) else distinct(held).fill_(factor)


def begin(out: BlockScaled, factor: GlobalScale | None) -> None:
    """What a kernel that is about to write `out` leaves undone."""
    _set_global_scale(out, factor)
    written = out.held if factor is None else out.held[:2]
    note_writes([part for part in written if isinstance(part, torch.Tensor)])


def copy_into(out: BlockScaled, result: BlockScaled) -> BlockScaled:
    """Gives `out`, which has passed `check`, the values of `result`."""
    scales = result.scales
    if out.shares_scale_padding:
        rows, columns = out.shape[-2], scales.shape[-1]
        is_own = layouts.scales_to(out.scale_layout, scales.new_ones((rows, columns))).bool()
        scales = torch.where(is_own, scales, out.scales)
    _set_global_scale(out, result.global_scale)
    out.data.copy_(result.data)
    out.scales.copy_(scales)
    return out
