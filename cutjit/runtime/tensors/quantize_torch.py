"""The block-scaled formats' arithmetic in plain torch: it serves the CPU, and the kernels match its bits."""

import itertools
from collections.abc import Iterator

import torch

from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.runtime.tensors import fp8_torch, layouts
from cutjit.runtime.tensors.fp8_torch import E4M3_MAX, PIECE_ELEMENTS, e4m3_codes, is_small

_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_MAX = 6.0
_E4M3_NAN = 0x7F
_E8M0_NAN = 0xFF
_FP32_MANTISSA_BITS = 23

MX_ROUNDINGS = ("even", "floor", "ceil")

# The exponent of each MX element format's largest value.
_MX_TOP_EXPONENT = {"mxfp4": 2, "mxfp8": 8}
# Added to the bits of an amax, these carry into its exponent when the rule rounds the scale up: `ceil`
# past the mantissa of the largest element (1.5, 1.75), and `even` from a mantissa of 1.75 on.
_MX_CARRY = {
    "mxfp4": {"floor": 0, "ceil": 0x3FFFFF, "even": 0x200000},
    "mxfp8": {"floor": 0, "ceil": 0x1FFFFF, "even": 0x200000},
}


def _on_device(number: float | torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    # On a GPU torch divides by a Python number by multiplying with its reciprocal, which rounds twice.
    return number if isinstance(number, torch.Tensor) else like.new_full((), number, dtype=torch.float32)


def _e2m1_codes(values: torch.Tensor) -> torch.Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code in range(1, len(_E2M1_VALUES)):
        midpoint = (_E2M1_VALUES[code - 1] + _E2M1_VALUES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes


def _pieces(shape: tuple[int, ...], device: torch.device) -> Iterator[tuple[tuple[slice, ...], int, int]]:
    """Cuts up values of this shape. Gives each piece's leading indices, and its start and end along K."""
    room = PIECE_ELEMENTS[device.type]
    steps: list[int] = []
    for extent in reversed(shape):
        steps.insert(0, max(min(extent, room), 1))
        room //= steps[0]
    for *firsts, k in itertools.product(*map(range, [0] * len(shape), shape, steps)):
        yield (
            tuple(slice(first, first + step) for first, step in zip(firsts, steps, strict=False)),
            k,
            k + steps[-1],
        )


def _of_rows(
    global_scale: float | torch.Tensor, shape: tuple[int, ...], rows: tuple[slice, ...]
) -> float | torch.Tensor:
    return global_scale.expand(shape[:-1])[rows] if isinstance(global_scale, torch.Tensor) else global_scale


def _finite_amax(x: torch.Tensor) -> torch.Tensor:
    if is_small(x):
        return x.abs().nan_to_num_(nan=0.0, posinf=0.0).amax().float()
    return torch.stack(
        [_finite_amax(x[(*rows, slice(*k))]) for rows, *k in _pieces(x.shape, x.device)]
    ).amax()


def global_scale_of(x: torch.Tensor) -> torch.Tensor:
    """NVFP4's global scale: the largest finite magnitude over 6 * 448, or 1 where that is zero."""
    if x.numel() == 0:
        return _on_device(1.0, x)
    scale = _finite_amax(x) / _on_device(_E2M1_MAX * E4M3_MAX, x)
    return scale.masked_fill(scale == 0, 1.0)


def _nvfp4_blocks(
    blocks: torch.Tensor, amax: torch.Tensor, global_scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    wanted = (amax / (_E2M1_MAX * global_scale.abs())).masked_fill(amax == 0, 0.0)
    scales = e4m3_codes(wanted).masked_fill(~amax.isfinite() | wanted.isnan(), _E4M3_NAN)
    divisor = (scales.view(torch.float8_e4m3fn).float() * global_scale).unsqueeze(-1)
    codes = _e2m1_codes(blocks / torch.where(divisor.abs() > 0, divisor, torch.inf))
    return codes.masked_fill_((scales == _E4M3_NAN).unsqueeze(-1), 0), scales


def _mx_blocks(
    blocks: torch.Tensor, amax: torch.Tensor, format: str, rounding: str
) -> tuple[torch.Tensor, torch.Tensor]:
    is_nan = ~amax.isfinite()
    bits = amax.masked_fill(is_nan, 0.0).view(torch.int32) + _MX_CARRY[format][rounding]
    scales = ((bits >> _FP32_MANTISSA_BITS) - _MX_TOP_EXPONENT[format]).clamp(min=0)
    reciprocals = ((254 - scales) << _FP32_MANTISSA_BITS).view(torch.float32)
    scaled = blocks * reciprocals.unsqueeze(-1)
    codes = _e2m1_codes(scaled) if format == "mxfp4" else e4m3_codes(scaled)
    return codes.masked_fill_(is_nan.unsqueeze(-1), 0), scales.to(torch.uint8).masked_fill(is_nan, _E8M0_NAN)


def encode(
    x: torch.Tensor, format: str, global_scale: float | torch.Tensor, rounding: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The row-major data and scales of `x`. A tensor of global scales broadcasts against `x.shape[:-1]`."""
    if BLOCK_FORMATS[format].has_float_scales:
        return fp8_torch.encode(x, format)
    block, bits = BLOCK_FORMATS[format].block, BLOCK_FORMATS[format].element_bits
    if not is_small(x):
        data = x.new_empty(layouts.data_shape(format, x.shape), dtype=torch.uint8)
        scales = x.new_empty(layouts.scale_shape(format, x.shape, "row_major"), dtype=torch.uint8)
        for rows, first, end in _pieces(x.shape, x.device):
            piece = encode(
                x[(*rows, slice(first, end))], format, _of_rows(global_scale, x.shape, rows), rounding
            )
            data[(*rows, slice(first * bits // 8, end * bits // 8))] = piece[0]
            scales[(*rows, slice(first // block, end // block))] = piece[1]
        return data, scales
    blocks = torch.unflatten(x.contiguous().float(), -1, (x.shape[-1] // block, block))
    amax = blocks.abs().amax(dim=-1)
    if BLOCK_FORMATS[format].has_global_scale:
        codes, scales = _nvfp4_blocks(blocks, amax, _on_device(global_scale, x).unsqueeze(-1))
    else:
        codes, scales = _mx_blocks(blocks, amax, format, rounding or "even")
    codes = codes.flatten(-2)
    return codes if bits == 8 else layouts.pack_nibbles(codes), scales


def scale_values(scales: torch.Tensor, format: str, dtype: torch.dtype) -> torch.Tensor:
    """Of one-byte scales. NVFP4's are unsigned, as on Blackwell's tensor cores."""
    stored: torch.dtype = getattr(torch, BLOCK_FORMATS[format].scale_dtype)
    return (scales & 0x7F if stored.is_signed else scales).view(stored).to(dtype)


def decode(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    global_scale: float | torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The values of row-major data and scales, computed in fp32, or in fp64 if `dtype` is that."""
    if BLOCK_FORMATS[format].has_float_scales:
        return fp8_torch.decode(data, scales, format, dtype)
    block, bits = BLOCK_FORMATS[format].block, BLOCK_FORMATS[format].element_bits
    if not is_small(data):
        shape = layouts.value_shape(format, data)
        values = data.new_empty(shape, dtype=dtype)
        for rows, first, end in _pieces(shape, data.device):
            codes = data[(*rows, slice(first * bits // 8, end * bits // 8))]
            own_scales = scales[(*rows, slice(first // block, end // block))]
            factor = _of_rows(global_scale, shape, rows)
            values[(*rows, slice(first, end))] = decode(codes, own_scales, format, factor, dtype)
        return values
    working = torch.float64 if dtype == torch.float64 else torch.float32
    if bits == 8:
        elements = data.view(torch.float8_e4m3fn).to(working)
    else:
        # Under e4m3's sign and lowest exponent bits, an e2m1 code reads as its value times 2^-6.
        codes = layouts.unpack_nibbles(data)
        elements = (((codes & 8) << 4) | ((codes & 7) << 2)).view(torch.float8_e4m3fn).to(working) * 64
    blocks = torch.unflatten(elements, -1, (scales.shape[-1], block))
    values = (blocks * scale_values(scales, format, working).unsqueeze(-1)).flatten(-2)
    return (values * _on_device(global_scale, data).unsqueeze(-1)).to(dtype)
