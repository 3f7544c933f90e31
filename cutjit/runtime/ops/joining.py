"""`cat` and `stack`: they move codes and scales, and round nothing."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, FLOAT_SCALED_FORMATS
from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.tensors import fp8_torch, global_scales, layouts, relayout
from cutjit.runtime.tensors.global_scales import GlobalScale


class _Piece(NamedTuple):
    """A part with row-major scales, and a global scale that has a dimension for each of the data's but K."""

    data: torch.Tensor
    scales: torch.Tensor
    factor: torch.Tensor

    def unsqueeze(self, axis: int) -> "_Piece":
        return _Piece(*(each.unsqueeze(axis) for each in self))


def _read_parts(name: str, parts: Any) -> list[BlockScaled]:
    if isinstance(parts, BlockScaled | torch.Tensor) or not isinstance(parts, Iterable):
        raise OperandError(f"{name} takes a list of BlockScaled, not one {type(parts).__name__}.")
    listed = list(parts)
    if not listed:
        raise OperandError(f"{name} needs at least one part.")
    for number, part in enumerate(listed):
        if not isinstance(part, BlockScaled):
            raise OperandError(
                f"Part {number} is a {type(part).__name__}, but {name} takes only BlockScaled. Quantise it, "
                f"or use torch.{name} for plain tensors."
            )
        if part.device != listed[0].device:
            raise OperandError(
                f"Part {number} is on {part.device} and part 0 on {listed[0].device}. Use one device."
            )
        if part.format != listed[0].format and not {part.format, listed[0].format} <= {*FLOAT_SCALED_FORMATS}:
            raise OperandError(
                f"Part {number} has format={part.format} and part 0 has {listed[0].format}. "
                "Quantise them alike."
            )
    return listed


def _read_axis(dim: Any, ndim: int) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__") or not -ndim <= dim < ndim:
        raise OperandError(f"dim={quoted(dim)} is not a whole number from {-ndim} to {ndim - 1}.")
    return operator.index(dim) % ndim


def _check_shapes(parts: Sequence[BlockScaled], free_axis: int | None) -> None:
    for number, part in enumerate(parts):
        extents = enumerate(zip(part.shape, parts[0].shape, strict=False))
        if part.ndim != parts[0].ndim or any(own != first for i, (own, first) in extents if i != free_axis):
            rule = "be equal" if free_axis is None else f"differ only in dimension {free_axis}"
            raise OperandError(
                f"Part {number} has shape {list(part.shape)} and part 0 has {list(parts[0].shape)}, but "
                f"they must {rule}."
            )


def _piece(part: BlockScaled, data_layout: str) -> _Piece:
    plain = relayout.with_torch(part.parts, part.format, data_layout, "row_major")
    factor = part.global_scale
    if not isinstance(factor, torch.Tensor):
        factor = torch.full((), factor, dtype=torch.float32, device=part.device)
    return _Piece(plain.data, plain.scales, global_scales.distinct(factor.expand(part.shape[:-1])))


def _are_equal(tensors: Sequence[torch.Tensor]) -> bool | None:
    """`None` if their values cannot be read now."""
    first = tensors[0]
    if torch.compiler.is_compiling() or first.is_meta:
        return None
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return all(bool((each == first).all()) for each in tensors[1:])


def _global_scale(parts: Sequence[BlockScaled], pieces: Sequence[_Piece], axis: int) -> GlobalScale:
    first = parts[0].global_scale
    if all(isinstance(each := part.global_scale, float) and each == first for part in parts):
        return first
    factors, ndim = [piece.factor for piece in pieces], pieces[0].data.ndim
    if axis == ndim - 1:
        if not (factors[0].is_meta or _are_equal(factors)):
            raise OperandError(
                "Parts that are joined along K must have the same global scale, as a row has only one, and "
                "it is compared outside graphs. Quantise them with one global_scale, or multiply by each "
                "and add the results."
            )
        return factors[0].clone()
    # Kernels write their results faster if a matrix has one global scale than if each of its rows has.
    if axis == ndim - 2 and all(factor.shape[axis] == 1 for factor in factors) and _are_equal(factors):
        return factors[0].clone()
    extents = [max(factor.shape[i] for factor in factors) for i in range(ndim - 1)]
    return torch.cat(
        [
            piece.factor.expand(*extents[:axis], piece.data.shape[axis], *extents[axis + 1 :])
            for piece in pieces
        ],
        axis,
    )


