"""Every part of the portable family, through configs that between them use each kind of each part."""

import itertools

import pytest
import reference
import torch
import warp_cases as cases

EXACT = [
    "a=nvfp4 b=nvfp4 schedule=mma_32 tile=64x128x128",
    "a=nvfp4 b=nvfp4 schedule=mma_64 tile=16x64x512 split_k=3 a_scale_layout=128x4 b_scale_layout=aiter",
    "a=mxfp4 b=mxfp4 schedule=mma_32 tile=32x256x128 a_scale_layout=aiter b_layout=prepared",
    "a=bfloat16 b=nvfp4 schedule=mma_32 tile=16x64x1024 b_layout=prepared",
    "a=float16 b=mxfp4 schedule=mma_16 tile=8x32x256",
]
FUSED = [
    "a=bfloat16 b=mxfp4 schedule=mma_16 tile=16x64x512 quantize_a=fused b_layout=aiter b_scale_layout=aiter",
    "a=float16 b=nvfp4 schedule=mma_32 tile=8x32x512 quantize_a=fused b_scale_layout=128x4",
]
BY_OFFSETS = "grouping=offsets a=nvfp4 b=nvfp4 schedule=mma_32 tile=32x64x256 split_k=2 a_scale_layout=128x4"
BY_LIST = "grouping=list a=bfloat16 b=nvfp4 schedule=mma_32 tile=16x64x256"


def kernel_of(fields):
    if "split_k" in fields and torch.cuda.get_device_capability() < (9, 0):
        fields += " split_k=1"  # There are no clusters.
    return cases.kernel_of("grouped_gemm" if "grouping" in fields else "gemm", fields, out_dtype="float32")


@pytest.mark.parametrize("fields", EXACT + FUSED)
def test_shapes(fields):
    kernel = kernel_of(fields)
    config = kernel.config
    for batch, m, n, k in [
        (1, 64, 256, 2048),
        (1, 1, 1, 1),  # Fewer slices than teams.
        (2, 129, 464, 2880),
        (3, 37, 131, 1040),  # For NVFP4, half a piece at the end.
        (1, 1100, 300, 160),  # More than one band of tiles.
        (2, 5, 7, 0),
    ]:
        n, k = cases.storable(config, "b", n, k)
        a = multiplied = cases.operand(config, "a", batch, m, k, global_scale=cases.factors(batch, m))
        b = cases.operand(config, "b", batch, n, k, global_scale=cases.factors(batch, n))
        factor = cases.factors(batch, m) / 100 if config.quantize_a and config.b == "nvfp4" else None
        if config.quantize_a and k:
            multiplied = reference.quantized(a, config.b, global_scale=factor)
        out = cases.poisoned(config, batch, m, n)
        kernel(a, b, out=out, a_global_scale=factor)
        reference.assert_product(out, multiplied, b)


@pytest.mark.parametrize("fields", EXACT)
def test_every_code_and_scale_is_exact(fields):
    kernel = kernel_of(fields)
    config = kernel.config
    b = cases.every_value(config, "b")
    assert torch.equal(kernel(cases.identity(config, "a"), b).double(), reference.decode(b).T)
    if config.a == config.b:
        a = cases.every_value(config, "a")
        assert torch.equal(kernel(a, cases.identity(config, "b")).double(), reference.decode(a))


def test_every_float16_meets_mxfp4_exactly():
    kernel = kernel_of(EXACT[4])
    ones = cases.identity(kernel.config, "b")
    halves = torch.arange(1 << 16, device="cuda").to(torch.int16).view(torch.float16)
    finite = halves[halves.isfinite()].view(-1, 64)
    assert torch.equal(kernel(finite, ones), finite.float())
    others = halves[~halves.isfinite()]
    rows = torch.nn.functional.pad(others[:, None], (0, 63))
    torch.testing.assert_close(kernel(rows, ones)[:, 0], others.float(), equal_nan=True)


