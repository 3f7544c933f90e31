"""Products whose operands are decoded first, or scaled within the mainloop, against float64."""

import expert_layers
import pytest
import reference
import torch
import warp_cases as cases
from programs import EVERYTHING, Case
from reference import assert_matches, assert_product, random_operand, random_tensor

import cutjit
from cutjit.runtime.launch.rewriting import Decoder
from cutjit.runtime.schedule.steps import Decode

ON_GPU = torch.cuda.is_available()
M, N, K = (301, 464, 4288) if ON_GPU else (19, 48, 320)

DENSE = {"schedule": "multistage", "tile": (32, 64, 64)}
DECODED = DENSE | {"decoding": "separate"}
PREPARED = {"data_layout": "prepared", "scale_layout": "128x4"}
AITER = {"data_layout": "aiter", "scale_layout": "aiter"}

PAIRS = [
    ("bfloat16", {}, "nvfp4", PREPARED),
    ("float16", {}, "nvfp4", AITER),
    ("bfloat16", {}, "mxfp4", {}),
    ("nvfp4", {}, "nvfp4", {}),
    ("mxfp8", {}, "mxfp8", {"scale_layout": "128x4"}),
    ("mxfp8", {}, "mxfp4", AITER),
    ("float8_e4m3fn", {"data_layout": "column_major"}, "float8_e5m2", {}),
    ("bfloat16", {}, "fp8_rowwise", {}),
    ("fp8_rowwise", {}, "fp8_rowwise", {}),
]
SCALED_IN_THE_MAINLOOP = [
    "a=bfloat16 b=fp8_128x128 tile=128x128x64",
    "a=bfloat16 b=fp8_128x128 tile=16x64x64 split_k=3 arch=sm_80",
    "a=float16 b=fp8_rowwise tile=32x64x64",
    "a=fp8_1x128 b=fp8_128x128 tile=64x128x128",
    "a=fp8_128x128 b=fp8_1x128 tile=32x64x64 arch=sm_80",
]


def operand(format, *shape, **layouts):
    factors = {"global_scale": cases.factors(*shape[:-1])} if format == "nvfp4" else {}
    return random_operand(format, *shape, **layouts, **factors)


def product(a, b, config=DECODED):
    return cutjit.gemm(a, b, out_dtype="float32", config=config)


@pytest.mark.parametrize(("a", "a_layouts", "b", "b_layouts"), PAIRS)
def test_each_pair_of_formats(a, a_layouts, b, b_layouts):
    ragged = 3 * ("mx" not in b and b != "nvfp4")
    for a_rows, b_rows, k in [
        ((M,), (N,), K),
        ((2, 5), (2, 16), 64 + ragged),
        ((3, 1), (32,), 64),
        ((2,), (16,), 0),
    ]:
        x, w = operand(a, *a_rows, k, **a_layouts), operand(b, *b_rows, k, **b_layouts)
        assert_product(product(x, w), x, w)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("a", "a_layouts", "b", "b_layouts"), [PAIRS[0], *PAIRS[4:6], PAIRS[7]])
def test_the_dense_kernel_that_selection_takes(a, a_layouts, b, b_layouts):
    x, w = operand(a, M, K, **a_layouts), operand(b, 3, N, K, **b_layouts)
    assert_product(product(x, w[0], {"decoding": "separate"}), x, w[0])
    offsets = torch.tensor([100, 100, M - 7], dtype=torch.int32, device="cuda")
    out = cutjit.grouped_gemm(x, w, offsets=offsets, out_dtype="float32", config={"decoding": "separate"})
    assert_matches(out[:-7], reference.grouped_gemm(x, w, offsets))


