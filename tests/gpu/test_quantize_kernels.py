"""The quantisation and conversion kernels against the torch version, bit for bit."""

import pytest
import torch
from quantize_inputs import every_bit_pattern, near_fp8_ties, near_nvfp4_ties, normal

import cutjit
from cutjit.runtime.tensors.quantize_torch import global_scale_of

KERNELS = [
    (torch.bfloat16, "nvfp4", {"scale_layout": "row_major"}),
    (torch.bfloat16, "nvfp4", {"scale_layout": "128x4"}),
    (torch.float32, "nvfp4", {"scale_layout": "aiter"}),
    (torch.bfloat16, "mxfp4", {"scale_layout": "aiter"}),
    (torch.float16, "mxfp4", {"scale_layout": "row_major", "scale_rounding": "floor"}),
    (torch.float32, "mxfp8", {"scale_layout": "128x4", "scale_rounding": "ceil"}),
]
SHAPES = [(32,), (1, 4096), (4, 512), (129, 2880), (3, 257, 96), (1500, 4096), (0, 64), (5, 0)]


def assert_same_bits(found, expected):
    assert found.device.type == "cuda"
    for name in ("format", "shape", "data_layout", "scale_layout"):
        assert getattr(found, name) == getattr(expected, name)
    torch.testing.assert_close(found.scales.cpu(), expected.scales)
    torch.testing.assert_close(found.data.cpu(), expected.data)
    assert torch.equal(torch.as_tensor(found.global_scale).cpu(), torch.as_tensor(expected.global_scale))


def poisoned(like):
    data, scales = (torch.full_like(part, 0xFF, device="cuda") for part in (like.data, like.scales))
    factor = torch.full((), torch.nan, device="cuda") if like.format == "nvfp4" else None
    layouts = {"scale_layout": like.scale_layout, "data_layout": like.data_layout}
    return cutjit.BlockScaled(data, scales, like.format, global_scale=factor, **layouts)


@pytest.mark.parametrize(("dtype", "format", "options"), KERNELS)
def test_every_shape_and_bit_pattern_matches_torch(dtype, format, options):
    for x in [*(normal(*shape, dtype=dtype) for shape in SHAPES), every_bit_pattern(dtype)]:
        expected = cutjit.quantize(x, format, **options)
        out = poisoned(expected)

        assert cutjit.quantize(x.cuda(), format, out=out, **options) is out
        assert_same_bits(out, expected)
        if x.numel():
            assert_same_bits(cutjit.quantize(x.cuda(), format, **options), expected)


@pytest.mark.parametrize("format", ["fp8_rowwise", "fp8_1x128", "fp8_128x128"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_float_scales_and_ragged_edges_match_torch(dtype, format):
    shapes = [*SHAPES, (7, 1), (2, 130, 203), (3, 20_008), (2000, 1000)]
    for x in [
        *(normal(*shape, dtype=dtype) for shape in shapes),
        every_bit_pattern(dtype),
        near_fp8_ties(dtype),
    ]:
        found, expected = cutjit.quantize(x.cuda(), format), cutjit.quantize(x, format)

        assert torch.equal(found.data.cpu(), expected.data)
        assert torch.equal(found.scales.cpu().view(torch.int32), expected.scales.view(torch.int32))


def test_division_is_exact_at_every_rounding_boundary():
    x, global_scales = near_nvfp4_ties(50_000)
    options = {"scale_layout": "aiter", "global_scale": global_scales}

    assert_same_bits(cutjit.quantize(x.cuda(), "nvfp4", **options), cutjit.quantize(x, "nvfp4", **options))


@pytest.mark.parametrize(
    "global_scale",
    [
        0.37,
        1e-42,
        3e38,
        torch.tensor(0.01),
        torch.tensor([1e-38, 1.0, 3e38, 2.0]),
        torch.linspace(0.001, 3, 128),
        torch.linspace(0.001, 3, 512).view(4, 128),
    ],
)
def test_given_global_scales_match_torch(global_scale):
    x = every_bit_pattern(torch.bfloat16).view(4, 128, 256)

    found = cutjit.quantize(x.cuda(), "nvfp4", global_scale=global_scale)

    assert_same_bits(found, cutjit.quantize(x, "nvfp4", global_scale=global_scale))


@pytest.mark.parametrize("shape", [(1, 16), (4, 4096), (5, 4096), (3000, 4096)])
def test_the_global_scale_needs_no_host_synchronisation(shape):
    x = normal(*shape)
    x[-1, -1], x[0, 0], x[0, 1] = -9999, torch.nan, torch.inf
    on_gpu = x.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = global_scale_of(on_gpu), cutjit.quantize(on_gpu, "nvfp4").global_scale
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert [scale.item() for scale in found] == [global_scale_of(x).item()] * 2


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :, :64], lambda x: x[:, 1::2, 3:67], lambda x: x[0].T, lambda x: x[:1].expand(3, -1, -1)],
)
def test_views_are_read_as_their_values(view):
    x = normal(2, 48, 128)

    assert_same_bits(cutjit.quantize(view(x.cuda()), "nvfp4"), cutjit.quantize(view(x), "nvfp4"))


