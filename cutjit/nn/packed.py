"""What layers and loaders do with quantised weights: make, check, copy, gather and overwrite them.

This happens once for a weight, so torch does it: loading and saving then need no kernel to be built.
"""

from collections.abc import Iterable, Sequence

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, FLOAT_SCALED_FORMATS
from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.tensors import fp8_torch, layouts, quantize_torch, relayout

_NAN_SCALES = {"nvfp4": 0x7F, "mxfp4": 0xFF}
_E4M3_MAGNITUDE = 0x7F
_E2M1_SIGNS = 0x88
_E2M1_MAGNITUDES = 0x77
_ROW_PADDING = 16
_DEFAULT_POOL = (0, 0)


def is_float(tensor: torch.Tensor) -> bool:
    """Whether each element is one floating-point number."""
    return tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2


def zeros(shape: tuple[int, ...], format: str, device: torch.device | str | int | None) -> BlockScaled:
    parts = layouts.empty_parts(format, shape, "row_major", torch.empty(0, device=device).device)
    return BlockScaled(parts[0].zero_(), parts[1].zero_(), format)


def quantized(matrix: torch.Tensor, format: str) -> BlockScaled:
    """What `quantize` gives."""
    if matrix.is_meta:
        return zeros(matrix.shape, format, matrix.device)
    matrix = matrix.detach()
    factor = quantize_torch.global_scale_of(matrix) if BLOCK_FORMATS[format].has_global_scale else 1.0
    return BlockScaled(*quantize_torch.encode(matrix, format, factor, None), format, global_scale=factor)


def in_layouts(weight: BlockScaled, data_layout: str, scale_layout: str) -> BlockScaled:
    """What keeps its layout is shared with `weight`."""
    return weight.with_parts(relayout.with_torch(weight.parts, weight.format, data_layout, scale_layout))


