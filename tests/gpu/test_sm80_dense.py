"""The sm80_dense family against float64. Kernels for sm_80 run on every GPU, and widen fp8 themselves."""

import itertools

import pytest
import reference
import torch
import warp_cases as cases
from programs import EVERYTHING, Case, random_program
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit.codegen.family import Shape
from cutjit.deploy import selftest
from cutjit.runtime.builds import build_all

ON_GPU = torch.cuda.is_available()
M, N, K = (301, 464, 1184) if ON_GPU else (70, 80, 136)

PLAIN = [
    "a=bf16 b=bf16 tile=128x256x32",
    "a=fp16 b=fp16 tile=128x128x64 stages=3",
    "a=bf16 b=bf16 tile=16x64x64 split_k=3",
    "a=fp16 b=fp16 tile=32x32x32 stages=8",
    "a=e4m3 b=e5m2 tile=64x128x128",
    "a=e5m2 b=e4m3 tile=64x64x64 arch=sm_80",
]
WAYS = {
    "wide": {"schedule": "multistage", "tile": (128, 128, 32)},
    "split": {"schedule": "multistage", "tile": (32, 64, 64), "split_k": 2},
}


def kernel_of(fields, op="gemm", **more):
    return cases.kernel_of(op, fields, **{"schedule": "multistage", "out_dtype": "float32"} | more)


def sum_ulp(config):
    return reference.HOPPER_FP8_ULP * 4 * (config.a.startswith("float8") and config.arch != "sm_80")


def inside_nan(matrix):
    """As a view of aligned rows whose padding is NaN."""
    k = matrix.shape[-1]
    frame = torch.full((*matrix.shape[:-1], k + 16 - k % 16), torch.nan, device=matrix.device)
    return frame.to(matrix.dtype)[..., :k].copy_(matrix)


def tokens(*shape):
    return random_tensor("bfloat16", *shape, K) * K**-0.5


def weights(*shape):
    return random_tensor("bfloat16", *shape, K)


@pytest.mark.parametrize("fields", PLAIN)
def test_shapes(fields):
    kernel = kernel_of(fields)
    config = kernel.config
    shapes = [(1, M, N, K), (1, 1, 1, 1), (2, 37, 131, 333), (1, 16, 64, 640), (2, 5, 7, 0)]
    for batch, m, n, k in shapes + [(1, 2200, 300, 72)] * ON_GPU:  # More than one band of tiles.
        a, b = random_operand(config.a, batch, m, k), random_operand(config.b, batch, n, k)
        frame = cases.poisoned(config, batch, m + 2, n + 8)
        out = kernel(inside_nan(a), inside_nan(b), out=frame[:, 1:-1, 4:-4])
        assert_product(out, a, b, sum_ulp=sum_ulp(config))
        assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.slow
@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("e4m3", "e4m3"), ("fp16", "fp8_1x128")])
def test_every_tile(a, b):
    product = {"op": "gemm", "a": a, "b": b, "schedule": "multistage", "out_dtype": "float32"}
    kernels = [cutjit.get_kernel(config) for config in cutjit.configs(product, sweep="tile")]
    build_all(kernels)
    for kernel in kernels:
        selftest.check(kernel.config, Shape(M, N, K))


@pytest.mark.parametrize("fields", PLAIN[4:])
def test_every_fp8_number_is_exact(fields):
    kernel = kernel_of(fields)
    codes = torch.arange(256, device=reference.DEVICE).to(torch.uint8)
    for is_weight, (own, other) in enumerate(itertools.permutations((kernel.config.a, kernel.config.b))):
        numbers = torch.nn.functional.pad(codes[:, None], (3, 12)).view(getattr(torch, own))
        ones = torch.ones(1, 16, device=codes.device).to(getattr(torch, other))
        out = kernel(*(numbers, ones)[:: -1 if is_weight else 1])
        torch.testing.assert_close(out.flatten(), numbers[:, 3].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_operand_and_output(way):
    for batch, m, n in (((), M, N), ((2,), 9, N + 3), ((), 1, 1)):
        Case(EVERYTHING, tokens(*batch, m), weights(*batch, n)).check_twice(config=WAYS[way])


@pytest.mark.parametrize(("gating", "way"), [("pair", "wide"), ("halves", "split"), ("interleaved", "split")])
def test_gated_programs(gating, way):
    text = random_program(len(gating), is_gated=True)
    for batch, m, n in (((), M, N), ((2,), 3, N + 3)):
        b = (weights(*batch, n), weights(*batch, n)) if gating == "pair" else weights(*batch, 2 * n)
        Case(text, tokens(*batch, m), b, gating=gating).check_twice(config=WAYS[way])


def test_an_fp8_result_saturates_and_c_may_be_the_result():
    a, b, c = tokens(M), weights(N), random_tensor("float16", M, N)
    keywords = {"epilogue": "acc * 300", "config": WAYS["split"]}
    exact = cutjit.gemm(a, b, out_dtype="float32", **keywords)
    found = cutjit.gemm(a, b, out_dtype="float8_e4m3fn", **keywords)
    assert exact.max() > 500 and torch.equal(found.float(), exact.clamp(-448, 448).to(found.dtype).float())
    expected = reference.gemm(a, b, "acc + c", c=c)
    reference.assert_matches(
        cutjit.gemm(a, b, epilogue="acc + c", c=c, out=c, config=WAYS["split"]), expected
    )


def test_groups_by_offsets_reduce_apart_and_stay_within_the_operands():
    ends = [0, 5, 5, M - 12, M - 3]
    case = Case(EVERYTHING, tokens(M), weights(len(ends), N), op="grouped_gemm", ends=ends)
    case.check_twice(config=WAYS["split"])

    kernel = kernel_of("a=bf16 b=bf16 tile=64x64x64", "grouped_gemm")
    offsets = torch.tensor([-70, 40, 3, (1 << 31) - 1, 20], dtype=torch.int32, device=reference.DEVICE)
    frame = cases.poisoned(kernel.config, 250, 16)
    kernel(tokens(50), weights(5, 16), offsets=offsets, out=frame[100:150])
    assert frame[:100].isnan().all() and frame[150:].isnan().all()


@pytest.mark.parametrize("repeats", [1, 3])
def test_groups_in_a_list(repeats):
    kernel = kernel_of("a=bf16 b=bf16 tile=16x64x64 split_k=2 grouping=list", "grouped_gemm")
    shapes = [(1, 40, 130, 200), (1, 0, 8, 32), (3, 17, 65, 77), (1, 4, 4, 0)] * repeats
    a = [random_tensor("bfloat16", batch, m, k) for batch, m, _, k in shapes]
    b = [random_tensor("bfloat16", batch, n, k) for batch, _, n, k in shapes]
    for out, one, other in zip(kernel(a, b), a, b, strict=True):
        assert_product(out, one, other)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("fields", PLAIN[:3])
def test_a_large_product_repeats_bit_for_bit(fields):
    kernel = kernel_of(fields)
    a, b = random_operand(kernel.config.a, 1024, 4100), random_operand(kernel.config.b, 4096, 4100)
    first = kernel(a, b)
    assert_product(first, a, b)
    assert all(torch.equal(kernel(a, b), first) for _ in range(20))
