"""The GPU tests' expert layers on the emulated GPU, and in recording, prewarming and tuning."""

import pickle
import random

import pytest
import torch
from emulated_gpu import EmulatedGpu
from expert_layers import check, random_layer, with_biases
from gpu.test_moe import *  # noqa: F403
from gpu.test_moe import PREPARED, layer_of

import cutjit
from cutjit import ConfigError, OperandError
from cutjit.codegen.gpus import GPUS
from cutjit.deploy import prewarm_plan
from cutjit.deploy.probes import make_probe
from cutjit.deploy.tuning import plan
from cutjit.manifests.manifest import read_manifest
from cutjit.runtime.schedule import winners

QWEN = {"op": "moe", "a": "bfloat16", "b": "nvfp4", "n": 768, "k": 2048, "groups": 128, "top_k": 8}
OTHER_GPUS = [
    ("NVIDIA A100-SXM4-80GB", 80, 108),
    ("NVIDIA B200", 100, 148),
    ("NVIDIA GeForce RTX 5090", 120, 170),
]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


def prewarmed(manifest):
    kernels = prewarm_plan.expand(prewarm_plan.with_targets(read_manifest(manifest)), winners.current())
    return {kernel.resolved.config for kernel in kernels}


@pytest.mark.parametrize("properties", OTHER_GPUS, ids=lambda properties: properties[0])
def test_other_gpus_have_steps_for_it(gpu, properties):
    gpu.become(*properties)
    for tokens in (1, 90):
        check(with_biases(layer_of(tokens)))
    check(layer_of(90), quantize_a=True, a_global_scale=(0.004, 0.02))


@pytest.mark.parametrize("properties", [EmulatedGpu.properties, *OTHER_GPUS], ids=lambda each: each[0])
@pytest.mark.parametrize(
    ("format", "gating", "rounding"),
    [
        ("fp8_128x128", "halves", {"quantize_a": True}),
        ("fp8_rowwise", "pair", {"a_format": "fp8_1x128"}),
        ("mxfp8", "pair", {}),
        ("mxfp4", "interleaved", {"a_format": "mxfp8"}),
    ],
)
def test_eight_bits_are_right_and_foreseen_on_every_gpu(gpu, properties, format, gating, rounding):
    gpu.become(*properties)
    layer = with_biases(layer_of(9, format=format, gating=gating))
    layer["expert_ids"][1, 0] = -1
    check(layer, **rounding)
    workload = QWEN | {"b": format, "gating": gating, "m": 9, "n": 96, "k": 160, "groups": 6, "top_k": 2}
    assert gpu.launched <= prewarmed([workload | rounding])


def test_rows_that_are_in_no_group_share_no_scale_with_the_others():
    layer, offsets = layer_of(4, format="fp8_rowwise"), torch.ones(6, dtype=torch.int32)
    with pytest.raises(ConfigError, match="Use fp8_1x128"):
        cutjit.moe(**layer, a_format="fp8_128x128")
    with pytest.raises(ConfigError, match="Use fp8_1x128"):
        cutjit.grouped_gemm(layer["x"], layer["gate_up"], offsets=offsets, a_format="fp8_128x128")


@pytest.mark.parametrize(
    "given", [lambda kernels: kernels, lambda kernels: [kernels]], ids=["alone", "listed"]
)
def test_prewarming_what_select_gives_holds_all_that_it_launches(gpu, given):
    kernels = cutjit.select(**QWEN | {"n": 96, "k": 160, "groups": 6, "top_k": 2}, m=90, quantize_a=True)
    cutjit.moe(**layer_of(90), quantize_a=True, config=kernels)
    assert gpu.launched == prewarmed(given(kernels))


def test_what_select_gives_is_the_first_product_where_one_kernel_is_wanted():
    kernels = cutjit.select(**QWEN | {"n": 96, "k": 160, "groups": 6, "top_k": 2}, m=1, grouping="ids")
    layer, zeros = layer_of(1), torch.zeros(96)
    named = {"expert_ids": layer["expert_ids"][0], "operands": {"gate_bias": zeros, "up_bias": zeros}}
    assert torch.equal(*(each(layer["x"], layer["gate_up"], **named) for each in (kernels, kernels[0])))


def test_few_tokens_skip_the_sort_and_many_are_gathered_by_the_first_product():
    few, many = (cutjit.select(**QWEN, m=tokens, b_layout="prepared", gpu="H100") for tokens in (1, 1024))
    assert [each.config.grouping for each in (*few, *many)] == ["ids", "ids", "offsets", "offsets"]
    assert many.config.a_layout == "indexed" and len(few.builds) == len(many.builds) == 3
    assert pickle.loads(pickle.dumps(many)) == many != few


@pytest.mark.parametrize("layouts", [{}, PREPARED], ids=["stored", "prepared"])
def test_a_prewarmed_range_holds_all_that_its_calls_launch(gpu, layouts):
    workload = QWEN | {"m": "1..400", "n": 32, "k": 64, "groups": 16, "top_k": 3}
    built = prewarmed([workload | ({"b_layout": "prepared"} if layouts else {})])
    for tokens in (1, 2, 42, 43, 400, *random.Random(0).sample(range(400), 8)):
        layer = random_layer(tokens, 16, 3, 64, 32, **layouts)
        cutjit.moe(**with_biases(layer) if tokens % 2 else layer)
    assert len(gpu.launched) >= 5 and gpu.launched <= built


