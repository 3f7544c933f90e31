"""The programs of the GPU tests on the emulated GPU, and calls that get a program's operands wrong."""

import pickle

import pytest
import torch
from emulated_gpu import EmulatedGpu
from gpu.test_builder_programs import *  # noqa: F403
from gpu.test_programs import *  # noqa: F403
from gpu.test_programs import SWIGLU, M, N, gated_weights, tokens, weights
from programs import EVERYTHING, Case
from reference import random_operand

import cutjit
from cutjit import ConfigError, OperandError
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import GPUS
from cutjit.deploy import prewarm_plan
from cutjit.deploy.probes import make_probe
from cutjit.deploy.tuning import plan
from cutjit.manifests.manifest import read_manifest
from cutjit.runtime.schedule import selection, winners


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"gain": None}, "reads gain, but the call gives none"),
        (lambda given: {"squares": None}, "writes squares, but the call gives none"),
        (lambda given: {"spare": 1.0}, r"gives operands\[spare\], but"),
        (lambda given: {"gain[n]": 1.0}, "Leave any index out"),
        (lambda given: {"gain": torch.zeros(N + 1)}, r"operands\[gain\] has shape \[49\]"),
        (lambda given: {"token": torch.zeros(2, M).double()}, r"operands\[token\] has dtype torch.float64"),
        (lambda given: {"total": 0.0}, r"operands\[total\] must be a tensor,"),
        (lambda given: {"squares": torch.zeros(M)}, r"operands\[squares\] has shape \[21\].*\[2, 21\]"),
        (lambda given: {"stream": given["stream"][0]}, r"operands\[stream\] has shape"),
        (lambda given: {"squares": torch.zeros(M).expand(2, M)}, r"operands\[squares\] has dimensions"),
        (lambda given: {"squares": given["token"]}, r"operands\[squares\] overlaps operands\[token\]"),
        (lambda given: {"highest": given["squares"]}, r"overlaps operands\[(squares|highest)\]"),
        (
            lambda given: {"peaks": given["residual"][:, 0]},
            r"operands\[peaks\] overlaps operands\[residual\]",
        ),
    ],
)
def test_a_wrong_operand_is_named_and_nothing_is_launched(change, message, gpu):
    case = Case(EVERYTHING, tokens(2, M), weights(N))
    with pytest.raises(OperandError, match=message):
        case.call(operands=case.operands | change(case.operands))
    assert not gpu.launches


@pytest.mark.parametrize("b", ["bfloat16", "nvfp4"])
def test_a_sweep_gives_the_unfused_step_to_the_kernels_that_need_it(b):
    workloads = plan.read_workloads(
        {"op": "gemm", "a": "bf16", "b": b, "epilogue": SWIGLU, "m": 64, "n": 64, "k": 128}
    )
    [tiles], [ways] = (plan.plan(workloads, GPUS["H100-SXM"], {name: "all"}) for name in ("tile", "fusion"))
    assert len(tiles.candidates) > 10 and not any("fusion" in why for _, why in tiles.refused)
    assert {each.kernel.config.fusion for each in ways.candidates} == {"separate", None}


@pytest.mark.parametrize(
    "fields",
    [
        {"epilogue": EVERYTHING, "dtypes": {"stream": "float32"}, "out_dtype": "nvfp4"},
        {"epilogue": SWIGLU, "gating": "halves", "fusion": "separate", "out_dtype": "mxfp8"},
        {"op": "grouped_gemm", "grouping": "list", "epilogue": EVERYTHING, "out_dtype": "nvfp4"},
    ],
)
def test_an_edited_program_is_pickled_and_pinned(fields):
    kernel = cutjit.get_kernel({"op": "gemm", "a": "bf16", "b": "nvfp4", "arch": "sm_90a"} | fields)
    mine = pickle.loads(pickle.dumps(kernel.with_source(f"{kernel.source}// edited\n")))
    assert mine.own_source and mine.builds[1:] == kernel.builds[1:]
    probe = make_probe(mine.config, Shape(M, 64, 64, groups=1 + ("op" in fields)), device="cpu")
    assert probe.fault_of(mine) is None


def test_two_results_may_not_share_a_matrix_even_on_a_warm_call():
    case = Case(EVERYTHING, tokens(M), weights(N))
    case.check(case.call(out=torch.empty_like(case.operands["stream"])))
    with pytest.raises(OperandError, match="overlaps"):
        case.call(out=case.operands["stream"])


