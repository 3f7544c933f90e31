"""The formats with float32 scales: their rounding, ragged edges, slices and joins, and `a_format`."""

import pickle

import pytest
import reference
import torch
from quantize_inputs import near_fp8_ties, normal
from reference import decode, random_operand

import cutjit
from cutjit import BlockScaled, OperandError
from cutjit.runtime.ops.quantize import as_multiplied
from cutjit.runtime.tensors import fp8_torch

each_format = pytest.mark.parametrize("format", reference.FP8_BLOCKS)
ALL = slice(None)


def operand(format, *shape):
    return random_operand(format, *shape, device="cpu")


@each_format
@pytest.mark.parametrize("shape", [(1,), (300,), (3, 128), (257, 203), (2, 130, 384), (0, 64), (5, 0)])
def test_quantising_follows_the_definition(format, shape):
    x = normal(*shape)
    w = cutjit.quantize(x, format)

    assert (w.shape, w.scales.shape) == (shape, reference.fp8_scale_shape(format, *shape))
    assert torch.equal(decode(w), reference.quantized(x, format))
    assert torch.equal(w.dequantize(torch.float64), decode(w))
    assert torch.equal(decode(pickle.loads(pickle.dumps(w))), decode(w))


@each_format
def test_ties_and_extreme_scales(format):
    x = near_fp8_ties(torch.float32)

    assert torch.equal(decode(cutjit.quantize(x, format)), reference.quantized(x, format))


@each_format
@pytest.mark.parametrize("shape", [(40_000,), (300, 200), (5, 70, 60), (2, 130, 300)])
def test_pieces_change_nothing(format, shape, monkeypatch):
    monkeypatch.setitem(fp8_torch.PIECE_ELEMENTS, "cpu", 1 << 14)
    x = normal(*shape)

    assert torch.equal(cutjit.quantize(x, format).dequantize(torch.float64), reference.quantized(x, format))


@pytest.mark.parametrize(
    ("format", "spoilt"), [("fp8_rowwise", 200), ("fp8_1x128", 72), ("fp8_128x128", 72 * 128)]
)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_only_the_block_of_a_non_finite_value_is_nan(format, spoilt, value):
    x = torch.zeros(130, 200)
    x[3, 150] = value
    values = cutjit.quantize(x, format).dequantize()

    assert values[3, 150].isnan() and values.isnan().sum() == spoilt and not values.nan_to_num().any()


@pytest.mark.parametrize("shape", [(), (1,), (6,), (1, 6, 1), (2, 1, 1), (2, 6), (2, 6, 1)])
def test_rowwise_scales_may_serve_many_rows(shape):
    data, scales = operand("fp8_rowwise", 2, 6, 40).data.view(torch.float8_e4m3fn), torch.rand(shape)
    w = BlockScaled(data, scales, "fp8_rowwise")
    scales *= 3

    by_row = scales if shape[-1:] == (1,) else scales[..., None]
    assert torch.equal(w.dequantize(), data.float() * by_row)
    assert torch.equal(w[1, 2:5].dequantize(), w.dequantize()[1, 2:5])


@each_format
def test_slices_keep_their_values(format):
    w = operand(format, 2, 300, 330)
    rows = [
        ALL,
        7,
        slice(128, 256),
        slice(256, None),
        slice(128, 140),
        slice(5, 200),
        slice(0, 300, 2),
        slice(0),
    ]

    for index in [
        (batch, r, k)
        for batch in (1, ALL)
        for r in rows
        for k in (ALL, slice(128, 256), slice(256, None), slice(330, None))
    ]:
        assert torch.equal(decode(w[index]), decode(w)[index])
    assert w[:, 128:, 128:].format == format
    assert w[1, 128:, 128:].data.data_ptr() == w.data[1, 128:, 128:].data_ptr()


@each_format
@pytest.mark.parametrize(
    ("dim", "first", "second"),
    [
        (0, (256, 200), (70, 200)),
        (0, (70, 200), (256, 200)),
        (1, (130, 256), (130, 50)),
        (0, (1, 5, 9), (2, 5, 9)),
    ],
)
def test_cat_is_lossless(format, dim, first, second):
    parts = [operand(format, *first), operand(format, *second)]
    joined = cutjit.cat(parts, dim)

    needs_more_scales = (format, first) in [("fp8_128x128", (70, 200)), ("fp8_rowwise", (130, 256))]
    assert joined.format == ("fp8_1x128" if needs_more_scales else format)
    assert torch.equal(decode(joined), torch.cat([decode(part) for part in parts], dim))


