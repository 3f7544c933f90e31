"""The rules and the generated source of the families that go through CUTLASS's collective builders."""

import pytest

import cutjit
from cutjit.codegen.family import Shape
from cutjit.runtime.schedule.calls import Call, Task
from cutjit.runtime.schedule.sequencing import steps_for
from cutjit.runtime.schedule.steps import Copy

HOPPER = {"op": "gemm", "a": "bf16", "b": "bf16", "arch": "sm_90a"}
HOPPER_FP8 = {**HOPPER, "a": "e4m3", "b": "e4m3"}
B200 = {"op": "gemm", "a": "nvfp4", "b": "nvfp4", "arch": "sm_100a", "schedule": "1sm"}
B200_DENSE = {**HOPPER, "arch": "sm_100a"}
RTX = {**B200, "arch": "sm_120a", "schedule": "cooperative"}
GATED = {"epilogue": "silu(gate) * up"}


@pytest.mark.parametrize(
    ("base", "fields", "words"),
    [
        (HOPPER, {"tile": "128x100x64"}, ["tile=128x100x64", "N of 16", "128x112x64", "128x96x64"]),
        (HOPPER, {"tile": "128x88x64"}, ["tile=128x88x64", "N of 16"]),
        (HOPPER, {"tile": "256x256x64"}, ["registers"]),
        (HOPPER, {"tile": "64x128x64", "schedule": "cooperative"}, ["multiple of 128", "128x128x64"]),
        (HOPPER, {"tile": "128x256x64", "stages": 5}, ["stages=5", "49152 bytes", "4, 3, 2"]),
        (HOPPER, {"tile": "128x48x64", "cluster": "4x1x1"}, ["cluster=4x1x1", "multiple of 8 rows"]),
        (HOPPER, {"cluster": "3x1x1"}, ["powers of two", "4x1x1"]),
        (HOPPER, {"cluster": "4x4x1"}, ["at most 8"]),
        (HOPPER, {"schedule": "pingpong", "tile_scheduler": "stream_k"}, ["pingpong", "persistent"]),
        (HOPPER, {"tile_scheduler": "persistent", "split_k": 2}, ["split_k=2", "stream_k"]),
        (HOPPER, {"schedule": "2sm"}, ["cooperative, pingpong"]),
        (HOPPER, {"swizzle": 3}, ["swizzle=3", "power of two"]),
        (HOPPER, {"b_layout": "column_major", "tile": "128x80x64"}, ["column-major", "128x64x64"]),
        (HOPPER, {"a_scale_layout": "128x4"}, ["a_scale_layout", "does not apply"]),
        (
            HOPPER,
            {"op": "grouped_gemm", "grouping": "offsets", "a_layout": "column_major"},
            ["a_layout", "any row"],
        ),
        (HOPPER, {"op": "grouped_gemm", "swizzle": 2}, ["swizzle=2", "does not apply"]),
        (HOPPER_FP8, {"a_layout": "column_major"}, ["K contiguous"]),
        (HOPPER_FP8, {"tile": "128x256x128"}, ["registers", "128x208x128"]),
        (B200, {"tile": "128x96x256"}, ["tile=128x96x256", "128x128x256"]),
        (B200, {"tile": "256x128x256"}, ["M is 128"]),
        (B200, {"schedule": "2sm", "cluster": "1x1x1"}, ["even M", "2x1x1"]),
        (B200, {"cluster": "8x1x1"}, ["up to 4", "4x1x1"]),
        (B200, {"tile": "128x256x256", "out_dtype": "fp32", "epilogue": "acc + c"}, ["two stages must fit"]),
        (B200, {"op": "grouped_gemm", "tile_scheduler": "stream_k"}, ["grouped kernels have no stream-K"]),
        (B200, {"a_scale_layout": "aiter"}, ["a_scale_layout=aiter", "128x4"]),
        (B200_DENSE, {"tile": "128x48x64"}, ["subtiles", "128x64x64"]),
        (B200, {"tile": "128x192x256", "split_k": 2}, ["tile=128x192x256", "split_k for an N of 192"]),
        (B200_DENSE, {"tile": "256x192x64", "tile_scheduler": "stream_k"}, ["an N of 192"]),
        (B200, {"split_k": 2, "raster": "along_n"}, ["raster=along_n", "with split_k"]),
        (RTX, {"split_k": 2, "swizzle": 4}, ["swizzle=4", "with split_k"]),
        (RTX, {"cluster": "2x1x1"}, ["no multicast", "1x1x1"]),
        (RTX, {"tile": "128x64x128"}, ["128x128x128"]),
        (HOPPER | GATED, {"tile": "128x176x64"}, ["half its N", "128x192x64"]),
        (HOPPER | GATED, {"swap_ab": True}, ["swap_ab=true", "as its B"]),
        (HOPPER | GATED, {"epilogue_schedule": "direct"}, ["gated kernels"]),
        (HOPPER | GATED, {"b_layout": "column_major", "tile": "128x192x64"}, ["column-major", "128x256x64"]),
        (
            HOPPER | GATED,
            {"gating": "interleaved", "b_layout": "column_major", "tile": "128x256x64"},
            ["every other row", "add fusion=separate"],
        ),
        (B200 | GATED, {"tile": "128x192x256"}, ["half its N", "128x256x256"]),
        (B200 | GATED, {"split_k": 2}, ["split_k=2", "gated"]),
        (B200 | GATED, {"tile": "128x256x256", "epilogue_tile": "128x128"}, ["32 or 64"]),
        (B200_DENSE | GATED, {"schedule": "1sm", "tile": "64x128x64"}, ["M is 128"]),
        (RTX | GATED, {"tile": "128x128x128"}, ["128x256x128"]),
    ],
)
def test_a_refusal_names_the_field_the_rule_and_what_is_near(base, fields, words):
    with pytest.raises(cutjit.ConfigError) as refusal:
        cutjit.get_kernel(base | fields)
    assert [word for word in words if word not in str(refusal.value)] == [], str(refusal.value)


