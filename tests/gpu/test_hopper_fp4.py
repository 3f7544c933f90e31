"""Every part of the Hopper FP4 kernel, through configs that between them use each kind of each part."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch

import cutjit
from cutjit.codegen.family import Shape
from cutjit.deploy import selftest
from cutjit.deploy.probes import make_probe

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

EVERY_OPERAND = "gelu(alpha * acc * row_scale + bias) * col_scale + beta * c"
EVERY_FUNCTION = (
    "relu(acc) + gelu_tanh(acc) * silu(bias) - sigmoid(c) / (2 + abs(tanh(acc)))"
    " + min(acc, c) + max(-acc, bias) + clamp(acc, -0.5, 1)"
)
PREPASS = "schedule=decode_prepass"
STREAM_K = "tile_scheduler=stream_k"
DENSE = [
    f"{PREPASS} a=nvfp4 b=nvfp4 tile=128x128x128 split_k=2 out_dtype=float16",
    "a=nvfp4 b=nvfp4 tile=128x256x128 split_k=4 out_dtype=float16",
    f"{STREAM_K} {PREPASS} a=nvfp4 b=nvfp4 tile=128x192x128 a_scale_layout=aiter out_dtype=float32",
    f"{STREAM_K} a=bfloat16 b=mxfp4 tile=16x128x128",
    f"{STREAM_K} a=float16 b=nvfp4 tile=96x256x128 b_layout=prepared",
    "a=mxfp4 b=mxfp4 tile=32x192x128 split_k=3 b_layout=aiter b_scale_layout=aiter",
    f"{PREPASS} a=float16 b=nvfp4 tile=256x128x128 quantize_a=fused split_k=3",
    "a=nvfp4 b=nvfp4 tile=64x128x128 out_dtype=float32 stages=2",
    "a=nvfp4 b=nvfp4 tile=96x64x128 split_k=3 a_scale_layout=128x4 b_scale_layout=128x4",
    "a=nvfp4 b=nvfp4 tile=16x256x128 stages=4 a_scale_layout=aiter b_scale_layout=aiter",
    "a=mxfp4 b=mxfp4 tile=8x128x128 split_k=8",
    "a=mxfp4 b=mxfp4 tile=192x128x128 a_scale_layout=aiter b_scale_layout=128x4",
    "a=float16 b=nvfp4 tile=192x64x128 split_k=2",
    "a=bfloat16 b=mxfp4 tile=16x128x128",
    "a=bfloat16 b=nvfp4 tile=128x256x128 b_layout=prepared",
    "a=float16 b=nvfp4 tile=32x64x128 b_layout=prepared b_scale_layout=row_major split_k=2",
    "a=bfloat16 b=mxfp4 tile=8x128x128 b_layout=prepared stages=4",
    "a=bfloat16 b=mxfp4 tile=8x64x128 quantize_a=fused b_layout=aiter b_scale_layout=aiter split_k=2",
    "a=float16 b=mxfp4 tile=64x128x128 quantize_a=fused scale_rounding=ceil",
    "a=bfloat16 b=mxfp4 tile=16x64x128 quantize_a=fused scale_rounding=floor",
    "a=bfloat16 b=nvfp4 tile=32x128x128 quantize_a=fused",
    "a=float16 b=nvfp4 tile=8x64x128 quantize_a=fused",
    f"{PREPASS} a=mxfp4 b=mxfp4 tile=128x256x128 a_scale_layout=128x4",
    f"{PREPASS} a=bfloat16 b=nvfp4 tile=256x128x128",
    f"{PREPASS} a=bfloat16 b=mxfp4 tile=64x128x128 quantize_a=fused",
]
GROUPED = [
    f"{STREAM_K} {PREPASS} grouping=offsets a=nvfp4 b=nvfp4 tile=128x128x128 a_scale_layout=128x4",
    f"{STREAM_K} grouping=offsets a=bfloat16 b=mxfp4 tile=16x128x128",
    f"{STREAM_K} grouping=list a=bfloat16 b=nvfp4 tile=64x192x128 b_layout=prepared",
    "grouping=offsets a=nvfp4 b=nvfp4 tile=128x256x128 a_scale_layout=128x4 b_scale_layout=128x4",
    "grouping=offsets a=mxfp4 b=mxfp4 tile=32x128x128 split_k=2",
    "grouping=offsets a=bfloat16 b=mxfp4 tile=16x128x128 b_layout=prepared",
    "grouping=list a=nvfp4 b=nvfp4 tile=128x256x128",
    "grouping=list a=bfloat16 b=nvfp4 tile=64x128x128 b_layout=prepared split_k=2",
    f"{PREPASS} grouping=offsets a=bfloat16 b=nvfp4 tile=96x256x128 quantize_a=fused",
    f"{PREPASS} grouping=list a=nvfp4 b=nvfp4 tile=96x256x128 out_dtype=float16",
    f"{PREPASS} grouping=offsets a=float16 b=nvfp4 tile=192x128x128 a_layout=indexed b_layout=prepared",
]
NARROWING = [
    f"{PREPASS} a=nvfp4 b=nvfp4 tile=128x192x128 a_scale_layout=128x4 b_scale_layout=128x4",
    "a=bfloat16 b=mxfp4 tile=96x192x128 b_layout=prepared b_scale_layout=row_major",
]


def kernel_of(op, fields, **more):
    named = dict(field.split("=") for field in fields.split())
    return cutjit.get_kernel({"schedule": "decode", **named}, op=op, arch="sm_90a", **more)


def storable(config, m, n, k, **counts):
    """The least shape from this one up that the config's formats and layouts can hold."""
    k_multiple = {"aiter": 64, "prepared": 32}.get(config.b_layout, 16 if config.b == "nvfp4" else 32)
    return Shape(m, n + -n % (16 if config.b_layout == "aiter" else 1), k + -k % k_multiple, **counts)