@pytest.mark.parametrize(("data_offset", "scale_offset"), [(16, 2), (8, 2), (16, 1)])
def test_views_read_nothing_around_them(data_offset, scale_offset):
    kernel = kernel_of(EXACT[0])
    for k in (288, 272):
        a, b = cases.operand(kernel.config, "a", 2, 21, k), cases.operand(kernel.config, "b", 2, 35, k)
        views = [cases.inside_nan(matrix, data_offset, scale_offset) for matrix in (a, b)]
        reference.assert_product(kernel(*views), a, b)


def test_epilogue():
    kernel = cases.kernel_of("gemm", EXACT[3], epilogue=cases.EVERY_OPERAND)
    a = cases.operand(kernel.config, "a", 2, 19, 512)
    b = cases.operand(kernel.config, "b", 2, 77, 512, global_scale=0.3)
    operands = {
        "alpha": cases.factors(),
        "beta": -0.375,
        "bias": reference.random_tensor("bfloat16", 77),
        "c": reference.random_tensor("bfloat16", 2, 19, 77),
        "col_scale": cases.factors(77),
        "row_scale": cases.factors(19),
    }
    expected = reference.gemm(a, b, cases.EVERY_OPERAND, **operands)
    reference.assert_matches(kernel(a, b, **operands, out=operands["c"]), expected)


@pytest.mark.parametrize("rows", [[80, 176, 1, 600], [0, 5, 0, 33, 17] * 15 + [0], [0, 0]])
def test_groups_by_offsets(rows):
    kernel = kernel_of(BY_OFFSETS)
    m, groups = sum(rows) + 9, len(rows)
    a = cases.operand(kernel.config, "a", m, 400, global_scale=cases.factors(m))
    b = cases.operand(kernel.config, "b", groups, 130, 400, global_scale=cases.factors(groups, 1))
    offsets = torch.tensor(list(itertools.accumulate(rows)), dtype=torch.int32, device="cuda")
    out = cases.poisoned(kernel.config, m, 130)
    kernel(a, b, offsets=offsets, out=out)
    reference.assert_matches(out[:-9], reference.grouped_gemm(a, b, offsets))
    assert out[-9:].isnan().all()


def test_senseless_offsets_stay_within_the_operands():
    kernel = kernel_of(BY_OFFSETS)
    a, b = cases.operand(kernel.config, "a", 50, 64), cases.operand(kernel.config, "b", 5, 16, 64)
    offsets = torch.tensor([-70, 40, 3, (1 << 31) - 1, 20], dtype=torch.int32, device="cuda")
    frame = cases.poisoned(kernel.config, 250, 16)
    kernel(a, b, offsets=offsets, out=frame[100:150])
    assert frame[:100].isnan().all() and frame[150:].isnan().all()


@pytest.mark.parametrize("repeats", [1, 12])
def test_groups_in_a_list(repeats):
    kernel = kernel_of(BY_LIST)
    shapes = [(1, 40, 130, 512), (1, 0, 8, 32), (3, 17, 65, 272), (1, 300, 9, 96), (1, 4, 4, 0)] * repeats
    a = [cases.operand(kernel.config, "a", batch, m, k) for batch, m, _, k in shapes]
    b = [cases.operand(kernel.config, "b", batch, n, k, global_scale=m + 0.5) for batch, m, n, k in shapes]
    outs = [cases.poisoned(kernel.config, *shape[:3]) for shape in shapes]
    kernel(a, b, out=outs)
    for out, one, other in zip(outs, a, b, strict=True):
        reference.assert_product(out, one, other)


@pytest.mark.parametrize("fields", [EXACT[1], EXACT[3]])
def test_repeats_are_bit_identical(fields):
    kernel = kernel_of(fields)
    a, b = cases.operand(kernel.config, "a", 16, 4096), cases.operand(kernel.config, "b", 4096, 4096)
    first = kernel(a, b)
    assert all(torch.equal(kernel(a, b), first) for _ in range(50))
