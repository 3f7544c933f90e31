"""Calls with fp8 operands and `a_format` on the emulated GPU: what they launch, and that it is foreseen."""

import pytest
import reference
import torch
from emulated_gpu import EmulatedGpu
from gpu.test_hopper_fp8 import test_expert_layers, test_one_scale_for_all_and_strided_scales  # noqa: F401
from reference import assert_matches, assert_product, random_operand, random_tensor

import cutjit
from cutjit.codegen.gpus import GPUS
from cutjit.deploy import prewarm_plan
from cutjit.deploy.tuning import plan
from cutjit.manifests.manifest import read_manifest
from cutjit.runtime.schedule import winner_files, winners

W4A8 = {"op": "gemm", "a": "bfloat16", "b": "nvfp4", "a_format": "fp8_rowwise"}
each_format = pytest.mark.parametrize("format", reference.FP8_BLOCKS)


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTJIT_CACHE_DIR", str(tmp_path))
    return EmulatedGpu().install(monkeypatch)


@each_format
@pytest.mark.parametrize("way", [True, "separate"])
@pytest.mark.parametrize("k", [256, 203])
def test_quantize_a_chooses_what_suits_the_weights(format, way, k):
    x, w = random_tensor("bfloat16", 2, 5, k), random_operand(format, 130, k)
    rounded = reference.quantized(x, "fp8_rowwise" if format == "fp8_rowwise" else "fp8_1x128")

    assert_product(cutjit.gemm(x, w, quantize_a=way, out_dtype="float32"), rounded, w)


@pytest.mark.parametrize("layouts", [{}, {"data_layout": "prepared", "scale_layout": "128x4"}])
def test_fp4_weights_are_rounded_only_when_asked(layouts):
    x, w = random_tensor("bfloat16", 5, 320), random_operand("nvfp4", 48, 320, global_scale=0.3, **layouts)
    given, rounded = (
        cutjit.quantize(x, "fp8_rowwise"),
        (reference.quantized(x, "fp8_rowwise"), reference.beside_fp8(w)),
    )

    for a, keywords in [
        (x, {"a_format": "FP8-rowwise", "quantize_a": False}),
        (given, {}),
        (given, {"a_format": "fp8_rowwise"}),
    ]:
        assert_product(cutjit.gemm(a, w, out_dtype="float32", **keywords), *rounded)
    assert_product(cutjit.gemm(x, w, out_dtype="float32"), x, w)


def test_weights_that_are_prepared_for_the_format_need_one_step(gpu):
    w = cutjit.prepare(random_operand("mxfp4", 256, 512), a_format="fp8_rowwise")

    cutjit.gemm(random_tensor("bfloat16", 300, 512), w, a_format="fp8_rowwise")

    assert [config.schedule for config in gpu.launched] == ["promote"]


@each_format
@pytest.mark.parametrize("n", [256, 203, 0])
def test_a_quantised_result_has_the_bits_of_quantize(format, n):
    a, b = random_operand("fp8_1x128", 130, 128), random_operand("fp8_128x128", n, 128)
    expected = cutjit.quantize(cutjit.gemm(a, b, out_dtype="float32"), format)

    for found in (cutjit.gemm(a, b, out_dtype=format), cutjit.gemm(a, b, out=random_operand(format, 130, n))):
        assert torch.equal(found.data, expected.data) and torch.equal(found.scales, expected.scales)


def test_a_gemv_is_a_product_with_one_token():
    matrix, vectors = random_operand("fp8_128x128", 3, 130, 256), random_operand("fp8_1x128", 3, 256)

    assert_matches(cutjit.gemv(matrix, vectors), reference.gemv(matrix, vectors))


def test_a_compiled_call_is_the_eager_one():
    def chain(x, w4, w8):
        return cutjit.gemm(cutjit.gemm(x, w4, a_format="fp8_rowwise", out_dtype="fp8_1x128")[:, :128], w8)

    operands = (
        random_tensor("bfloat16", 5, 64),
        random_operand("mxfp4", 200, 64),
        random_operand("fp8_128x128", 9, 128),
    )

    assert torch.equal(torch.compile(chain, backend="aot_eager", fullgraph=True)(*operands), chain(*operands))


def test_a_pinned_kernel_must_multiply_the_named_format():
    x, w = random_tensor("bfloat16", 5, 64), random_operand("nvfp4", 8, 64)
    rounding, plain = cutjit.get_kernel(W4A8), cutjit.get_kernel(W4A8, a_format=None)

    assert torch.equal(cutjit.gemm(x, w, a_format="fp8_rowwise", config=rounding), rounding(x, w))
    with pytest.raises(cutjit.ConfigError, match="its kernel multiplies bfloat16"):
        cutjit.gemm(x, w, a_format="fp8_rowwise", config=plain)
    with pytest.raises(cutjit.OperandError, match="a_global_scale is for"):
        cutjit.gemm(x, w, a_format="fp8_rowwise", a_global_scale=0.5)


@pytest.mark.parametrize(
    "fields", [W4A8, {"op": "gemm", "a": "bfloat16", "b": "fp8_128x128", "quantize_a": True}]
)
def test_calls_are_foreseen_by_a_workload_and_by_their_recording(gpu, fields, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTJIT_RECORD", str(path := tmp_path / "recorded.toml"))
    rounding = {name: fields[name] for name in fields.keys() & {"a_format", "quantize_a"}}
    for m in (1, 70, 300):
        cutjit.gemm(random_tensor("bfloat16", m, 256), random_operand(fields["b"], 256, 256), **rounding)

    for manifest in ([fields | {"m": "1..300", "n": 256, "k": 256}], path):
        kernels = prewarm_plan.expand(prewarm_plan.with_targets(read_manifest(manifest)), winners.current())
        assert gpu.launched <= {kernel.resolved.config for kernel in kernels}


def test_tuning_keeps_the_format_and_its_winners_serve_no_other():
    (contest,) = plan.plan(read_manifest([W4A8 | {"m": 64, "n": 512, "k": 512}]), GPUS["H100-SXM"])
    assert {kernel.family.name for kernel in contest.builds} <= {"hopper_fp8", "quantize"}

    rule = winner_files.read_rule({"request": W4A8, "settings": {"split_k": 2}})
    request, shape = cutjit.KernelConfig(**W4A8, quantize_a=True), cutjit.codegen.family.Shape(64, 512, 512)
    assert rule.serves(request, shape) and not rule.serves(request.replace(a_format=None), shape)