@pytest.mark.parametrize("offset", [8, 3])
def test_a_strided_out_is_written_and_nothing_around_it(offset):
    x = normal(9, 64)
    expected = cutjit.quantize(x, "nvfp4", global_scale=0.5)
    buffer = torch.full((9, 64), 0xAB, dtype=torch.uint8)
    on_gpu = buffer.cuda()
    out = cutjit.BlockScaled(on_gpu[:, offset : offset + 32], on_gpu[:, 51:55], "nvfp4", global_scale=0.5)

    cutjit.quantize(x.cuda(), "nvfp4", global_scale=0.5, out=out)

    buffer[:, offset : offset + 32], buffer[:, 51:55] = expected.data, expected.scales
    assert torch.equal(on_gpu.cpu(), buffer)


def test_a_captured_graph_follows_its_input():
    x = normal(300, 512).cuda()
    cutjit.quantize(x, "nvfp4")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = cutjit.quantize(x, "nvfp4")

    x.copy_(normal(300, 512, seed=1))
    graph.replay()

    assert_same_bits(result, cutjit.quantize(x.cpu(), "nvfp4"))


def test_the_last_rows_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    x = torch.zeros(2**17 + 128, 2**14, dtype=torch.bfloat16, device="cuda")
    x[-128:] = tail = normal(128, 2**14)

    found = cutjit.quantize(x, "nvfp4", scale_layout="128x4")

    assert_same_bits(found[-128:], cutjit.quantize(tail, "nvfp4", scale_layout="128x4"))


@pytest.mark.parametrize("shape", [(16, 64), (3, 272, 2880)])
def test_a_tour_of_the_layouts_matches_torch(shape):
    expected = cutjit.quantize(normal(*shape), "nvfp4")
    found = expected.to("cuda")
    for layouts in [("128x4", "prepared"), ("aiter", "aiter"), ("row_major", "row_major")]:
        expected, found = expected.with_layout(*layouts), found.with_layout(*layouts)
        assert_same_bits(found, expected)


def test_prepare_reads_a_misaligned_view():
    plain = cutjit.quantize(normal(5, 96), "nvfp4")
    data, scales = (
        torch.nn.functional.pad(part, (1, 2)).cuda()[:, 1:-2] for part in (plain.data, plain.scales)
    )

    found = cutjit.prepare(cutjit.BlockScaled(data, scales, "nvfp4", global_scale=plain.global_scale))

    assert_same_bits(found, cutjit.prepare(plain))


def test_kernels_requested_by_config():
    x = normal(40, 96)
    plain = cutjit.quantize(x, "nvfp4", global_scale=0.1)
    quantizer = cutjit.get_kernel(op="quantize", a="bf16", out_dtype="nvfp4", out_scale_layout="row_major")
    converter = cutjit.get_kernel(
        op="quantize", a="nvfp4", a_scale_layout="row_major", out_layout="prepared", out_scale_layout="128x4"
    )

    assert_same_bits(quantizer(x.cuda(), global_scale=0.1), plain)
    assert_same_bits(converter(plain.to("cuda")), cutjit.prepare(plain))
    with pytest.raises(cutjit.OperandError, match="reads bfloat16 values, but got float16"):
        quantizer(x.cuda().half())
    with pytest.raises(cutjit.OperandError, match="reads row_major data"):
        converter(cutjit.prepare(plain).to("cuda"))


def test_the_operator_passes_opcheck():
    x = normal(40, 96).cuda()
    for given in [(None, None), (None, 0.5), (torch.full((40,), 0.5, device="cuda"), None)]:
        torch.library.opcheck(torch.ops.cutjit.quantize, (x, "nvfp4", "128x4", None, *given))


def test_a_negative_global_scale_on_the_gpu_leaves_the_block_scales_unsigned():
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).cuda()
    factor = torch.tensor(0.01, device="cuda")
    positive, negative = (cutjit.quantize(x, "nvfp4", global_scale=g) for g in (factor, -factor))
    assert torch.equal(negative.scales, positive.scales)
    assert torch.equal(negative.dequantize(torch.float32), positive.dequantize(torch.float32))