@pytest.mark.parametrize("columns", [64, 128, 192, 256])
@pytest.mark.parametrize("cluster", [(1, 1, 1), (4, 1, 1)])
def test_the_requested_tile_and_cluster_reach_the_source(columns, cluster):
    source = cutjit.get_kernel(B200, tile=(128, columns, 256), cluster=cluster).source
    assert f"TileShape = Shape<Int<128>, Int<{columns}>, Int<256>>" in source
    assert f"ClusterShape = Shape<Int<{cluster[0]}>, Int<1>, Int<1>>" in source
    assert ("__cluster_dims__(4, 1, 1)" in source) == (cluster[0] == 4)


def test_a_tile_or_a_split_brings_the_schedule_that_it_needs():
    paired = cutjit.get_kernel(B200, schedule=None, tile=(256, 128, 256)).config
    assert (paired.schedule, paired.cluster) == ("2sm", (2, 1, 1))
    assert cutjit.get_kernel(B200, split_k=4).config.tile_scheduler == "stream_k"
    assert cutjit.get_kernel(HOPPER, tile=(64, 64, 64)).config.schedule == "pingpong"


@pytest.mark.parametrize(
    "change",
    [
        {"stages": 2},
        {"raster": "along_n"},
        {"swizzle": 1},
        {"split_k": 2},
        {"tile_scheduler": "stream_k"},
        {"schedule": "pingpong"},
        {"out_dtype": "fp32"},
        {"b_layout": "column_major"},
    ],
)
def test_no_field_is_ignored(change):
    base = {**HOPPER, "tile": (128, 128, 64)}

    def code(config):
        return [line for line in cutjit.get_kernel(config).source.splitlines() if not line.startswith("//")]

    assert code(base | change) != code(base)


def test_the_tree_has_one_leaf_for_each_operand_that_is_used():
    source = cutjit.get_kernel(HOPPER, epilogue="bias * acc + relu(bias) - c").source
    assert source.count("Sm90SrcFetch") == 1
    plain = cutjit.get_kernel(HOPPER).source
    assert "&Sources::" not in plain and "Sm90SrcFetch" not in plain