def test_autograd_hears_of_a_further_output():
    case = Case(EVERYTHING, tokens(M), weights(N))
    loss = (torch.ones(M, requires_grad=True) * case.operands["squares"]).sum()
    cutjit.gemm(case.a, case.b, **case.keywords())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("b", "keywords", "error", "message"),
    [
        (lambda: weights(N), {"epilogue": SWIGLU}, OperandError, "b must be a pair"),
        (lambda: gated_weights("pair", N), {}, OperandError, "b is a pair"),
        (
            lambda: gated_weights("pair", N),
            {"epilogue": SWIGLU, "gating": "halves"},
            OperandError,
            "b is a pair",
        ),
        (lambda: weights(N), {"gating": "halves"}, ConfigError, "needs an epilogue of gate and up"),
        (lambda: weights(N + 1), {"epilogue": SWIGLU, "gating": "halves"}, OperandError, "49 rows"),
        (lambda: (weights(N), weights(16)), {"epilogue": SWIGLU}, OperandError, r"b\[1\] has shape"),
        (
            lambda: (weights(N), random_operand("mxfp4", N, 64)),
            {"epilogue": SWIGLU},
            OperandError,
            "format=mxfp4",
        ),
        (lambda: (weights(N),) * 3, {"epilogue": SWIGLU}, OperandError, "holds 3 items"),
        (lambda: weights(N), {"out_dtype": "nvfp4"}, OperandError, "needs out_global_scale"),
        (lambda: weights(N), {"out_dtype": "nvfp4", "out_global_scale": 0}, OperandError, "must be positive"),
        (lambda: weights(N), {"out_global_scale": 1.0}, OperandError, "leave out_global_scale out"),
        (lambda: weights(N), {"out_dtype": "mxfp4"}, OperandError, "N=48 must be a multiple of 32"),
        (lambda: weights(N), {"out_scale_layout": "128x4"}, ConfigError, "out_scale_layout"),
        (lambda: weights(N), {"config": {"dtypes": {"c": "float32"}}}, ConfigError, "dtypes names c"),
    ],
)
def test_gating_and_quantised_results_refuse(b, keywords, error, message):
    with pytest.raises(error, match=message):
        cutjit.gemm(tokens(M), b(), **keywords)


@pytest.mark.parametrize("gating", ["pair", "halves", "interleaved"])
@pytest.mark.parametrize("gpu_properties", [("NVIDIA H100 80GB HBM3", 90, 132), ("NVIDIA B200", 100, 148)])
def test_gating_takes_a_step_of_its_own_only_on_request(gating, gpu_properties, gpu):
    gpu.become(*gpu_properties)
    b = (tokens(N) * 8, tokens(N) * 8) if gating == "pair" else tokens(2 * N) * 8
    case = Case(SWIGLU, tokens(M) * 8, b, gating=gating)
    builder = {"tile": (128, 128, 64), "cluster": (2, 1, 1)}
    case.check(case.call(config=builder))
    assert [config.op for config in gpu.launched] == ["gemm"]
    case.check(case.call(config=builder | {"fusion": "separate"}))
    assert "epilogue" in {config.op for config in gpu.launched}


def test_interleaved_columns_are_gated_apart_and_not_copied(gpu):
    layer = {"op": "gemm", "a": "bf16", "b": "bf16", "m": 64, "n": 4096, "k": 4096, "epilogue": SWIGLU}
    layer |= {"gating": "interleaved", "b_layout": "column_major"}
    chosen = cutjit.select(**layer).config
    assert (chosen.fusion, chosen.b_layout) == ("separate", "column_major")


@pytest.mark.parametrize(
    "fields",
    [
        {"epilogue": EVERYTHING, "dtypes": {"stream": "float32"}},
        {"epilogue": SWIGLU, "out_dtype": "nvfp4", "out_scale_layout": "128x4"},
        {"epilogue": SWIGLU, "gating": "halves", "b": "bfloat16"},
    ],
)
def test_a_recorded_program_prewarms_what_it_launched(fields, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTJIT_RECORD", str(path := tmp_path / "recorded.toml"))
    config = selection.described(
        cutjit.KernelConfig(op="gemm", a="bfloat16", b="nvfp4", arch="sm_90a").replace(**fields)
    )
    probe = make_probe(config, Shape(M, 64, 64), device="cpu")
    assert (
        probe.fault_of(lambda *arguments, **keywords: cutjit.gemm(*arguments, **keywords, config=config))
        is None
    )

    planned = prewarm_plan.expand(read_manifest(path), winners.current())
    assert gpu.launched <= {kernel.resolved.config for kernel in planned}
    assert probe.fault_of(lambda *arguments, **keywords: None)