@each_format
def test_stacks_and_shards_come_back_whole(format):
    w = operand(format, 200, 300)
    values, k = decode(w), 100 if format == "fp8_rowwise" else 128

    for dim in (0, 1):
        assert torch.equal(decode(cutjit.stack([w, w], dim)), torch.stack([values, values], dim))
    assert torch.equal(decode(cutjit.cat([w[:100], w[100:]])), values)
    assert (whole := cutjit.cat([w[:, :k], w[:, k:]], 1)).format == format
    assert torch.equal(decode(whole), values)


def test_a_write_to_a_slice_changes_nothing_else():
    w, x = operand("fp8_128x128", 300, 256), normal(128, 128)
    expected = decode(w)
    expected[128:256, 128:] = reference.quantized(x, "fp8_128x128")

    cutjit.quantize(x, "fp8_128x128", out=w[128:256, 128:])

    assert torch.equal(decode(w), expected)
    one_for_all = BlockScaled(w.data, torch.ones(()), "fp8_rowwise")
    for part in (w[:100], w[5:9], operand("fp8_rowwise", 4, 64)[:, :32], one_for_all[:1], one_for_all):
        with pytest.raises(OperandError, match=r"also serve other|a copy|share an address"):
            cutjit.quantize(torch.ones(part.shape), part.format, out=part)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: BlockScaled(w.data, w.scales.half(), w.format), "must be a torch.float32"),
        (lambda w: BlockScaled(w.data, w.scales[:1], w.format), r"of shape \[2, 2\]"),
        (lambda w: BlockScaled(w.data, w.scales, w.format, global_scale=2), "has no global scale"),
        (lambda w: w.with_layout("128x4"), "keep those of fp8_128x128 row_major"),
        (lambda w: cutjit.quantize(w.dequantize(), w.format, scale_layout="aiter"), "one-byte scales"),
        (lambda w: cutjit.quantize(w.dequantize(), w.format, scale_rounding="ceil"), "only one rule"),
        (lambda w: w[:, 64:], "multiples of 128"),
        (lambda w: cutjit.cat([w, w], 1), "Part 0 has K=200"),
        (lambda w: cutjit.prepare(w, a_format="bf16"), "has no scales"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(cutjit.CutjitError, match=message):
        call(operand("fp8_128x128", 130, 200))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp4_weights_beside_fp8_are_rounded_as_defined(format):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (2, 64, 352), generator=generator, dtype=torch.uint8)
    low, high = (0, 127) if format == "nvfp4" else (110, 135)
    scales = torch.randint(low, high, (2, 64, 352 // reference.BLOCKS[format]), generator=generator).byte()
    scales[0, 0] = 0
    factor = torch.rand(2, 1, generator=generator) if format == "nvfp4" else None
    w = reference.encode(codes, scales, format, scale_layout="128x4", global_scale=factor)

    assert torch.equal(decode(as_multiplied(w, "fp8_rowwise")), reference.beside_fp8(w))
    assert as_multiplied(w, format) is w


def test_mxfp4_weights_within_thirteen_octaves_are_not_rounded():
    codes = torch.arange(16, dtype=torch.uint8).repeat(2, 4)
    w = reference.encode(codes, torch.tensor([[127, 114], [127, 113]], dtype=torch.uint8), "mxfp4")

    assert (decode(as_multiplied(w, "fp8_rowwise")) == decode(w)).all(1).tolist() == [True, False]


def test_an_unsupported_pair_is_refused_with_those_that_work():
    request = cutjit.KernelConfig(op="gemm", b="nvfp4", arch="sm_90a")

    with pytest.raises(cutjit.ConfigError, match=r"With b=nvfp4 on sm_90a, a may be nvfp4, .*bfloat16"):
        cutjit.get_kernel(request, a="float8_e5m2")
    with pytest.raises(cutjit.ConfigError, match="a_format may be nvfp4"):
        cutjit.get_kernel(request, a="bfloat16", a_format="fp8_128x128")


def test_naming_the_format_that_suits_the_weights_is_quantize_a():
    request = cutjit.KernelConfig(op="gemm", a="bfloat16", b="nvfp4", arch="sm_90a")

    assert cutjit.get_kernel(request, a_format="NVFP4").key == cutjit.get_kernel(request, quantize_a=True).key


@pytest.mark.parametrize("format", reference.FP8_BLOCKS)
def test_parts_with_no_columns_and_lone_parts_are_joined_too(format):
    w, empty = operand(format, 130, 200), cutjit.quantize(torch.zeros(130, 0), format)
    assert torch.equal(reference.decode(cutjit.cat([empty, w, empty], dim=1)), reference.decode(w))
    assert cutjit.cat([empty, empty], dim=1).shape == (130, 0)
    assert torch.equal(reference.decode(cutjit.stack([w], dim=1)), reference.decode(w)[:, None])
