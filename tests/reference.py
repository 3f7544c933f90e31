"""An independent float64 reference for cutjit's products, with random operands to feed it.

It takes nothing from cutjit but the `BlockScaled` container: formats are decoded from their bit fields,
layouts from their flat offsets, and epilogues by Python's own evaluation. It runs on the operands' device.

    a, b = random_operand("nvfp4", 130, 512), random_operand("nvfp4", 200, 512, scale_layout="128x4")
    assert_product(cutjit.gemm(a, b, bias=bias), a, b, bias=bias)
"""

import itertools
import math

import torch
from bounded import FP32_ULP, Expected, as_given, evaluated

import cutjit

BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
FP8_BLOCKS = {"fp8_rowwise": (1, 2**31), "fp8_1x128": (1, 128), "fp8_128x128": (128, 128)}
"""The rows and the columns that share a float32 scale."""
SCALE_PADDING = {"row_major": (1, 1), "128x4": (128, 4), "aiter": (256, 8)}
NAN_SCALE = {"nvfp4": 0x7F, "mxfp4": 0xFF, "mxfp8": 0xFF}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

MMA_DEPTH = 16
"""Tensor cores add this many products to the accumulator at a time, and truncate."""
HOPPER_FP8_ULP = 2.0**-13
"""Hopper's fp8 MMA keeps about 14 bits of a partial sum until it is promoted to fp32."""

_seeds = itertools.count()