@pytest.mark.parametrize("fields", DENSE)
def test_dense(fields):
    config = kernel_of("gemm", fields).config
    for m, n, k, batch in [
        (128, 512, 2048, 1),  # All by TMA.
        (1, 1, 1, 1),  # Fewer K tiles than the cluster has blocks.
        (129, 464, 2880, 2),  # Row-major scales that TMA cannot address.
        (37, 131, 1040, 3),  # An odd number of blocks.
        (2400, 4400, 256, 1),  # Many tiles for each block, in more than one band.
        (70, 100, 32768, 1),  # With stream-K, more helpers than a warp has lanes.
        (9, 300, 0, 2),
    ]:
        selftest.check(config, storable(config, m, n, k, batch=batch))


@pytest.mark.parametrize("fields", GROUPED)
def test_grouped(fields):
    kernel = kernel_of("grouped_gemm", fields)
    many = [0, 5, 0, 300, 17] * 15 + [0]
    for rows, n, k in [([80, 176, 1, 129], 512, 1024), (many, 130, 416), ([9, 3], 64, 2080), ([2, 1], 8, 0)]:
        shape = storable(kernel.config, sum(rows), n, k, groups=len(rows))
        assert make_probe(kernel.config, shape, group_rows=rows).fault_of(kernel) is None


@pytest.mark.parametrize("grouping", ["offsets", "list"])
@pytest.mark.parametrize("fields", NARROWING)
def test_the_groups_rows_decide_the_width_of_tiles(fields, grouping):
    """On 132 SMs these run narrow in one wave, wide in one, narrow in seven, and wide in six."""
    kernel = kernel_of("grouped_gemm", fields, grouping=grouping)
    tile_m = kernel.config.tile[0]
    for tile_rows in (4, 5, 28, 36):
        rows = [tile_m - 3, 0, (tile_rows - 1) * tile_m - 20]
        probe = make_probe(kernel.config, Shape(sum(rows), 4090, 672, groups=3), group_rows=rows)
        assert probe.fault_of(kernel) is None


@pytest.mark.parametrize("fields", [GROUPED[0], *(f"grouping=offsets {fields}" for fields in NARROWING)])
def test_groups_of_every_height(fields):
    kernel, rows = kernel_of("grouped_gemm", fields), [1, 48, 49, 64, 65, 80, 81, 96, 97, 112, 113, 128, 130]
    probe = make_probe(kernel.config, Shape(sum(rows), 400, 1024, groups=len(rows)), group_rows=rows)
    assert probe.fault_of(kernel) is None


def test_a_kernel_that_is_held_back_reads_the_offsets_that_the_kernel_before_it_wrote():
    """The slow product before it lets its successor start at once, and ends by writing the offsets' bits."""
    kernel = kernel_of("grouped_gemm", NARROWING[0], grouping="offsets")
    probe = make_probe(kernel.config, Shape(1024, 512, 2048, groups=4), group_rows=[100, 500, 24, 400])
    assert probe.fault_of(kernel) is None
    offsets, expected = probe.keywords["offsets"], probe.out.clone()
    writer = kernel_of("gemm", "a=float16 b=nvfp4 tile=8x64x128 out_dtype=float32 epilogue=0*acc+bias")
    slow = make_probe(writer.config, Shape(1, 4, 65536), has_global_scales=False)
    right, wrong = offsets.clone().view(torch.float32), torch.full_like(offsets, 1024).view(torch.float32)
    written = offsets.view(torch.float32).view(1, 4)
    writer(*slow.operands, bias=right, out=written)
    results = []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for bits in (wrong, right) * 5:
            writer(*slow.operands, bias=bits, out=written)
            results.append(kernel(*probe.operands, offsets=offsets))
    graph.replay()
    assert [torch.equal(result, expected) for result in results] == [False, True] * 5