def _joined_fp8(parts: Sequence[BlockScaled], axis: int, is_new_axis: bool) -> BlockScaled:
    """Parts whose blocks do not line up, or whose formats differ, have the same values in fp8_1x128."""
    is_along_k = not is_new_axis and axis == parts[0].ndim - 1
    if is_along_k:  # An empty row of fp8_rowwise has a scale, which belongs to no element.
        parts = [part for part in parts if part.shape[-1]] or parts[:1]
    data = (torch.stack if is_new_axis else torch.cat)([part.data for part in parts], axis).contiguous()
    format, scales = parts[0].format, [part.scales for part in parts]
    is_one_format = all(part.format == format for part in parts)
    extents = [1] if is_new_axis else [part.shape[axis] for part in parts[:-1]]
    if is_along_k and is_one_format and format == "fp8_rowwise" and _are_equal(scales):
        return BlockScaled(data, scales[0].clone(), format)
    block = (1, BLOCK_FORMATS[format].block_rows, BLOCK_FORMATS[format].block)[axis - data.ndim]
    if not is_one_format or any(extent % block for extent in extents):
        format, scales = "fp8_1x128", [fp8_torch.as_1x128(p.scales, p.format, p.shape) for p in parts]
    for number, k in enumerate(extents if is_along_k else ()):
        if k % BLOCK_FORMATS[format].block:
            raise OperandError(
                f"Part {number} has K={k}, so that a block of 128 would need two scales. Along K, all parts "
                "but the last must have a multiple of 128, or be fp8_rowwise with the same scales."
            )
    return BlockScaled(data, (torch.stack if is_new_axis else torch.cat)(scales, axis).contiguous(), format)


def _joined(parts: Sequence[BlockScaled], axis: int, is_new_axis: bool) -> BlockScaled:
    first = parts[0]
    if first.format in FLOAT_SCALED_FORMATS:
        return _joined_fp8(parts, axis, is_new_axis)
    # Rows in aiter's layout are interleaved, so that only whole matrices can follow each other as they are.
    is_direct = all(part.data_layout == first.data_layout for part in parts) and (
        first.data_layout != "aiter" or axis == 0
    )
    joined_layout = first.data_layout if is_direct else "row_major"
    pieces = [_piece(part, joined_layout) for part in parts]
    if is_new_axis:
        pieces = [piece.unsqueeze(axis) for piece in pieces]
    factor = _global_scale(parts, pieces, axis)
    data, scales = (torch.cat([piece[i] for piece in pieces], axis).contiguous() for i in range(2))
    fits = layouts.fills_tiles(first.data_layout, layouts.value_shape(first.format, data))
    stored = relayout.with_torch(
        relayout.Parts(data, scales, joined_layout, "row_major"),
        first.format,
        first.data_layout if fits else "row_major",
        first.scale_layout,
    )
    return BlockScaled(
        stored.data,
        stored.scales,
        first.format,
        scale_layout=stored.scale_layout,
        data_layout=stored.data_layout,
        global_scale=factor,
    )


def cat(parts: Iterable[BlockScaled], dim: int = 0) -> BlockScaled:
    """Joins parts of one format along a dimension that they have, with no change to any value.

    The result has memory of its own, and the first part's layouts where its shape allows. Each row keeps its
    global scale. Raises `OperandError` if the parts do not fit, or if a row would need two global scales.
    """
    listed = _read_parts("cat", parts)
    axis = _read_axis(dim, listed[0].ndim)
    _check_shapes(listed, axis)
    return _joined(listed, axis, is_new_axis=False)


def stack(parts: Iterable[BlockScaled], dim: int = 0) -> BlockScaled:
    """Joins vectors into a matrix, or matrices into a stack, along a new dimension. Otherwise like `cat`."""
    listed = _read_parts("stack", parts)
    _check_shapes(listed, None)
    if (ndim := listed[0].ndim) == 3:
        raise OperandError(
            "The parts are stacks already, and a BlockScaled has at most 3 dimensions. Use cat."
        )
    if (axis := _read_axis(dim, ndim + 1)) == ndim:
        raise OperandError(f"dim={dim} would come after K, which must stay last. Stack along dim=0.")
    return _joined(listed, axis, is_new_axis=True)