def test_a_recording_names_the_layer_and_any_kernel_that_a_workload_would_not_foresee(
    gpu, monkeypatch, tmp_path
):
    monkeypatch.setenv("CUTJIT_RECORD", str(path := tmp_path / "recorded.toml"))
    for tokens in (1, 2, 100):
        cutjit.moe(**layer_of(tokens), activation="gelu(gate) * up")
    manifest = read_manifest(path)
    (workload,) = manifest.workloads
    assert not manifest.kernels and (workload.config.op, workload.config.epilogue) == (
        "moe",
        "gelu(gate) * up",
    )
    assert (workload.shapes.m, workload.shapes.top_k) == ((range(1, 3), range(100, 101)), (2,))
    cutjit.moe(**layer_of(50) | {"down": layer_of(0, format="mxfp4")["down"]})
    cutjit.moe(**layer_of(50), config=({"schedule": "mma_64"}, None))
    assert gpu.launched <= prewarmed(path)


def test_tuning_a_layer_tunes_the_products_that_its_calls_make(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTJIT_CACHE_DIR", str(tmp_path))
    workload = QWEN | {
        "m": [1, 90],
        "n": 32,
        "k": 64,
        "groups": 16,
        "top_k": 2,
        "b_scale_layout": "row_major",
    }
    contests = plan.plan(plan.read_workloads(workload), GPUS["H100-SXM"], 3)
    assert [(each.shape.m, each.shape.n) for each in contests] == [(2, 32), (2, 64), (180, 32), (180, 64)]
    for contest in contests:
        loser = contest.candidates[-1].kernel
        assert make_probe(contest.request, contest.shape, device="cpu").fault_of(loser) is None
        settings = winners.settings_of(loser.config, contest.request)
        winners.keep(
            GPUS["H100-SXM"], winners.Winner(contest.request, contest.first_m, contest.shape, settings, 1.0)
        )
    gpu.launches.clear()
    for tokens in (1, 90):
        check(random_layer(tokens, 16, 2, 64, 32))
    assert [config for config, _ in gpu.launches] == [
        each.candidates[-1].resolved.config for each in contests
    ]


def test_a_layer_is_tuned_among_settings_and_among_kernels_of_either_product():
    workload = QWEN | {"m": 200, "n": 96, "k": 160, "groups": 4, "top_k": 2}

    def tried(candidates):
        contests = plan.plan(plan.read_workloads(workload), GPUS["H100-SXM"], candidates)
        return [[each.kernel for each in contest.candidates[1:]] for contest in contests]

    first, second = kernels = cutjit.select(**workload, stages=2)
    assert tried(kernels) == [[first], [second]] and tried([second]) == [[], [second]]
    swept = tried([{"op": "moe", "b": "nvfp4", "stages": 2}])  # As the command line gives it.
    assert [[each.config.stages for each in own] for own in swept] == [[2], [2]]
    with pytest.raises(ConfigError, match="computes no product of the layer"):
        tried(cutjit.select(**workload, activation="gate * up"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": None}, "top_k"),
        ({"groups": 5000}, "5000 experts are over the limit of 2048"),
        ({"batch": 2}, "batch"),
        ({"activation": "relu(acc)"}, "function of gate and up"),
        ({"k": 2040}, "K=2040 must be a multiple of 16"),
        ({"op": "grouped_gemm"}, "top_k"),
        ({"a": "nvfp4"}, "a_format=nvfp4"),
        ({"grouping": "list"}, "by offsets or by ids"),
        ({"b": "fp8_rowwise", "a_format": "fp8_128x128"}, "128 rows would share a scale"),
    ],
)
def test_a_layer_that_no_kernels_compute_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        cutjit.select(**QWEN | change, m=4, gpu="H100")
    with pytest.raises(ConfigError, match=message):
        prewarmed([QWEN | change | {"m": 4}])


def test_a_config_that_computes_something_else_is_refused_with_its_product(gpu):
    with pytest.raises(ConfigError, match=r"second product.*out_dtype"):
        cutjit.moe(**layer_of(3), config=(None, {"out_dtype": "bfloat16"}))
    with pytest.raises(ConfigError, match=r"first product.*quantize_a"):
        cutjit.moe(**layer_of(3), config=({"quantize_a": True}, None))
    assert not gpu.launched


def test_what_follows_indices_is_not_exported(tmp_path):
    layer = cutjit.select(**QWEN, m=64, gpu="H100")
    for kernel in (layer, layer[0], layer.builds[0]):
        with pytest.raises(ConfigError, match="exported"):
            cutjit.export(kernel, tmp_path / "submission.py")


def test_indices_that_do_not_suit_a_grouped_product_are_refused():
    layer = layer_of(4)
    a, b, six = layer["x"], layer["gate_up"], torch.arange(6, dtype=torch.int32)
    for keywords, message in [
        ({"a_rows": six}, "offsets"),
        ({"expert_ids": six}, "a has 4 rows and expert_ids has 6"),
        ({"expert_ids": six[:4], "offsets": six}, "offsets= or expert_ids="),
        ({"offsets": six, "a_rows": six.long()}, "a_rows has dtype torch.int64"),
        ({"offsets": six, "expert_map": six}, "expert_map"),
        ({"offsets": six, "config": {"a_layout": "indexed"}}, "gives no a_rows"),
    ]:
        with pytest.raises(OperandError, match=message):
            cutjit.grouped_gemm(a, b, **keywords)
