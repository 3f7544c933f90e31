"""The arithmetic of the formats with float32 scales, in plain torch. The kernels match its bits."""

import itertools
from collections.abc import Iterator

import torch
from torch.nn import functional

from cutjit.codegen.formats import BLOCK_FORMATS, WHOLE_ROW
from cutjit.runtime.tensors import layouts

E4M3_MAX = 448.0

PIECE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
"""The temporaries are many times as large as what they are made from, so large tensors go in pieces."""

_Place = tuple[slice, ...]


def e4m3_codes(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def is_small(tensor: torch.Tensor) -> bool:
    """A compiler makes no temporaries, and so takes any tensor whole."""
    return torch.compiler.is_compiling() or tensor.numel() <= PIECE_ELEMENTS.get(
        tensor.device.type, tensor.numel()
    )


def _stacked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(None,) * (3 - tensor.ndim)]


def _pieces(values: torch.Tensor, format: str) -> Iterator[tuple[_Place, _Place]]:
    """Cuts up [L, rows, K], and gives the place of each piece and that of its scales."""
    if is_small(values):
        yield (slice(None),), (slice(None),)
        return
    blocks = 1, BLOCK_FORMATS[format].block_rows, BLOCK_FORMATS[format].block
    # These are powers of two, so that a piece has whole blocks, or else a part of one long row.
    room = PIECE_ELEMENTS[values.device.type]
    columns = min(values.shape[2], room // blocks[1])
    rows = room // columns // blocks[1] * blocks[1]
    steps = max(rows // values.shape[1], 1), rows, columns
    for firsts in itertools.product(*map(range, (0, 0, 0), values.shape, steps)):
        place = tuple(slice(first, first + step) for first, step in zip(firsts, steps, strict=True))
        yield place, tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(place, blocks, strict=True))


def _amax(x: torch.Tensor, format: str) -> torch.Tensor:
    """Of each block of [L, rows, K]; NaN if it holds one."""
    block_rows, block = BLOCK_FORMATS[format].block_rows, min(BLOCK_FORMATS[format].block, x.shape[2])
    padded = functional.pad(x.abs(), (0, -x.shape[2] % block, 0, -x.shape[1] % block_rows))
    return padded.reshape(len(x), -1, block_rows, padded.shape[2] // block, block).amax((2, 4)).float()


def _spread(scales: torch.Tensor, format: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The scales of [L, rows, K], so that they broadcast against it."""
    block_rows, block = BLOCK_FORMATS[format].block_rows, BLOCK_FORMATS[format].block
    if block != WHOLE_ROW:
        scales = scales.repeat_interleave(block, dim=2)[..., : shape[2]]
    return scales if block_rows == 1 else scales.repeat_interleave(block_rows, dim=1)[:, : shape[1]]


def encode(x: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the scales of `x`."""
    data = x.new_empty(x.shape, dtype=torch.uint8)
    amax = x.new_zeros(layouts.scale_shape(format, x.shape, "row_major"), dtype=torch.float32)
    if not x.numel():
        return data, amax
    values, largest = _stacked(x), _stacked(amax)
    for place, own in _pieces(values, format):
        largest[own] = torch.maximum(largest[own], _amax(values[place], format))
    # On a GPU torch divides by a Python number by multiplying with its reciprocal, which rounds twice.
    scales = (amax / amax.new_full((), E4M3_MAX)).masked_fill(~amax.isfinite(), torch.nan)
    for place, own in _pieces(values, format):
        divisors = _spread(_stacked(scales)[own], format, values[place].shape)
        codes = e4m3_codes(values[place].float() / divisors.masked_fill(divisors == 0, torch.inf))
        _stacked(data)[place] = codes.masked_fill_(divisors.isnan(), 0)
    return data, scales


def decode(data: torch.Tensor, scales: torch.Tensor, format: str, dtype: torch.dtype) -> torch.Tensor:
    """The values, computed in fp32, or in fp64 if `dtype` is that."""
    working = torch.float64 if dtype == torch.float64 else torch.float32
    codes, values = _stacked(data), data.new_empty(data.shape, dtype=dtype)
    for place, own in _pieces(codes, format):
        elements = codes[place].view(torch.float8_e4m3fn).to(working)
        _stacked(values)[place] = elements * _spread(_stacked(scales)[own], format, elements.shape)
    return values


def from_fp4(values: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP4 weights as fp8 tensor cores multiply them: fp8_1x128's data and scales, with no global scale.

    `values` are the elements times their `scales`, and both are float64.
    """
    k = values.shape[-1]
    if not values.numel():
        return encode(values.float(), "fp8_1x128")
    in_128 = 128 * scales.shape[-1] // k
    padded = functional.pad(scales, (0, -scales.shape[-1] % in_128))
    largest = padded.reshape(*scales.shape[:-1], -1, in_128).amax(-1)
    # The largest scale comes to 32 to 60 units, and six times that is within e4m3's range.
    units = torch.exp2(torch.frexp(largest).exponent.double() - 6).masked_fill(largest.isnan(), torch.nan)
    codes = e4m3_codes((values / units.repeat_interleave(128, dim=-1)[..., :k]).float())
    return codes, units.float()


def as_1x128(scales: torch.Tensor, format: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The scales under which the data of any of these formats has the same values in fp8_1x128."""
    if (block_rows := BLOCK_FORMATS[format].block_rows) > 1 and len(shape) > 1:
        scales = scales.repeat_interleave(block_rows, dim=-2)[..., : shape[-2], :]
    return scales.expand(layouts.scale_shape("fp8_1x128", shape, "row_major")).contiguous()