def test_an_epilogue_that_takes_shared_memory_costs_a_stage():
    tile = {**HOPPER, "tile": (128, 256, 64)}
    assert cutjit.get_kernel(tile, epilogue="gelu(acc + bias) + c").config.stages == 4
    assert cutjit.get_kernel(tile, epilogue="acc + c", out_dtype="fp32").config.stages == 3


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (Shape(1, 8, 48), "K=48 is not a multiple of 32"),
        (Shape(1, 12, 64), "N=12 is not a multiple of 8"),
        (Shape(1, 8, 64, batch=70000), "batch=70000 is above this kernel's limit of 65535"),
        (Shape(1, 8, 1 << 31), "K=2147483648 is above"),
    ],
)
def test_a_shape_is_refused_by_its_dimension(shape, reason):
    kernel = cutjit.get_kernel(B200)
    assert reason in kernel.family.refusal(kernel.config, shape)


@pytest.mark.parametrize("base", [HOPPER, HOPPER_FP8, B200_DENSE, B200, RTX], ids=str)
def test_selection_covers_a_layer_with_few_kernels_and_larger_tiles_for_more_rows(base):
    fields = {**base, "schedule": None, "n": 7168, "k": 4096}
    chosen = [cutjit.select(**fields, m=m) for m in (*range(64, 1024, 64), *range(1024, 8193, 512))]
    assert len(set(chosen)) <= 12
    first, last = chosen[0].config.tile, chosen[-1].config.tile
    assert first[0] * first[1] <= last[0] * last[1] >= 128 * 128


@pytest.mark.parametrize(("n", "copies"), [(24, set()), (21, {"out"})])
def test_an_aligned_output_is_still_copied_if_its_rows_end_within_16_bytes(n, copies):
    kernel = cutjit.get_kernel(HOPPER)
    steps = steps_for(
        kernel.resolved, kernel.config, Call(Task(kernel.config), Shape(70, n, 99), (), {}).placement
    )
    assert {step.source for step in steps if isinstance(step, Copy)} == copies


@pytest.mark.parametrize("base", [B200, B200_DENSE, RTX])
def test_the_parts_of_all_batches_fit_the_grid(base):
    kernel = cutjit.get_kernel(base, split_k=4)
    assert kernel.family.refusal(kernel.config, Shape(1, 8, 4096, batch=16383)) is None
    assert "batch=16384 is above" in kernel.family.refusal(kernel.config, Shape(1, 8, 4096, batch=16384))


@pytest.mark.parametrize("gating", ["pair", "halves", "interleaved"])
@pytest.mark.parametrize("operation", [{"op": "gemm"}, {"op": "grouped_gemm", "groups": 8}], ids=str)
@pytest.mark.parametrize(
    ("gpu", "a", "b", "family"),
    [
        ("H100-SXM", "bf16", "bf16", "hopper_dense"),
        ("H100-SXM", "e4m3", "e4m3", "hopper_dense"),
        ("B200", "bf16", "bf16", "sm100_dense"),
        ("B200", "nvfp4", "nvfp4", "sm100_block_scaled"),
        ("B200", "fp8_1x128", "fp8_128x128", "sm100_blockwise"),
        ("RTX-5090", "nvfp4", "nvfp4", "sm120_block_scaled"),
        ("RTX-5090", "mxfp8", "mxfp8", "sm120_block_scaled"),
    ],
)
def test_a_large_gated_product_is_one_kernel_of_the_native_family(gpu, a, b, family, operation, gating):
    text = "out = silu(gate) * up; squares[m] = sum(out * out)"
    chosen = cutjit.select(
        **operation, a=a, b=b, epilogue=text, gating=gating, m=4096, n=4096, k=4096, gpu=gpu
    )
    assert chosen.family.name == family and not chosen.resolved.helpers


@pytest.mark.parametrize(
    ("fields", "n", "reason"),
    [
        (HOPPER | {"b_layout": "column_major"}, 100, "N=100 is not a multiple of 8"),
        (B200 | {"a": "fp8_1x128", "b": "fp8_128x128"}, 192, "N=192 is not a multiple of 128"),
    ],
)
def test_halves_must_meet_where_the_second_can_start(fields, n, reason):
    halves, pair = (cutjit.get_kernel(fields | GATED, gating=gating) for gating in ("halves", "pair"))
    assert reason in halves.family.refusal(halves.config, Shape(1, n, 128))
    assert pair.family.refusal(pair.config, Shape(1, n, 128)) is None
