"""Which products are decoded first, what that may cost, and its steps on the emulated GPU."""

import json

import pytest
import reference
import torch
from cache_kit import command
from emulated_gpu import EmulatedGpu
from gpu import test_decoding as on_gpu
from programs import Case
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit import ConfigError, KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import GPUS
from cutjit.codegen.legality import resolve
from cutjit.deploy import prewarm
from cutjit.deploy.tuning.candidates import every_value
from cutjit.runtime.schedule import selection

W4A16 = KernelConfig(op="gemm", a="bfloat16", b="nvfp4")
MXFP8 = KernelConfig(op="gemm", a="mxfp8", b="mxfp8")
LARGE = {"m": 4096, "n": 8192, "k": 8192}

test_each_pair_of_formats = on_gpu.test_each_pair_of_formats
test_gated_groups = on_gpu.test_gated_groups
test_an_expert_layer = on_gpu.test_an_expert_layer
test_a_program_a_list_and_a_quantised_a = on_gpu.test_a_program_a_list_and_a_quantised_a


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


@pytest.mark.parametrize(("model", "family"), [("A100", "sm80_dense"), ("B200", "sm100_dense")])
def test_many_tokens_decode_fp4_weights_and_few_do_not(model, family):
    many, few = (cutjit.select(W4A16, **LARGE | {"m": m}, gpu=model) for m in (4096, 16))
    assert (many.config.decoding, many.family.name, many.config.b) == ("separate", family, "nvfp4")
    assert (few.config.decoding, few.family.name) == (None, "portable")
    assert [each.config.op for each in many.builds] == ["gemm", "decode"]
    assert cutjit.select(W4A16, **LARGE, decoding="fused", gpu=model).family.name == "portable"
    assert cutjit.select(W4A16, **LARGE, tile="64x128x128", gpu=model).family.name == "portable"


def test_hopper_keeps_its_own_fp4_kernels_and_a_config_alone_is_never_decoded_by_choice():
    assert cutjit.select(W4A16, **LARGE, gpu="H100").family.name == "hopper_fp4"
    assert not any(config.decoding for config in cutjit.configs(W4A16, arch="sm_80"))
    assert cutjit.get_kernel(MXFP8, arch="sm_90a").config.decoding == "separate"


def test_selection_spends_at_most_a_gibibyte_where_it_has_a_choice():
    def decoding(config, **shape):
        return cutjit.select(config, gpu="B200", **shape).config.decoding

    assert decoding(W4A16, m=8192, n=65000, k=8192) and not decoding(W4A16, m=8192, n=65536, k=8192)
    assert decoding(W4A16.replace(decoding="separate"), m=8192, n=65536, k=8192)
    experts = {"m": 1 << 18, "n": 4096, "k": 4096}
    grouped = W4A16.replace(op="grouped_gemm")
    assert decoding(grouped, groups=16, **experts) and not decoding(grouped, groups=32, **experts)
    assert not decoding(grouped.replace(grouping="list"), groups=2, **experts)
    assert cutjit.select(MXFP8, m=16, n=65536, k=16384, gpu="H100").config.decoding


