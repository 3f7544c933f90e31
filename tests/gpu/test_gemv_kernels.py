"""Every part of the gemv family, through configs that between them use each kind of each part."""

import pytest
import reference
import torch
import warp_cases as cases

import cutjit

KERNELS = [
    "schedule=gemv_dp4a a=nvfp4 b=nvfp4 tile=8x1x2048",
    "schedule=gemv_dp4a a=nvfp4 b=nvfp4 tile=32x1x256 a_scale_layout=128x4 b_scale_layout=128x4",
    "schedule=gemv_dp4a a=mxfp4 b=mxfp4 tile=4x1x4096 a_scale_layout=128x4",
    "schedule=gemv_mma a=nvfp4 b=nvfp4 tile=32x1x1024 a_layout=prepared b_scale_layout=aiter",
    "schedule=gemv_mma a=nvfp4 b=bfloat16 tile=8x1x2048",
    "schedule=gemv_mma a=mxfp4 b=float16 tile=16x1x512 a_layout=aiter a_scale_layout=aiter",
]


def kernel_of(fields):
    return cases.kernel_of("gemv", fields, out_dtype="float32")


@pytest.mark.parametrize("fields", KERNELS)
def test_shapes(fields):
    kernel = kernel_of(fields)
    config = kernel.config
    for batch, m, k in [(1, 256, 4096), (1, 1, 1), (3, 131, 1040), (2, 37, 2880), (1, 300, 9008), (2, 5, 0)]:
        m, k = cases.storable(config, "a", m, k)
        a = cases.operand(config, "a", batch, m, k, global_scale=cases.factors(batch, m))
        b = cases.operand(config, "b", batch, 1, k, global_scale=cases.factors(batch, 1))
        out = cases.poisoned(config, batch, m)
        kernel(a, b, out=out)
        reference.assert_matches(out, reference.gemv(a, b))


@pytest.mark.parametrize("fields", KERNELS)
def test_every_code_and_scale_is_exact(fields):
    kernel = kernel_of(fields)
    a, identity = cases.every_value(kernel.config, "a"), cases.identity(kernel.config, "b")
    layout = kernel.config.b_scale_layout
    vectors = [identity[i : i + 1].with_layout(layout) if layout else identity[i] for i in range(64)]
    columns = [kernel(a, vector).flatten() for vector in vectors]
    assert torch.equal(torch.stack(columns, dim=1).double(), reference.decode(a))


@pytest.mark.parametrize(("data_offset", "scale_offset"), [(16, 2), (8, 2), (16, 1)])
def test_views_read_nothing_around_them(data_offset, scale_offset):
    kernel = kernel_of(KERNELS[0])
    for k in (1056, 1040):
        a, b = (cases.operand(kernel.config, side, 2, rows, k) for side, rows in (("a", 21), ("b", 1)))
        views = [cases.inside_nan(matrix, data_offset, scale_offset) for matrix in (a, b)]
        reference.assert_matches(kernel(views[0], b), reference.gemv(a, b))
        reference.assert_matches(kernel(a, views[1]), reference.gemv(a, b))


def test_epilogue():
    kernel = cases.kernel_of("gemv", KERNELS[0], out_dtype="float16", epilogue=cases.EVERY_OPERAND)
    a = cases.operand(kernel.config, "a", 2, 77, 512, global_scale=0.3)
    b = cases.operand(kernel.config, "b", 2, 1, 512, global_scale=cases.factors())
    operands = {
        "alpha": cases.factors(),
        "beta": -0.375,
        "bias": reference.random_tensor("float16", 77),
        "c": reference.random_tensor("float16", 2, 77),
        "col_scale": cases.factors(1),
        "row_scale": cases.factors(77),
    }
    expected = reference.gemv(a, b, cases.EVERY_OPERAND, **operands)
    reference.assert_matches(kernel(a, b, **operands, out=operands["c"]), expected)


def test_a_chain_of_launches_waits_for_its_inputs():
    """Each launch may start, and prefetch, while the one before is still writing its vector."""
    kernel = cases.kernel_of("gemv", KERNELS[4], out_dtype="bfloat16")
    a = cases.operand(kernel.config, "a", 4096, 4096, global_scale=1 / 64)
    vectors = reference.random_tensor("bfloat16", 9, 4096)

    def chain(between):
        vectors[1:] = torch.nan
        for i in range(8):
            kernel(a, vectors[i], out=vectors[i + 1])
            between()

    chain(torch.cuda.synchronize)
    expected = vectors.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(vectors, expected)


def test_the_last_rows_of_more_than_2_to_the_32_elements():
    kernel = kernel_of(KERNELS[0])
    m, k = (1 << 19) + 9, 16384
    tail, vector = cases.operand(kernel.config, "a", 20, k), cases.operand(kernel.config, "b", k)
    data, scales = tail.data.new_zeros(m, k // 2), tail.scales.new_zeros(m, k // 16)
    data[-20:], scales[-20:] = tail.data, tail.scales
    out = kernel(cutjit.BlockScaled(data, scales, "nvfp4"), vector)
    reference.assert_matches(out[-20:], reference.gemv(tail, vector))
    assert not out[:-20].any()
