"""The torch quantiser against the formats' definitions, and against compressed-tensors."""

import math

import pytest
import torch
from quantize_inputs import MIDPOINTS, every_bit_pattern, normal

import cutjit

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FORMATS = ["nvfp4", "mxfp4", "mxfp8"]


def block(*values, size=32):
    return torch.tensor([*values, *[0.0] * (size - len(values))])


def test_elements_round_to_nearest_with_ties_to_the_even_code():
    ties = torch.tensor(MIDPOINTS)
    x = torch.cat(
        [ties, ties.nextafter(torch.tensor(0.0)), -ties.nextafter(torch.tensor(9.0)), block(7.5, size=11)]
    )

    values = cutjit.quantize(x, "mxfp4", scale_rounding="floor").dequantize().tolist()

    assert values[:22] == [0, 1, 1, 2, 2, 4, 4, *E2M1[:-1], *(-value for value in E2M1[1:]), 6]


def test_even_elements_take_the_low_nibble_and_zero_keeps_its_sign():
    assert cutjit.quantize(block(6, -0.5, -0.0, 1.5), "mxfp4").data[:2].tolist() == [0x97, 0x38]


@pytest.mark.parametrize(
    ("format", "amaxes", "rounding", "expected"),
    [
        ("mxfp4", [6, 6.5, 7, 8], "floor", [127, 127, 127, 128]),
        ("mxfp4", [6, 6.5, 7, 8], "ceil", [127, 128, 128, 128]),
        ("mxfp4", [6, 6.5, 7, 8], "even", [127, 127, 128, 128]),
        ("mxfp4", [0, 2.0**-149, 2.0**-125, 2.0**-124, 3.4e38], None, [0, 0, 0, 1, 253]),
        ("mxfp8", [447, 448, 449, 512], "floor", [127, 127, 127, 128]),
        ("mxfp8", [447, 448, 449, 512], "ceil", [127, 127, 128, 128]),
        ("mxfp8", [447, 448, 449, 512], "even", [127, 128, 128, 128]),
    ],
)
def test_mx_scale_rules(format, amaxes, rounding, expected):
    x = torch.stack([block(-amax) for amax in amaxes])

    assert cutjit.quantize(x, format, scale_rounding=rounding).scales[:, 0].tolist() == expected


def test_nvfp4_scales_and_elements_are_the_nearest_there_are():
    x = normal(64, 256, dtype=torch.float32)

    w = cutjit.quantize(x, "nvfp4")

    assert w.global_scale == x.abs().max() / 2688
    blocks, g = x.double().view(64, 16, 16, 1), w.global_scale.double()
    e4m3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    scales = (blocks.abs().amax(2) / (6 * g) - e4m3).abs().argmin(-1)
    assert torch.equal(w.scales.long(), scales)
    choices = torch.tensor(E2M1 + [-value for value in E2M1]) * e4m3[scales][..., None, None] * g
    least_error = (blocks - choices).abs().amin(-1).view(64, 256)
    torch.testing.assert_close((w.dequantize(torch.float64) - x).abs(), least_error, rtol=0, atol=1e-12)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(format, bad):
    x = normal(3, 96)
    x[1, 32:64] = 0
    expected = cutjit.quantize(x, format).dequantize()
    expected[1, 32 : 48 if format == "nvfp4" else 64] = math.nan
    x[1, 40] = bad

    torch.testing.assert_close(
        cutjit.quantize(x, format).dequantize(), expected, rtol=0, atol=0, equal_nan=True
    )


def test_zeros_stay_zeros_under_any_global_scale():
    assert cutjit.quantize(torch.zeros(2, 32), "nvfp4").global_scale == 1
    for global_scale in (None, torch.zeros(2)):
        assert not cutjit.quantize(torch.zeros(2, 32), "nvfp4", global_scale=global_scale).dequantize().any()


@pytest.mark.parametrize("format", FORMATS)
def test_the_source_dtype_does_not_matter(format):
    x = every_bit_pattern(torch.bfloat16)

    narrow, wide = cutjit.quantize(x, format), cutjit.quantize(x.float(), format)

    assert torch.equal(narrow.data, wide.data) and torch.equal(narrow.scales, wide.scales)


def test_each_group_is_quantised_under_its_own_global_scale():
    x, global_scales = normal(3, 5, 32), torch.tensor([0.01, 0.1, 1.0])

    w = cutjit.quantize(x, "nvfp4", global_scale=global_scales)

    for group, scale in enumerate(global_scales):
        assert torch.equal(
            w[group].dequantize(), cutjit.quantize(x[group], "nvfp4", global_scale=scale).dequantize()
        )


@pytest.mark.parametrize("format", FORMATS)
def test_values_agree_with_compressed_tensors(format):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = preset_name_to_scheme(format.upper(), ["Linear"]).weights
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    blocks = x.unflatten(1, (-1, args.group_size))
    inverse = generate_gparam(x.min(), x.max()) if format == "nvfp4" else None
    scales, zero_points = calculate_qparams(blocks.amin(2), blocks.amax(2), args, global_scale=inverse)
    theirs = fake_quantize(x, scales, zero_points, args, global_scale=inverse)

    # It divides by the global scale's reciprocal, which costs a rounding or two.
    rtol = 3e-7 if format == "nvfp4" else 0
    torch.testing.assert_close(cutjit.quantize(x, format).dequantize(), theirs, rtol=rtol, atol=0)