def own(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A dense copy, which shares no memory with anything."""
    return tensor.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def copied(weight: BlockScaled, device: torch.device) -> BlockScaled:
    """The same weight, in the same layouts, in memory of its own."""
    factor = weight.global_scale
    return BlockScaled(
        own(weight.data, device),
        own(weight.scales, device),
        weight.format,
        scale_layout=weight.scale_layout,
        data_layout=weight.data_layout,
        global_scale=own(factor, device) if isinstance(factor, torch.Tensor) else factor,
    )


def tensors(weight: BlockScaled) -> list[torch.Tensor]:
    return [part for part in (weight.data, weight.scales, weight.global_scale) if torch.is_tensor(part)]


def _row_factors(weight: BlockScaled) -> torch.Tensor:
    factor = torch.as_tensor(weight.global_scale, dtype=torch.float32, device=weight.device)
    return factor.expand(weight.shape[:-1])


def _scale_rows(weights: Sequence[BlockScaled], rows: torch.Tensor) -> tuple[torch.Tensor, str]:
    """The numbers of the scales' rows that go with these rows of data, and the format that they make."""
    format, places, count = weights[0].format, [], 0
    if (height := BLOCK_FORMATS[format].block_rows) == 1:
        return rows, format
    for weight in weights:
        extents = weight.scales.shape[:-1]
        own = torch.arange(count, count := count + extents.numel(), device="cpu").view(extents)
        places.append(own.repeat_interleave(height, dim=-1)[..., : weight.shape[-2]].flatten())
    by_row = torch.cat(places)[rows]
    by_block = by_row[..., ::height]
    if torch.equal(by_block.repeat_interleave(height, dim=-1)[..., : rows.shape[-1]], by_row):
        return by_block, format
    return by_row, "fp8_1x128"


def _picked(parts: Iterable[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    whole = torch.cat([part.flatten(0, -2) for part in parts])
    if torch.equal(rows.flatten(), torch.arange(len(whole), device="cpu")):
        return whole.view(*rows.shape, whole.shape[-1])
    return whole[rows]


def gathered(weights: Sequence[BlockScaled], rows: torch.Tensor) -> BlockScaled:
    """Rows of row-major weights, by their numbers through all of them. It has the shape of `rows`, and K."""
    first, (scale_rows, format) = weights[0], _scale_rows(weights, rows)
    if first.device.type == "meta":
        return zeros((*rows.shape, first.shape[-1]), format, first.device)
    data, scales = (
        _picked((each.data for each in weights), rows),
        _picked((each.scales for each in weights), scale_rows),
    )
    if not BLOCK_FORMATS[format].has_global_scale:
        return BlockScaled(data, scales, format)
    factors = _picked((_row_factors(each).unsqueeze(-1) for each in weights), rows).squeeze(-1)
    return BlockScaled(data, scales, format, global_scale=_compact(factors))


def _compact(factors: torch.Tensor) -> torch.Tensor:
    """One for each matrix, if its rows agree: kernels then write their results faster."""
    return factors[..., :1].clone() if (factors == factors[..., :1]).all() else factors.contiguous()


def checked(weight: BlockScaled) -> BlockScaled:
    """A stored, row-major weight, with no negative block scale. Raises `OperandError` for broken scales."""
    if weight.device.type == "meta":
        return weight
    data, scales, factors = weight.data, weight.scales, _row_factors(weight)
    if weight.format in FLOAT_SCALED_FORMATS:
        if not scales.isfinite().all():
            raise OperandError("some of its scales are infinite or NaN. Calibrate it again.")
        return weight
    if not factors.isfinite().all():
        raise OperandError("its global scale is infinite or NaN. Calibrate it again.")
    magnitudes = scales & _E4M3_MAGNITUDE if weight.format == "nvfp4" else scales
    if (magnitudes == _NAN_SCALES[weight.format]).any():
        raise OperandError("some of its block scales are NaN. Calibrate it again.")
    # Weights that are all zero may well have a global scale of zero.
    if (wiped := factors == 0).any() and (data[wiped] & _E2M1_MAGNITUDES).any():
        raise OperandError("its global scale is zero, though its elements are not. Calibrate it again.")
    if torch.equal(magnitudes, scales):
        return weight
    # Blackwell reads block scales as unsigned, so each one's sign moves to its elements.
    flips = (scales >> 7) * _E2M1_SIGNS
    data = (data.reshape(*scales.shape, -1) ^ flips.unsqueeze(-1)).flatten(-2)
    return BlockScaled(data, magnitudes, weight.format, global_scale=weight.global_scale)


def unpadded(weight: BlockScaled, rows: int) -> BlockScaled:
    """ComfyUI and ModelOpt may pad a matrix with rows of zeros."""
    is_padded = weight.ndim == 2 and rows < len(weight) == rows + -rows % _ROW_PADDING
    if is_padded and (weight.device.type == "meta" or not weight[rows:].dequantize().any()):
        return weight[:rows]
    return weight


def decoded_like(weight: BlockScaled, held: torch.Tensor) -> torch.Tensor:
    return unpadded(weight, len(held)).dequantize(held.dtype)


def widened(weight: BlockScaled) -> BlockScaled:
    """An fp8 weight in fp8_1x128, which holds the values of each such format. Any other is left as it is."""
    if weight.format not in FLOAT_SCALED_FORMATS:
        return weight
    return BlockScaled(
        weight.data, fp8_torch.as_1x128(weight.scales, weight.format, weight.shape), "fp8_1x128"
    )


def why_no_room(held: BlockScaled, weight: BlockScaled) -> str | None:
    """Why `overwrite` cannot give `held` the values of `weight`, which has its shape."""
    if held.format != weight.format:
        return f"its format changes from {held.format} to {weight.format}"
    if weight.device.type == "meta" or 0 in held.shape:
        return None
    factors, room = _row_factors(weight), held.global_scale
    if not isinstance(room, torch.Tensor):
        return None if (factors == room).all() else "its global scale is a number, which changes"
    if not (_narrowed(factors, room) == factors).all():
        return "it has no room for a global scale for each row or group"
    return None


def _narrowed(factors: torch.Tensor, room: torch.Tensor) -> torch.Tensor:
    """Those of each row's factors that `room` has a place for."""
    extents = (1,) * (factors.ndim - room.ndim) + tuple(room.shape)
    return factors[tuple(map(slice, extents))].reshape(room.shape)


def write(held: torch.Tensor, value: torch.Tensor) -> None:
    """Copies into a parameter or a buffer, also one that was made in inference mode."""
    with torch.inference_mode():
        held.copy_(value)


def overwrite(held: BlockScaled, weight: BlockScaled) -> None:
    """Writes `weight` to the addresses of `held`, in its layouts."""
    if 0 in held.shape:
        return
    weight = in_layouts(weight.to(held.device), held.data_layout, held.scale_layout)
    write(held.data, weight.data)
    write(held.scales, weight.scales)
    if isinstance(held.global_scale, torch.Tensor):
        write(held.global_scale, _narrowed(_row_factors(weight), held.global_scale))


def _has_graphs(device: torch.device) -> bool:
    """Whether a captured graph is alive on `device`: each has a private pool in torch's allocator."""
    if device.type != "cuda":
        return False
    if torch.cuda.get_allocator_backend() != "native":
        return True  # No other allocator can say.
    torch.cuda.empty_cache()  # The pools of deleted graphs stay until now.
    return any(
        segment["device"] == device.index and tuple(segment["segment_pool_id"]) != _DEFAULT_POOL
        for segment in torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    )


def refuse_to_move_under_graphs(device: torch.device, reason: str) -> None:
    """Raises `OperandError` if a load that needs new memory, for `reason`, might leave a graph stale."""
    if _has_graphs(device):
        raise OperandError(
            f"it cannot be loaded in place, since {reason}, and a CUDA graph on {device} may go on reading "
            "the old weights. Delete the graphs, or load the model on the CPU; then capture again."
        )