@pytest.mark.parametrize(("epilogue", "sharing"), [(EVERY_OPERAND, STREAM_K), (EVERY_FUNCTION, "split_k=2")])
def test_epilogues(epilogue, sharing):
    kernel = kernel_of("gemm", f"a=nvfp4 b=nvfp4 tile=64x256x128 {sharing}", epilogue=epilogue)
    for shape in (Shape(70, 300, 512, batch=2), Shape(3, 33, 64)):
        for has_global_scales in (True, False):
            probe = make_probe(kernel.config, shape, has_global_scales=has_global_scales)
            assert probe.fault_of(kernel) is None


@pytest.mark.parametrize("fields", DENSE[:4])
def test_repeats_are_bit_identical(fields):
    kernel = kernel_of("gemm", fields)
    probe = make_probe(kernel.config, Shape(128, 4096, 4096), has_global_scales=False)
    assert probe.fault_of(kernel) is None
    for _ in range(50):
        assert torch.equal(kernel(*probe.operands), probe.out)


@pytest.mark.parametrize("fields", [DENSE[0], DENSE[2], DENSE[-2]])
def test_every_width_of_wgmma(fields):
    """A narrow layer gets the lowest tiles, to fill the SMs. One with a wave to each row gets the tallest."""
    config = kernel_of("gemm", fields).config
    for m in (1, 64, 65, 81, 97, 113, 128, 130, 161, 177, 200, 209, 225, 257):
        selftest.check(config, Shape(m, 400, 1024))
        selftest.check(config, Shape(m, 132 * 128, 256))


@pytest.mark.parametrize("fields", [DENSE[13], DENSE[16], DENSE[22]])
def test_large_and_small_mxfp4_scales_side_by_side(fields):
    """Scales above 2 take another way through the mainloop, for a warp's rows and one K tile at a time."""
    kernel, rows, k = kernel_of("gemm", fields), 512, 640
    config, generator = kernel.config, torch.Generator().manual_seed(0)
    scales = torch.randint(129, (rows, k // 32), generator=generator, dtype=torch.uint8)
    places = torch.randperm(scales.numel(), generator=generator)[:124]
    scales.view(-1)[places] = torch.arange(129, 253, dtype=torch.uint8)
    codes = torch.randint(16, (rows, k), generator=generator, dtype=torch.uint8)
    expected = reference.decode(reference.encode(codes, scales, "mxfp4")).float()
    scales[7, 5], expected[7] = reference.NAN_SCALE["mxfp4"], torch.nan
    weights = reference.encode(codes, scales, "mxfp4").to("cuda")
    identity = torch.eye(k, dtype=torch.bfloat16, device="cuda")
    if config.a == "mxfp4":
        identity = cutjit.quantize(identity, "mxfp4", scale_layout=config.a_scale_layout)
    if config.b_layout == "prepared":
        weights = cutjit.prepare(weights)

    found = kernel(identity, weights).cpu().T.float()

    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fields", DENSE[2:5])
def test_stream_k_needs_nothing_of_its_workspace(fields):
    """Launches in one graph share a workspace, and none may take the sums of the one before."""
    kernel = kernel_of("gemm", fields)
    probe = make_probe(kernel.config, Shape(48, 1000, 8192), has_global_scales=False)
    assert probe.fault_of(kernel) is None
    (a, b), expected = probe.operands, probe.out.clone()
    other = make_probe(kernel.config, Shape(40, 1000, 8192), has_global_scales=False).operands[0]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.full((32 << 20,), 255, dtype=torch.uint8, device="cuda")
        results = [kernel(x, b) for x in (a, other) * 10]
    for _ in range(5):
        graph.replay()
        assert all(torch.equal(result, expected) for result in results[::2])


def test_stream_k_launches_on_several_streams_do_not_block_each_other():
    kernel = kernel_of("gemm", DENSE[2])
    probe = make_probe(kernel.config, Shape(200, 3000, 8192), has_global_scales=False)
    assert probe.fault_of(kernel) is None
    results = []
    for stream in [torch.cuda.Stream(priority=-i) for i in range(3)] * 20:
        with torch.cuda.stream(stream):
            results.append(kernel(*probe.operands))
    torch.cuda.synchronize()
    assert all(torch.equal(result, probe.out) for result in results)


def test_a_new_thread_can_launch():
    kernel = kernel_of("gemm", DENSE[1])
    probe = make_probe(kernel.config, Shape(128, 256, 512), has_global_scales=False)
    assert probe.fault_of(kernel) is None
    probe.poison()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(probe.call(kernel)).result()
    assert probe.fault() is None


@pytest.mark.parametrize("stages", [2, 7])
def test_slow_reads_of_a_stage_are_not_overtaken_by_its_next_fill(stages):
    """aiter's layout and the widest N give the most bank conflicts; weights in L2 give the quickest fills."""
    fields = "a=bfloat16 b=mxfp4 tile=8x256x128 quantize_a=fused b_layout=aiter b_scale_layout=aiter"
    kernel = kernel_of("gemm", fields, split_k=2, stages=stages)
    probe = make_probe(kernel.config, Shape(384, 512, 2432, batch=2))
    for _ in range(100):
        assert probe.fault_of(kernel) is None
