"""What the Hopper FP4 family accepts, refuses and chooses."""

import pytest

import cutjit
from cutjit.codegen.families.hopper_fp4.plan import Plan, mma_widths
from cutjit.codegen.gpus import SMEM_CAPACITY_BYTES

FP4 = {"op": "gemm", "a": "nvfp4", "b": "nvfp4", "arch": "sm_90a"}
W4A16 = FP4 | {"a": "bfloat16"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (FP4 | {"tile": (120, 128, 128)}, r"tile=120x128x128 is refused.*Nearest legal: 128x128x128"),
        (FP4 | {"tile": (256, 128, 128)}, "needs decode_prepass or prepared weights"),
        (FP4 | {"cluster": (2, 1, 1)}, "a cluster splits K alone"),
        (FP4 | {"cluster": (1, 1, 2), "split_k": 4}, "split_k is the cluster's K. Legal: 2"),
        (FP4 | {"tile": (128, 256, 128), "stages": 6}, r"must fit in shared memory. Legal: 5, 4, 3, 2"),
        (FP4 | {"tile_scheduler": "stream_k", "split_k": 2}, "tile_scheduler=stream_k is refused"),
        (FP4 | {"tile": (128, 192, 128)}, "N=192 with M above 64, needs decode_prepass"),
        (FP4 | {"swizzle": 4}, "swizzle=4 is refused.*does not apply"),
        (FP4 | {"b_layout": "prepared"}, "prepared only for a 16-bit A"),
        (FP4 | {"a": "float16", "b": "mxfp4", "quantize_a": False}, "float16 lacks the range"),
    ],
)
def test_refusals_name_the_rule(fields, message):
    with pytest.raises(cutjit.ConfigError, match=message):
        cutjit.get_kernel(fields, schedule="decode")


def test_an_open_field_never_changes_what_is_computed():
    kernel = cutjit.get_kernel(FP4, a="float16", b="mxfp4")
    assert (kernel.family.name, kernel.config.quantize_a) == ("portable", False)
    with pytest.raises(cutjit.ConfigError, match="quantize_a=false is refused"):
        cutjit.get_kernel(FP4, a="float16", b="mxfp4", schedule="decode")
    with pytest.raises(cutjit.ConfigError, match="scale_rounding=ceil is refused"):
        cutjit.get_kernel(W4A16, b="mxfp4", scale_rounding="ceil")


def test_split_k_and_the_cluster_imply_each_other():
    by_split, by_cluster = cutjit.get_kernel(FP4, split_k=3), cutjit.get_kernel(FP4, cluster=(1, 1, 3))
    assert by_split.config.cluster == (1, 1, 3)
    assert by_split.key == by_cluster.key


@pytest.mark.parametrize("request_", [FP4, W4A16])
def test_the_default_stages_leave_room_for_the_prepass_unless_only_two_would(request_):
    for config in cutjit.configs(request_, schedule="decode_prepass"):
        plan = Plan.of(config)
        assert plan.prepass_bytes > 0
        needed_bytes = plan.smem_bytes(config.stages) + plan.prepass_bytes
        if config.tile == (256, 128, 128):
            assert config.stages == 3
        else:
            assert needed_bytes <= SMEM_CAPACITY_BYTES["sm_90a"]


def test_kernels_without_an_expander_carry_narrower_instructions():
    fields = FP4 | {"schedule": "decode_prepass", "tile": (128, 128, 128)}
    assert mma_widths(cutjit.get_kernel(fields).config) == [64, 80, 96, 112, 128]
    assert mma_widths(cutjit.get_kernel(fields, schedule="decode").config) == [128]


@pytest.mark.parametrize(("n", "clusters_of_three_fit"), [(39 * 128, True), (40 * 128, False)])
def test_selection_keeps_clusters_within_one_wave(n, clusters_of_three_fit):
    kernel = cutjit.select(FP4, schedule="decode_prepass", tile=(128, 128, 128), m=128, n=n, k=16384)
    sharing = kernel.config.split_k, kernel.config.tile_scheduler
    assert sharing == ((3, None) if clusters_of_three_fit else (1, "stream_k"))


def test_prepared_weights_have_a_prepass_only_to_gather():
    fields = {"op": "grouped_gemm", "a": "bfloat16", "b": "nvfp4", "b_layout": "prepared", "arch": "sm_90a"}
    kernel = cutjit.get_kernel(fields, schedule="decode_prepass", a_layout="indexed")
    assert "hopper_fp4/gather_prepass.cuh" in kernel.headers and "kHasPrepass = true" in kernel.source
    with pytest.raises(cutjit.ConfigError, match="a prepass only if it is indexed"):
        cutjit.get_kernel(fields, schedule="decode_prepass", a_layout="row_major")


@pytest.mark.parametrize(("width", "schedule"), [(128, "decode"), (4096, "decode_prepass")])
def test_tokens_are_gathered_first_only_for_many_columns_of_tiles(width, schedule):
    layer = {"op": "moe", "a": "bfloat16", "b": "nvfp4", "b_layout": "prepared", "groups": 32, "top_k": 4}
    first, _ = cutjit.select(**layer, m=4096, n=width, k=4096, gpu="H100-SXM")
    assert first.config.schedule == schedule
