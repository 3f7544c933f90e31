"""`scaled_mm` and the leaderboard examples, called by their own conventions."""

import runpy
from pathlib import Path

import pytest
import reference
import torch
from programs import Case
from reference import assert_product, random_operand, random_tensor

import cutjit

LEADERBOARD = Path(__file__).parents[2] / "examples" / "leaderboard"
FP4, E4M3, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
# On a GPU, the shape whose kernels other tests build anyway; on the emulated one, a quick shape.
M, N, K = (127, 464, 2880) if torch.cuda.is_available() else (127, 48, 192)


def custom_kernel(name):
    return runpy.run_path(str(LEADERBOARD / f"{name}.py"))["custom_kernel"]


def batch_last(batch, rows, k, seed=0):
    """Values, and their data, plain scales and permuted scales as the leaderboard passes them."""
    values = random_operand("nvfp4", batch, rows, k, seed=seed + rows)
    swizzled = random_operand("nvfp4", batch, rows, k, seed=seed + rows, scale_layout="128x4").scales
    permuted = (
        swizzled.view(E4M3).view(batch, -(-rows // 128), -(-k // 64), 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    )
    return values, values.data.view(FP4).permute(1, 2, 0), values.scales.view(E4M3).permute(1, 2, 0), permuted


def result(batch, m, n):
    return torch.empty(batch, m, n, dtype=torch.float16, device=reference.DEVICE).permute(1, 2, 0)


def interleaved(a, b):
    return [part for pair in zip(a[1:], b[1:], strict=True) for part in pair]


@pytest.mark.parametrize("batch", [1, 2])
def test_leaderboard_nvfp4_gemm(batch):
    a, b, c = batch_last(batch, M, K), batch_last(batch, N, K), result(batch, M, N)
    assert custom_kernel("nvfp4_gemm")((*interleaved(a, b), c)) is c
    assert_product(c.permute(2, 0, 1), a[0], b[0])


def dual_gemm(batch, m, n, k):
    """The leaderboard's `data`, and a check of its result."""
    a, gate, up = batch_last(batch, m, k), batch_last(batch, n, k), batch_last(batch, n, k, seed=1)
    parts = [part for triple in zip(a[1:], gate[1:], up[1:], strict=True) for part in triple]
    case = Case("silu(gate) * up", a[0], (gate[0], up[0]))
    return (*parts, result(batch, m, n)), lambda c: case.check(c.permute(2, 0, 1))


def test_leaderboard_nvfp4_dual_gemm():
    data, check = dual_gemm(2, M, N, 192)
    check(custom_kernel("nvfp4_dual_gemm")(data))


@pytest.mark.parametrize("batch", [1, 3])
def test_leaderboard_nvfp4_gemv(batch):
    a, b, c = batch_last(batch, N, K), batch_last(batch, 128, K), result(batch, N, 1)
    assert custom_kernel("nvfp4_gemv")((*interleaved(a, b), c)) is c
    assert_product(c.permute(2, 0, 1), a[0], b[0][:, :1])


def test_leaderboard_nvfp4_group_gemm():
    sizes = [(80, 512, 256, 1), (176, 256, 1024, 1), (40, 384, 512, 2)]
    groups = [
        (batch_last(batch, m, k), batch_last(batch, n, k), result(batch, m, n)) for m, n, k, batch in sizes
    ]
    data = (
        [(a[1], b[1], c) for a, b, c in groups],
        [(a[2].cpu(), b[2].cpu()) for a, b, _ in groups],
        [(a[3], b[3]) for a, b, _ in groups],
        sizes,
    )
    for returned, (a, b, c) in zip(custom_kernel("nvfp4_group_gemm")(data), groups, strict=True):
        assert returned is c
        assert_product(c.permute(2, 0, 1), a[0], b[0])


def test_leaderboard_mxfp4_mm():
    x = random_tensor("bfloat16", 32, 512)
    b = random_operand("mxfp4", 2880, 512, data_layout="aiter", scale_layout="aiter")
    out = custom_kernel("mxfp4_mm")((x, None, None, b.data.view(FP4), b.scales.view(E8M0)))
    assert out.dtype == torch.bfloat16
    assert_product(out, reference.quantized(x, "mxfp4"), b)


@pytest.mark.parametrize(
    ("format", "scale_dtype", "has_bias"), [("nvfp4", E4M3, False), ("mxfp4", E8M0, True)]
)
def test_scaled_mm_on_fp4(format, scale_dtype, has_bias):
    a, b = (random_operand(format, rows, K, scale_layout="128x4") for rows in (M, N))
    bias = {"bias": random_tensor("float16", N)} if has_bias else {}
    scales = (each.scales.view(scale_dtype).flatten() for each in (a, b))
    out = cutjit.scaled_mm(a.data.view(FP4), b.data.view(FP4).t(), *scales, out_dtype=torch.float16, **bias)
    assert_product(out, a, b, **bias)


@pytest.mark.parametrize("shapes", [((), ()), ((M, 1), (1, N))], ids=["per_tensor", "per_row"])
def test_scaled_mm_on_fp8(shapes):
    a, b, bias = random_tensor(E4M3, M, K), random_tensor(E4M3, N, K), random_tensor("bfloat16", N)
    scale_a, scale_b = (random_tensor("float32", *shape).abs() for shape in shapes)
    out = torch.empty(M, N, dtype=torch.bfloat16, device=reference.DEVICE)
    assert cutjit.scaled_mm(a, b.t(), scale_a, scale_b, bias, out=out) is out
    scaled = a.double() * scale_a, b.double() * scale_b.t()
    assert_product(out, *scaled, bias=bias, sum_ulp=reference.HOPPER_FP8_ULP)


@pytest.mark.parametrize(
    "formats", [("fp8_1x128", "fp8_128x128"), ("fp8_1x128", "fp8_1x128"), ("fp8_128x128", "fp8_1x128")]
)
def test_scaled_mm_on_fp8_in_blocks(formats):
    a, b = random_operand(formats[0], 140, 400), random_operand(formats[1], 272, 400)
    scale_a, bias = a.scales.t().contiguous().t(), random_tensor("bfloat16", 272)
    out = cutjit.scaled_mm(
        a.data.view(E4M3), b.data.view(E4M3).t(), scale_a, b.scales.t(), bias, None, bias.dtype
    )
    assert_product(out, a, b, bias=bias, sum_ulp=4 * reference.HOPPER_FP8_ULP)