@pytest.mark.parametrize("arch", [None, "sm_80"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_every_code_under_every_scale(format, arch):
    """A's powers of two bring each product within float32, so that the result must be exact."""
    device, k = reference.DEVICE, 256 if format == "mxfp8" else 32
    codes = (torch.arange(k, device=device) % (256 if format == "mxfp8" else 16)).to(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    scales = torch.arange(256, device=device).to(torch.uint8)
    scales = scales if ON_GPU or format != "mxfp8" else torch.cat([scales[:12], scales[-12:]])
    for half, power in zip(scales.chunk(2), (2.0**40, 2.0**-40), strict=True):
        blocks = half[:, None].repeat(1, k // reference.BLOCKS[format])
        w = reference.encode(codes.repeat(len(half), 1), blocks, format)
        out = product(torch.eye(k, device=device).bfloat16() * power, w, DECODED | {"arch": arch})
        torch.testing.assert_close(
            out.double(), reference.decode(w).T * power, rtol=0, atol=0, equal_nan=True
        )


def test_a_row_may_hold_zeros_and_scales_that_are_243_octaves_apart():
    device = reference.DEVICE
    codes = (
        torch.tensor([0x01, 0x7E, 0x00], dtype=torch.uint8, device=device).repeat_interleave(32).repeat(3, 1)
    )
    scales = torch.tensor([[0, 243, 0], [11, 254, 0], [3, 246, 0]], dtype=torch.uint8, device=device)
    w = reference.encode(codes, scales, "mxfp8")
    x = torch.zeros(2, 96, dtype=torch.bfloat16, device=device)
    x[0, 0], x[1, 32] = 2.0**60, 2.0**-60
    assert torch.equal(product(x, w).double(), x.double() @ reference.decode(w).T)


@pytest.mark.parametrize("layouts", [{}, PREPARED, AITER])
def test_widening_keeps_every_value(layouts):
    """Only Blackwell's products have this step, but any GPU can run it."""
    w = operand("mxfp4", 2, 32, K, **layouts)
    kernel = cutjit.get_kernel(op="decode", a="mxfp4", out_dtype="mxfp8", a_layout=w.data_layout)
    wide = Decoder(Decode("b", "b.decoded", kernel.resolved), 0)({"b": w})
    assert wide.format == "mxfp8" and torch.equal(reference.decode(wide), reference.decode(w))


@pytest.mark.parametrize("fusion", [None, "separate"])
@pytest.mark.parametrize("gating", ["pair", "halves", "interleaved"])
def test_gated_groups(gating, fusion):
    ends = [0, 9, 9, M - 3]
    rows = (len(ends), N if gating == "pair" else 2 * N, K)
    w = (operand("nvfp4", *rows), operand("nvfp4", *rows)) if gating == "pair" else operand("nvfp4", *rows)
    text = "out = silu(gate * 0.01 + a_factor[n]) * up; squares[m] = sum(out * out)"
    case = Case(text, operand("nvfp4", M, K), w, op="grouped_gemm", gating=gating, ends=ends)
    case.check(case.call(config=DECODED | {"fusion": fusion}))


def test_a_program_a_list_and_a_quantised_a():
    Case(EVERYTHING, operand("mxfp8", 2, M, K), operand("mxfp8", N, K)).check_twice(config=DECODED)

    shapes = [(7, 18, 64), (0, 16, 32), (M, 5, 96)]
    a, b = ([operand("mxfp8", shape[side], shape[2]) for shape in shapes] for side in (0, 1))
    for out, x, w in zip(cutjit.grouped_gemm(a, b, config=DECODED), a, b, strict=True):
        assert_product(out, x, w)

    x, w = random_tensor("bfloat16", M, K), operand("nvfp4", N, K)
    out = cutjit.gemm(x, w, quantize_a=True, out_dtype="float32", config=DECODED)
    assert_product(out, reference.quantized(x, "nvfp4"), w)


@pytest.mark.parametrize("fields", SCALED_IN_THE_MAINLOOP)
def test_float32_scales(fields):
    kernel = cases.kernel_of("gemm", fields, schedule="multistage", out_dtype="float32")
    config = kernel.config
    sum_ulp = 4 * reference.HOPPER_FP8_ULP * ("fp8" in config.a and config.arch != "sm_80")
    for batch, m, n, k in [(1, M + 120, N + 100, K + 7), (2, 3, 5, 128), (1, 2, 2, 0)]:
        a, b = operand(config.a, batch, m, k), operand(config.b, batch, n, k)
        assert_product(kernel(a, b), a, b, sum_ulp=sum_ulp)


@pytest.mark.parametrize("gating", ["pair", "halves"])
def test_float32_scales_of_gated_groups(gating):
    ends, n = [9, 9, M - 3], 100  # The rows of `up` start within a block of scales, and end in the next.
    rows = (len(ends), n if gating == "pair" else 2 * n, K)
    w = (
        tuple(operand("fp8_128x128", *rows) for _ in range(2))
        if gating == "pair"
        else operand("fp8_128x128", *rows)
    )
    case = Case("silu(gate) * up", operand("bfloat16", M, K), w, op="grouped_gemm", gating=gating, ends=ends)
    case.check(case.call(config=DENSE))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_captured_graph_decodes_the_groups_that_its_offsets_now_name():
    a, b = operand("mxfp8", M, K), operand("mxfp4", 3, N, K)
    offsets = torch.tensor([M, M, M], dtype=torch.int32, device="cuda")
    cutjit.grouped_gemm(a, b, offsets=offsets, config=DECODED)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cutjit.grouped_gemm(a, b, offsets=offsets, config=DECODED)
    offsets.copy_(torch.tensor([0, 40, M]))
    graph.replay()
    assert_matches(out, reference.grouped_gemm(a, b, offsets))


@pytest.mark.parametrize(("format", "config"), [("nvfp4", DECODED), ("mxfp8", None), ("fp8_128x128", None)])
def test_an_expert_layer(format, config):
    for tokens in (1, 20):
        layer = expert_layers.with_biases(expert_layers.random_layer(tokens, 5, 2, 160, 96, format))
        expert_layers.check(layer, config=config and (config, config))