@pytest.mark.parametrize("global_scale", [None, 0.25, torch.tensor(0.25)])
def test_out_is_overwritten_with_its_global_scale(global_scale):
    out = cutjit.quantize(normal(5, 64, seed=1), "nvfp4", scale_layout="128x4")
    x = normal(5, 64)

    assert cutjit.quantize(x, "nvfp4", global_scale=global_scale, out=out) is out
    assert torch.equal(out.dequantize(), cutjit.quantize(x, "nvfp4", global_scale=global_scale).dequantize())


X = torch.ones(2, 32)


@pytest.mark.parametrize(
    ("x", "format", "keywords", "message"),
    [
        (torch.ones(2, 48), "mxfp4", {}, "K=48 is not a multiple of mxfp4's block, 32"),
        (X.double(), "nvfp4", {}, "float64 tensor cannot be quantised"),
        ([1.0] * 32, "nvfp4", {}, "not list"),
        (X.to_sparse(), "nvfp4", {}, "sparse_coo tensor cannot be quantised"),
        (X[None, None], "nvfp4", {}, "reshape it"),
        (X, "nvfp8", {}, "Did you mean"),
        (torch.complex(X.float(), X.float()).conj().imag, "nvfp4", {}, "negated view"),
        (X, "nvfp4", {"scale_layout": "swizzled"}, "not one of row_major, 128x4, aiter"),
        (X, "nvfp4", {"scale_rounding": "ceil"}, "for the MX formats"),
        (X, "mxfp4", {"global_scale": 2.0}, "mxfp4 has no global scale"),
        (X, "nvfp4", {"global_scale": 1e-50}, "must be positive"),
        (X, "nvfp4", {"global_scale": math.inf}, "finite float32"),
        (X, "nvfp4", {"global_scale": 10**400}, "finite float32"),
        (X, "nvfp4", {"global_scale": torch.ones(3)}, "does not fit"),
        (X, "nvfp4", {"out": X}, "out must be a BlockScaled"),
        (X, "nvfp4", {"out": cutjit.quantize(X, "mxfp4")}, "the result is nvfp4"),
        (X, "nvfp4", {"out": cutjit.quantize(X, "nvfp4", global_scale=2.0)}, "Pass global_scale=2.0"),
        (X, "nvfp4", {"out": cutjit.quantize(X, "nvfp4", global_scale=X[:, 0])}, "several global scales"),
        (X, "nvfp4", {"out": cutjit.quantize(X, "nvfp4"), "global_scale": X[:, 0]}, "has room for"),
    ],
)
def test_bad_input_is_refused_by_name(x, format, keywords, message):
    with pytest.raises(cutjit.CutjitError, match=message):
        cutjit.quantize(x, format, **keywords)


@pytest.mark.parametrize(("format", "global_scale"), [("nvfp4", None), ("nvfp4", 0.5), ("mxfp4", None)])
def test_quantising_and_preparing_trace_into_one_graph_for_any_m(format, global_scale):
    def prepared(x):
        return cutjit.prepare(cutjit.quantize(x, format, global_scale=global_scale))

    torch.compiler.reset()
    compiled = torch.compile(prepared, fullgraph=True, backend="aot_eager")
    for rows in (3, 200):
        x = normal(rows, 64)
        torch._dynamo.mark_dynamic(x, 0)
        found, expected = compiled(x), prepared(x)
        assert repr(found) == repr(expected) and found.data.stride() == expected.data.stride()
        assert torch.equal(found.dequantize(), expected.dequantize())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": "bf16", "out_dtype": "float16"}, "writes a block-scaled format"),
        ({"a": "bf16", "out_dtype": "nvfp4", "scale_rounding": "ceil"}, "does not apply"),
        ({"a": "nvfp4", "out_dtype": "mxfp4"}, "keeps its format"),
        ({"a": "mxfp8", "out_layout": "prepared"}, "4-bit data"),
    ],
)
def test_illegal_kernels_are_refused(fields, message):
    with pytest.raises(cutjit.ConfigError, match=message):
        cutjit.get_kernel(op="quantize", arch="sm_90a", **fields)


@pytest.mark.parametrize("index", [1, (slice(None), slice(8))])
def test_filling_a_slice_never_rescales_the_rest(index):
    whole = cutjit.quantize(torch.randn(2, 16, 64), "nvfp4")
    before, part = whole.dequantize(), whole[index]
    x = 100 * torch.ones(part.shape)
    for out in (part, part[:]):
        with pytest.raises(cutjit.OperandError, match="also serves other values"):
            cutjit.quantize(x, "nvfp4", out=out)
    assert torch.equal(whole.dequantize(), before)
    cutjit.quantize(x, "nvfp4", out=part, global_scale=part.global_scale)
    before[index] = cutjit.quantize(x, "nvfp4", global_scale=whole.global_scale).dequantize()
    assert torch.equal(whole.dequantize(), before)


def test_a_group_with_its_own_global_scale_is_filled_alone():
    whole = cutjit.quantize(torch.randn(2, 16, 64), "nvfp4", global_scale=torch.ones(2))
    before, x, scale = whole.dequantize(), torch.randn(16, 64), torch.tensor(0.25)
    cutjit.quantize(x, "nvfp4", out=whole[1], global_scale=scale)
    before[1] = cutjit.quantize(x, "nvfp4", global_scale=scale).dequantize()
    assert torch.equal(whole.dequantize(), before)


def test_slicing_traces_without_a_break():
    whole = cutjit.quantize(torch.randn(2, 16, 64), "nvfp4")
    sliced = torch.compile(lambda w: w[1][4:].data + 0, fullgraph=True, backend="eager")
    assert torch.equal(sliced(whole), whole.data[1, 4:])