def _minifloat(code, exponent_bits, mantissa_bits):
    exponent, mantissa = code >> mantissa_bits & (1 << exponent_bits) - 1, code & (1 << mantissa_bits) - 1
    bias = (1 << exponent_bits - 1) - 1
    magnitude = (mantissa / (1 << mantissa_bits) + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
    return -magnitude if code >> exponent_bits + mantissa_bits else magnitude


E2M1 = [_minifloat(code, 2, 1) for code in range(16)]
E4M3 = [math.nan if code & 0x7F == 0x7F else _minifloat(code, 4, 3) for code in range(256)]
E8M0 = [2.0 ** (code - 127) for code in range(255)] + [math.nan]


def _look_up(table, codes):
    return torch.tensor(table, dtype=torch.float64, device=codes.device)[codes.long()]


def _round_up(value, multiple):
    return -(-value // multiple) * multiple


def padded_extents(layout, rows, columns):
    return tuple(map(_round_up, (rows, columns), SCALE_PADDING[layout]))


def scale_offsets(layout, rows, columns, device):
    """The flat offset of each scale of a [rows, columns] matrix."""
    r, c = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    width = padded_extents(layout, rows, columns)[1]
    if layout == "128x4":
        return (r // 128 * (width // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    if layout == "aiter":
        return r // 32 * 32 * width + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    return r * columns + c


def nibble_offsets(layout, rows, k, device):
    """The flat offset, in nibbles, of each element of a [rows, K] matrix of 4-bit codes."""
    n, e = torch.arange(rows, device=device)[:, None], torch.arange(k, device=device)
    if layout == "aiter":
        byte = e // 2
        return 2 * (n // 16 * 16 * (k // 2) + byte // 16 * 256 + n % 16 * 16 + byte % 16) + e % 2
    if layout == "prepared":
        j, t, h = e % 32 // 8, e % 8 // 2, e % 2
        return n * k + e // 32 * 32 + 8 * t + j + 4 * h
    return n * k + e


def fp8_scale_shape(format, *shape):
    *batch, rows, k = (1, *shape)[-max(len(shape), 2) :]
    blocks = (
        -(-extent // block)
        for extent, block in zip((rows, max(k, format == "fp8_rowwise")), FP8_BLOCKS[format], strict=True)
    )
    return (*batch, *blocks)[-len(shape) :]


def _by_element(scales, format, shape):
    rows, columns = (torch.arange(extent, device=scales.device) for extent in (1, *shape)[-2:])
    block_rows, block = FP8_BLOCKS[format]
    return torch.atleast_2d(scales)[..., rows[:, None] // block_rows, columns // block].reshape(shape)


def decode(x):
    """The float64 values of a `BlockScaled` or a tensor, global scale included."""
    if isinstance(x, torch.Tensor):
        return x.double()
    batch, rows, k = (1, 1, *x.shape)[-3:]
    if 0 in x.shape:
        return torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    if x.format in FP8_BLOCKS:
        return _look_up(E4M3, x.data) * _by_element(x.scales.double(), x.format, x.shape)
    data, block = x.data.reshape(batch, -1), BLOCKS[x.format]
    if x.format == "mxfp8":
        elements = _look_up(E4M3, data)
    else:
        nibbles = torch.stack((data & 15, data >> 4), dim=-1).reshape(batch, -1)
        elements = _look_up(E2M1, nibbles[:, nibble_offsets(x.data_layout, rows, k, x.device)])
    codes = x.scales.reshape(batch, -1)[:, scale_offsets(x.scale_layout, rows, k // block, x.device)]
    scales = _look_up(E4M3[:128] * 2 if x.format == "nvfp4" else E8M0, codes)
    values = (elements.reshape(batch, rows, -1, block) * scales[..., None]).reshape(x.shape)
    return values * as_given(x.global_scale, x.device)[..., None]


def encode(
    codes, scale_codes, format, *, scale_layout="row_major", data_layout="row_major", global_scale=None
):
    """A `BlockScaled` from uint8 element codes [..., K] and scale codes. Its scale padding is NaN."""
    batch, rows, k = (1, 1, *codes.shape)[-3:]
    device, columns = codes.device, k // BLOCKS[format]
    data = codes
    if format != "mxfp8":
        nibbles = codes.new_empty(batch, rows * k)
        nibbles[:, nibble_offsets(data_layout, rows, k, device)] = codes.reshape(batch, rows, k)
        data = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).reshape(*codes.shape[:-1], k // 2)
    scales = scale_codes
    if scale_layout != "row_major":
        size = math.prod(padded_extents(scale_layout, rows, columns))
        scales = codes.new_full((batch, size), NAN_SCALE[format])
        scales[:, scale_offsets(scale_layout, rows, columns, device)] = scale_codes.reshape(
            batch, rows, columns
        )
        scales = scales.flatten()
    return cutjit.BlockScaled(
        data, scales, format, scale_layout=scale_layout, data_layout=data_layout, global_scale=global_scale
    )


def _generator(seed, device):
    # Without a seed, operands differ from each other, and a run of the same tests repeats them.
    return torch.Generator(device).manual_seed(next(_seeds) if seed is None else seed)


def random_tensor(dtype, *shape, seed=None, device=None):
    """Normal values in a torch dtype, or in the dtype of that name."""
    device = device or DEVICE
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return torch.randn(shape, generator=_generator(seed, device), device=device).to(dtype)


def random_operand(format, *shape, seed=None, device=None, data_layout="row_major", **block_scaled):
    """A random [..., rows, K] in any format of a config: every element code, and scales over four octaves."""
    if format not in BLOCKS | FP8_BLOCKS:
        values = random_tensor(format, *shape, seed=seed, device=device)
        return values.mT.contiguous().mT if data_layout == "column_major" else values
    device = device or DEVICE
    generator = _generator(seed, device)

    def draw(low, high, extents):
        return torch.randint(low, high, extents, generator=generator, device=device, dtype=torch.uint8)

    codes = draw(0, 0x48, shape) | draw(0, 2, shape) << 7 if "fp8" in format else draw(0, 16, shape)
    if format in FP8_BLOCKS:
        octaves = torch.rand(fp8_scale_shape(format, *shape), generator=generator, device=device)
        return cutjit.BlockScaled(codes, torch.exp2(-4 * octaves), format)
    scale_range = (0x18, 0x38) if format == "nvfp4" else (123, 127)
    scale_codes = draw(*scale_range, (*shape[:-1], shape[-1] // BLOCKS[format]))
    return encode(codes, scale_codes, format, data_layout=data_layout, **block_scaled)


def _nearest(magnitudes, table):
    """The entry of an ascending table that is nearest to each magnitude; ties go to the even code."""
    grid = torch.tensor(table, dtype=magnitudes.dtype, device=magnitudes.device)
    middles = (grid[1:] + grid[:-1]) / 2
    below, above = (torch.bucketize(magnitudes.contiguous(), middles, right=right) for right in (False, True))
    return grid[torch.where(below % 2 == 0, below, above)]


def _quantized_to_fp8(x, format):
    shape = fp8_scale_shape(format, *x.shape)
    numbers = _by_element(torch.arange(math.prod(shape), device=x.device).view(shape), format, x.shape)
    amax = x.new_zeros(math.prod(shape)).scatter_reduce(0, numbers.flatten(), x.abs().flatten(), "amax")
    scales = (amax.double() / 448).float()[numbers]
    magnitudes = _nearest((x.abs() / scales).nan_to_num(0, 0), E4M3[:0x7F])
    return magnitudes.double() * x.sign() * scales.double()


def beside_fp8(w):
    """The float64 values that FP4 weights with finite scales have on fp8 tensor cores."""
    batch, rows, k = (1, 1, *w.shape)[-3:]
    plain = cutjit.BlockScaled(
        w.data, w.scales, w.format, scale_layout=w.scale_layout, data_layout=w.data_layout
    )
    block, values = BLOCKS[w.format], decode(plain)
    codes = w.scales.reshape(batch, -1)[:, scale_offsets(w.scale_layout, rows, k // block, w.device)]
    scales = _look_up(E4M3[:128] * 2 if w.format == "nvfp4" else E8M0, codes).reshape(*w.shape[:-1], -1)
    for first in range(0, k, 128):
        largest = scales[..., first // block : (first + 128) // block].amax(-1, keepdim=True)
        unit = 2 ** (largest.clamp(min=2.0**-127).log2() + 1e-9).floor() / 32
        own = values[..., first : first + 128]
        own.copy_(_nearest(own.abs() / unit, E4M3[:0x7F]) * own.sign() * unit)
    return values * as_given(w.global_scale, w.device)[..., None]


def quantized(x, format, *, global_scale=None, scale_rounding="even"):
    """The float64 values that finite `x` has after quantisation. A tensor scale broadcasts against rows."""
    if format in FP8_BLOCKS:
        return _quantized_to_fp8(x.detach().float(), format)
    blocks = x.detach().float().unflatten(-1, (-1, BLOCKS[format]))
    amax = blocks.abs().amax(-1, keepdim=True)
    if format == "nvfp4":
        if global_scale is None:
            global_scale = (amax.max().double() / 2688).float().item() or 1.0
        factor = as_given(global_scale, x.device).float()[..., None, None]
        scales = _nearest(amax / (6 * factor), E4M3[:0x7F])
        divisor, unit = scales * factor, scales.double() * factor.double()
    else:
        mantissa, exponent = torch.frexp(amax)
        top, octaves = (1.75, 9) if format == "mxfp8" else (1.5, 3)
        limit = {"floor": 2 * mantissa >= 2, "ceil": 2 * mantissa > top, "even": 2 * mantissa >= 1.75}
        divisor = unit = _look_up(E8M0, (exponent - octaves + limit[scale_rounding] + 127).clamp(0, 254))
    elements = E4M3[:0x7F] if format == "mxfp8" else E2M1[:8]
    magnitudes = _nearest((blocks.abs() / divisor).nan_to_num(0, 0), elements)
    return (magnitudes.double() * blocks.sign() * unit).flatten(-2)


def as_multiplied(b, a_format):
    """The float64 values that weights have beside an A of this format."""
    rounds = a_format in FP8_BLOCKS and getattr(b, "format", None) in ("nvfp4", "mxfp4")
    return beside_fp8(b) if rounds else decode(b)


def accumulated(a, b, sum_ulp=0.0):
    """`a @ b.T`, with the error that fp32 accumulation may add.

    Each of the K/16 steps, and a few for reductions and global scales, is off by at most an ulp of a partial
    sum, and no partial sum exceeds the sum of the products' magnitudes.
    """
    a, b = decode(a), decode(b)
    steps = a.shape[-1] / MMA_DEPTH + 8
    return Expected(a @ b.mT, (steps * FP32_ULP + sum_ulp) * (a.abs() @ b.abs().mT))


def _epilogue(acc, epilogue, operands, bias_axis):
    names = {}
    for name, value in operands.items():
        if torch.is_tensor(value) and value.ndim and name != "c":
            axis = {"bias": bias_axis, "col_scale": -2, "row_scale": -1}.get(name)
            value = value[:, None, None] if axis is None else value.unsqueeze(axis)
        names[name] = value
    return evaluated(acc, epilogue or ("acc + bias" if "bias" in operands else "acc"), names)


def gemm(a, b, epilogue=None, *, sum_ulp=0.0, **operands):
    """What `cutjit.gemm` should give. For `quantize_a`, pass `quantized(a, ...)` as `a`."""
    return _epilogue(accumulated(a, b, sum_ulp), epilogue, operands, bias_axis=-2)


def gemv(a, b, epilogue=None, *, sum_ulp=0.0, **operands):
    vectors = decode(b)
    if vectors.ndim == 1 or (vectors.ndim == 2 and len(vectors) != 1):
        vectors = vectors.unsqueeze(-2)
    if "c" in operands:
        operands["c"] = operands["c"].unsqueeze(-1)
    return _epilogue(accumulated(a, vectors, sum_ulp), epilogue, operands, bias_axis=-1)[..., 0]


def grouped_gemm(a, b, offsets, epilogue=None, *, sum_ulp=0.0, **operands):
    """What the form with `offsets` should give for the rows up to the last end."""
    a, b, ends = decode(a), decode(b), offsets.tolist()
    parts = []
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        own = {}
        for name, value in operands.items():
            per_group_ndim = 1 if name in ("alpha", "beta") else 2
            if name in ("c", "row_scale"):
                value = value[rows]
            elif torch.is_tensor(value) and value.ndim == per_group_ndim and len(value) == len(ends):
                value = value[group]
            own[name] = value
        parts.append(gemm(a[rows], b[group], epilogue, sum_ulp=sum_ulp, **own))
    return Expected(torch.cat([part.values for part in parts]), torch.cat([part.slack for part in parts]))


def experts_of(ids, expert_map, count):
    """The expert of each id, or -1."""
    table = dict(enumerate(range(count) if expert_map is None else expert_map.tolist()))
    experts = [table.get(each, -1) for each in ids.flatten().tolist()]
    return torch.tensor(
        [each if 0 <= each < count else -1 for each in experts], dtype=torch.long, device=ids.device
    )


def ulp(values, dtype):
    """The distance between neighbouring numbers of `dtype` around each value."""
    info = torch.finfo(dtype)
    mantissa, _ = torch.frexp(magnitude := values.abs().clamp(info.tiny, info.max))
    return magnitude / mantissa * (info.eps / 2)


def assert_matches(actual, expected):
    """Every element is within one ulp of its type, plus the slack, and is finite where it should be."""
    assert actual.shape == expected.values.shape, f"shape {actual.shape}, expected {expected.values.shape}"
    got, values = actual.detach().double(), expected.values
    allowed = ulp(values, actual.dtype) + expected.slack
    overflows = (
        got.isinf() & (got.sign() == values.sign()) & (values.abs() + allowed > torch.finfo(actual.dtype).max)
    )
    wrong = ~(((got - values).abs() <= allowed) | overflows | (got.isnan() & values.isnan()))
    if wrong.any():
        where = wrong.nonzero()
        lines = [
            f"  {list(i)}: got {got[i]:.8g}, expected {values[i]:.8g} +- {allowed[i]:.3g}"
            for i in map(tuple, where[:: max(len(where) // 6, 1)].tolist())
        ]
        raise AssertionError(
            f"{len(where)} of {wrong.numel()} elements of {list(actual.shape)} are wrong, from "
            f"{where.amin(0).tolist()} to {where.amax(0).tolist()}:\n" + "\n".join(lines)
        )


def assert_product(actual, a, b, epilogue=None, **operands):
    """`assert_matches` against `gemm`."""
    assert_matches(actual, gemm(a, b, epilogue, **operands))