def test_the_command_line_shows_the_steps_and_their_memory(capsys):
    words = (
        "configs",
        "--op",
        "gemm",
        "--a",
        "mxfp8",
        "--b",
        "mxfp4",
        "--shape",
        "64x512x1024",
        "--gpu",
        "L4",
    )
    report = json.loads(command(capsys, *words, "--json")[1])
    assert [step["does"] for step in report["steps"]] == [
        "decodes a to bfloat16",
        "decodes b to bfloat16",
        "multiplies a.decoded by b.decoded",
    ]
    assert report["decoded_bytes"] == (64 + 512) * (2 * 1024 + 4)
    assert "The decoded operands take up to 1.13 MiB" in command(capsys, *words)[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": "bf16", "b": "bf16", "decoding": "separate"}, "or need none"),
        ({"a": "fp16", "b": "mxfp4", "decoding": "separate"}, "no exact decoding"),
        ({"a": "bf16", "b": "fp8_128x128", "decoding": "separate"}, "no exact decoding"),
        ({"a": "mxfp8", "b": "mxfp8", "decoding": "fused"}, "no kernel for sm_80 reads a=mxfp8"),
        ({"a": "mxfp8", "b": "mxfp4", "decoding": "widened"}, "targets that multiply mxfp8"),
        ({"a": "mxfp8", "b": "mxfp8", "b_layout": "prepared"}, "prepared is refused by the decode family"),
        ({"a": "mxfp8", "b": "mxfp8", "schedule": "mma_32"}, "Legal: multistage"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(ConfigError, match=message):
        cutjit.get_kernel(op="gemm", arch="sm_80", **fields)


def test_a_shape_that_the_format_cannot_have_is_refused():
    with pytest.raises(ConfigError, match="K=48 must be a multiple of 32"):
        cutjit.select(MXFP8, m=8, n=8, k=48, gpu="A100")
    with pytest.raises(ConfigError, match="N=24 must be a multiple of 16"):
        cutjit.select(MXFP8, b="mxfp4", b_layout="aiter", m=8, n=24, k=64, gpu="A100")


@pytest.mark.parametrize("model", ["A100", "H100-SXM", "B200"])
@pytest.mark.parametrize(
    "fields",
    [
        {"a": "bfloat16", "quantize_a": True, "out_dtype": "mxfp4"},
        {"b": "mxfp4", "epilogue": "silu(gate) * up", "op": "grouped_gemm"},
        {"op": "gemv", "epilogue": "acc + bias"},
    ],
)
def test_every_candidate_and_each_of_its_libraries_resolves_to_itself(model, fields):
    config = MXFP8.replace(**fields, decoding="separate")
    ranking = selection.rank(config, Shape(512, 1 if config.op == "gemv" else 512, 512), GPUS[model])
    assert ranking
    for kernel in (part for each in ranking for part in (each.kernel, *each.builds)):
        assert resolve(kernel.config) == kernel.resolved


def test_a_program_with_no_room_for_the_factors_is_applied_apart():
    text = "acc + " + " + ".join(f"v{number}[n]" for number in range(16))
    assert cutjit.get_kernel(MXFP8, epilogue=text, arch="sm_80").config.fusion == "separate"
    case = Case(text, random_operand("mxfp8", 5, 64), random_operand("mxfp8", 16, 64))
    case.check(case.call())


def test_a_batch_that_shares_its_weights_is_one_product_of_one_decoded_matrix(gpu):
    a, w = random_operand("mxfp8", 4, 8, 64), random_operand("mxfp8", 32, 64)
    expanded = w.with_tensors(w.data.expand(4, -1, -1), w.scales.expand(4, -1, -1), 1.0)
    for b in (w, expanded):
        assert_product(cutjit.gemm(a, b), a, w)
        assert gpu.launches[-1][1][0][:4] == (32, 32, 64, 1)


def test_a_batch_of_rows_keeps_its_own_128x128_scales():
    a, b = random_operand("fp8_128x128", 3, 1, 256), random_operand("fp8_128x128", 8, 256)
    assert_product(cutjit.gemm(a, b), a, b)


@pytest.mark.parametrize("vectors", [(64,), (3, 64), (3, 1, 64)])
@pytest.mark.parametrize("scale_layout", ["row_major", "128x4"])
def test_a_gemv(vectors, scale_layout):
    a, b = (random_operand("mxfp8", *shape, scale_layout=scale_layout) for shape in ((3, 24, 64), vectors))
    bias = random_tensor("float32", 24)
    reference.assert_matches(cutjit.gemv(a, b, bias=bias), reference.gemv(a, b, bias=bias))


@pytest.mark.parametrize("format", ["mxfp8", "fp8_rowwise", "float8_e5m2"])
def test_a_workload_and_a_kernel_entry_build_all_that_a_call_launches(gpu, format):
    gpu.become("NVIDIA A100-SXM4-80GB", 80, 108)
    fields = {"op": "grouped_gemm", "a": format, "b": format, "decoding": "separate"}
    a, b = random_operand(format, 20, 96), random_operand(format, 3, 24, 96)
    offsets = torch.tensor([0, 7, 18], dtype=torch.int32)
    out = cutjit.grouped_gemm(a, b, offsets=offsets, config={"decoding": "separate"})
    reference.assert_matches(out[:18], reference.grouped_gemm(a, b, offsets))
    workload = fields | {"m": 20, "n": 24, "k": 96, "groups": 3, "gpu": "A100"}
    for source in ([workload], [config.to_dict() for config in gpu.launched]):
        assert len(gpu.launched) == 2 and gpu.launched == {
            each.config for each in prewarm.plan(source).places
        }


@pytest.mark.parametrize("layouts", [{}, on_gpu.PREPARED, on_gpu.AITER])
def test_blackwell_widens_mxfp4_for_its_mxfp8_instruction_where_that_takes_the_shape(gpu, layouts):
    gpu.become("NVIDIA B200", 100, 148)
    fields = {"b": "mxfp4", "gpu": "B200", "m": 4096, "k": 4096}
    for n, way, family in ((4096, "widened", "sm100_block_scaled"), (4099, "separate", "sm100_dense")):
        kernel = cutjit.select(MXFP8, n=n, **fields)
        assert (kernel.config.decoding, kernel.family.name) == (way, family)
        assert resolve(kernel.config) == kernel.resolved

    a, b = random_operand("mxfp8", 20, 192), random_operand("mxfp4", 3, 32, 192, **layouts)
    assert_product(cutjit.gemm(a, b, config={"decoding": "widened"}), a, b)
    assert gpu.launches[-1][0].b == "mxfp8"
    case = Case("silu(gate) * up", a, b, op="grouped_gemm", gating="halves", ends=[0, 7, 18])
    case.check(case.call(config={"decoding": "widened"}))


def test_a_sweep_tries_both_ways():
    swept = every_value(W4A16.replace(arch="sm_80"), ("decoding", "schedule"), Shape(512, 512, 512))
    assert {(each.decoding, each.schedule) for each in swept} >= {
        ("fused", "mma_32"),
        ("separate", "multistage"),
    }


def test_a_decoder_is_neither_called_nor_exported(tmp_path):
    kernel = cutjit.get_kernel(MXFP8, arch="sm_90a")
    with pytest.raises(cutjit.OperandError, match="only a step"):
        kernel.builds[1](random_operand("mxfp8", 4, 32))
    for each in (kernel, kernel.builds[1]):
        with pytest.raises(ConfigError, match="cannot be exported"):
            cutjit.export(each, tmp_path / "exported.py")
