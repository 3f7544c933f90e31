"""A kernel with its own source, from the edit to a bundle; and exported files, far from cutjit."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import leaderboard_cases
import pytest
import torch
from documentation import ROOT
from exported_files import arguments, run_without_cutjit
from programs import EVERYTHING, Case
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit.codegen.config import HOW_FIELDS
from cutjit.runtime import devices

M, N, K = 127, 464, 2880
SERVE = """
import torch, cutjit
layer, x = torch.load("layer.pt", weights_only=False)
torch.save(layer(x), "y.pt")
assert cutjit.stats()["compiles"] == 0
"""
CALL = """
import torch, programs
calls = torch.load("calls.pt")
torch.save({name: (getattr(programs, name)(**given), given) for name, given in calls.items()}, "results.pt")
"""
SUBMIT = """
import torch, {0}
data = torch.load("{0}.pt")
{0}.custom_kernel(data)
torch.save({0}.custom_kernel(data), "{0}.out")
"""


@pytest.fixture(scope="module")
def kernels():
    """The generated kernel; an edit that keeps its result; and one whose result shows that it ran."""
    kernel = cutjit.get_kernel(op="gemm", a="bfloat16", b="nvfp4")
    assert "return acc;" in kernel.source
    texts = (kernel.source.replace("return acc;", f"return {body};") for body in ("acc + 0.0f", "2 * acc"))
    made = (kernel, *map(kernel.with_source, texts))
    cutjit.prewarm(made)
    return made


def operands():
    return random_tensor("bfloat16", M, K), random_operand("nvfp4", N, K)


def test_edits_are_checked_and_timed_against_their_original(kernels):
    kernel, same, doubled = kernels
    workload = kernel.config.replace(**dict.fromkeys(HOW_FIELDS)).to_dict()
    (tuning,) = cutjit.tune(workload | {"m": M, "n": N, "k": K}, candidates=kernels, keep=False)
    trials = {trial.kernel: trial for trial in tuning.trials}
    assert trials[kernel].time_us > 0 and trials[same].time_us > 0
    assert (trials[doubled].status, trials[doubled].time_us) == ("wrong", None)


def test_a_pinned_edit_runs_eagerly_and_compiled_and_leaves_other_calls_alone(kernels):
    (kernel, _, doubled), (x, w) = kernels, operands()
    layer = cutjit.nn.Linear.from_weight(w, config=doubled)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for y in (doubled(x, w), cutjit.gemm(x, w, config=doubled), layer(x), compiled(x)):
        assert_product(y, x, w, "2 * acc")
    assert_product(cutjit.gemm(x, w, config=kernel.config), x, w)


def test_a_pinned_edit_is_served_from_a_bundle_with_no_compiler(kernels, tmp_path):
    x, w = operands()
    layer = cutjit.nn.Linear.from_weight(w, config=kernels[2])
    cutjit.prewarm(layer, tmp_path / "bundle", max_tokens=M)
    torch.save((layer, x), tmp_path / "layer.pt")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join((str(ROOT), *sys.path)),
        "CUTJIT_BUNDLES": str(tmp_path / "bundle"),
        "CUTJIT_CACHE_DIR": str(tmp_path / "empty"),
        "CUTJIT_NO_COMPILE": "1",
    }
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, env=environment, check=True)
    assert_product(torch.load(tmp_path / "y.pt"), x, w, "2 * acc")


def test_exported_files_solve_the_leaderboards_problems_without_cutjit(tmp_path):
    leaderboard_cases.SUBMISSIONS["main"](devices.current_gpu().arch, tmp_path)
    cases = {name: make() for name, make in leaderboard_cases.CASES.items()}
    for name, (data, _) in cases.items():
        torch.save(data, tmp_path / f"{name}.pt")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: run_without_cutjit(SUBMIT.format(name), tmp_path), cases))
    for name, (_, check) in cases.items():
        check(torch.load(tmp_path / f"{name}.out"))


def test_exported_programs_run_all_their_steps_without_cutjit(tmp_path):
    text, x = EVERYTHING.replace("acc", "silu(gate) * up"), random_tensor("bfloat16", M, K) * K**-0.5
    pair = tuple(random_operand("nvfp4", N, K, seed=seed, global_scale=0.5 + seed) for seed in range(2))
    cases = {fusion: Case(text, x, pair) for fusion in ("fused", "separate")}
    fields = {"op": "gemm", "a": "bfloat16", "b": "nvfp4", "b_scale_layout": "row_major"}
    kernels = {fusion: cutjit.get_kernel(fields, epilogue=text, fusion=fusion) for fusion in cases}
    calls = {fusion: arguments(case) for fusion, case in cases.items()}
    kernels["quantised"] = cutjit.get_kernel(fields, out_dtype="nvfp4")
    calls["quantised"] = arguments(Case("acc", x, pair[0])) | {"out_global_scale": 0.01}
    cutjit.export(kernels, tmp_path / "programs.py")
    torch.save(calls, tmp_path / "calls.pt")
    run_without_cutjit(CALL, tmp_path)

    results = torch.load(tmp_path / "results.pt")
    for fusion, case in cases.items():
        out, given = results[fusion]
        case.operands = given["operands"]
        case.check(out)
    exact = cutjit.get_kernel(kernels["quantised"].config, out_dtype="float32", out_scale_layout=None)(
        x, pair[0]
    )
    expected = cutjit.quantize(exact.cpu(), "nvfp4", global_scale=0.01, scale_layout="row_major")
    data, scales = results["quantised"][0]
    assert torch.equal(data.cpu(), expected.data) and torch.equal(scales.cpu(), expected.scales)
