"""Kernels by config, selection, and the package face, all without a GPU."""

import json
import pickle
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import cutjit
from benchmarks.cost_sweep import settings_of
from benchmarks.suites import Case
from cutjit import ConfigError, KernelConfig, LaunchError
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import ARCHS, GPUS, usual_gpus
from cutjit.runtime import devices
from cutjit.runtime.schedule import repertoire, selection

W4A16 = KernelConfig(op="gemm", a="bfloat16", b="nvfp4", arch="sm_90a")
H100 = GPUS["H100-SXM"]
TIMINGS = Path(__file__).parents[2] / "benchmarks/h100_timings.jsonl"


def test_sources_keys_and_selection_do_not_import_torch():
    program = """
import sys, cutjit
assert "jinja2" not in sys.modules
kernel = cutjit.select(op="gemm", a="nvfp4", b="nvfp4", m=128, n=7168, k=2048, gpu="H100")
assert kernel.key and kernel.source and kernel.config in cutjit.configs(kernel.config)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_public_name_exists_and_no_other():
    assert all(getattr(cutjit, name) for name in cutjit.__all__)
    with pytest.raises(AttributeError):
        cutjit.gem  # noqa: B018


def test_spellings_of_one_config_give_one_kernel():
    kernel = cutjit.get_kernel(W4A16)
    same = [
        cutjit.get_kernel({"op": "GEMM", "a": "bf16"}, b="nvfp4", arch="sm90", scale_rounding="even"),
        cutjit.get_kernel(kernel.config),
        pickle.loads(pickle.dumps(kernel)),
    ]
    assert {kernel, *same} == {kernel} and {each.key for each in same} == {kernel.key}
    assert cutjit.get_kernel(W4A16, nvcc_flags="-lineinfo").key != kernel.key


def test_a_config_that_was_hashed_leaves_its_hash_behind():
    config = cutjit.KernelConfig(op="gemm")
    assert config.replace() in {config}
    assert config.replace(stages=3) in {cutjit.KernelConfig(op="gemm", stages=3)}
    program = (
        "import pickle, sys, cutjit; config = pickle.load(sys.stdin.buffer); "
        "assert config in {cutjit.KernelConfig(**config.to_dict())}"
    )
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(config), check=True)


def test_configs_lists_distinct_completions_with_the_default_first():
    listed = cutjit.configs(W4A16)
    assert listed[0] == cutjit.get_kernel(W4A16).config and len(set(listed)) == len(listed) > 10
    assert {config.tile for config in cutjit.configs(W4A16, tile=listed[-1].tile)} == {listed[-1].tile}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("quantize_a", [False, True, "separate"])
@pytest.mark.parametrize("shape", [Shape(1, 4096, 4096), Shape(4096, 1, 4096), Shape(129, 1857, 2896)])
def test_every_candidate_is_a_config_that_resolves_to_itself(arch, quantize_a, shape):
    request = W4A16.replace(arch=arch, quantize_a=quantize_a, epilogue="acc * row_scale")
    ranking = selection.rank(request, shape, usual_gpus(arch)[0])
    assert ranking
    for kernel in (candidate.kernel for candidate in ranking):
        config = kernel.config
        assert (config.op, config.a, config.b, config.epilogue) == (
            "gemm",
            "bfloat16",
            "nvfp4",
            "acc * row_scale",
        )
        assert config.out_dtype == "bfloat16" and bool(config.quantize_a) == bool(quantize_a)
        assert cutjit.get_kernel(config).resolved == kernel.resolved


def test_a_separate_quantisation_is_two_libraries_and_shares_the_product():
    kernel = cutjit.get_kernel(W4A16, a="float16", b="mxfp4", quantize_a="separate", scale_rounding="floor")
    product, quantizer = kernel.builds
    assert (quantizer.config.op, quantizer.config.scale_rounding) == ("quantize", "floor")
    assert quantizer.config.out_scale_layout == product.config.a_scale_layout
    assert (
        kernel.key == product.key == cutjit.get_kernel(W4A16, a="mxfp4", b="mxfp4", out_dtype="float16").key
    )


def test_a_gemm_of_one_row_shares_the_library_of_the_transposed_gemv():
    gemm = cutjit.get_kernel(W4A16, schedule="m1_", epilogue="acc * col_scale + bias")
    gemv = cutjit.get_kernel(W4A16, op="gemv", a="nvfp4", b="bfloat16", epilogue="acc * row_scale + bias")
    assert gemm.key == gemv.key and gemm.config.tile[:2] == gemv.config.tile[1::-1]
    families = [
        {c.kernel.family.name for c in selection.rank(W4A16, Shape(m, 4096, 4096), H100)} for m in (1, 2)
    ]
    assert families[0] - families[1] == {"gemv"}


def test_a_partial_config_fixes_its_fields():
    for m in (1, 100, 5000):
        assert cutjit.select(W4A16, tile="96x256x128", m=m, n=4096, k=4096).config.tile == (96, 256, 128)


def test_the_choice_is_near_the_fastest_that_was_timed_on_an_h100():
    regrets = []
    for line in map(json.loads, TIMINGS.read_text().splitlines()[::3]):
        rows = line["case"]["m"]
        case = Case(**line["case"] | {"m": tuple(rows) if isinstance(rows, list) else rows})
        config = cutjit.select(**case.workload(), gpu="H100-SXM").config.to_dict()
        for name, time_us in line["us"].items():
            timed = KernelConfig(**json.loads(name) if name.startswith("{") else settings_of(name, case))
            if config.items() >= (timed.to_dict() | {"stages": config.get("stages")}).items():
                regrets.append(time_us / min(line["us"].values()))
                break
    assert len(regrets) > 100 and statistics.geometric_mean(regrets) < 1.03 and max(regrets) < 1.25


def test_a_layout_that_the_best_family_cannot_read_is_converted():
    request = KernelConfig(
        op="gemm", a="nvfp4", b="nvfp4", a_scale_layout="128x4", b_scale_layout="row_major"
    )
    chosen = selection.choose(request, Shape(8192, 8192, 8192), GPUS["B200"])
    product, converter = chosen.builds
    assert product.config.b_scale_layout == converter.config.out_scale_layout == "128x4"
    assert converter.config.a_scale_layout == "row_major"


@pytest.mark.parametrize(
    ("low", "high", "values"),
    [
        (3, 6, [3, 4, 5, 6]),
        (15, 32, [15, 16, 23, 24, 31, 32]),
        (1000, 1030, [1000, 1007, 1008, 1016, 1023, 1024, 1029, 1030]),
    ],
)
def test_a_range_of_m_is_sampled_at_each_buckets_end_and_at_its_multiples(low, high, values):
    assert list(selection.m_buckets(low, high)) == values


def test_the_buckets_of_m_meet_every_choice():
    def choices(ms):
        return {cutjit.select(W4A16, m=m, n=4096, k=4096) for m in ms}

    every = choices(range(3, 301))
    assert len(every) > 3 and choices(selection.m_buckets(3, 300)) == every


@pytest.mark.parametrize(
    ("n", "k"), [(512, 7168), (1024, 4096), (3072, 768), (4096, 4096), (4096, 14336), (28672, 4096)]
)
@pytest.mark.parametrize("fields", [{}, {"a": "nvfp4"}, {"quantize_a": True}, {"b": "bfloat16"}], ids=str)
def test_a_layer_needs_at_most_twelve_builds(fields, n, k):
    chosen = (
        selection.choose(W4A16.replace(**fields), Shape(m, n, k), H100) for m in selection.m_buckets(1, 8192)
    )
    assert 2 <= len({build for each in chosen for build in each.builds}) <= 12


def test_thinning_out_keeps_the_kernels_that_would_be_missed_most():
    # Kernel i wins once, by a margin that grows with i. Kernel 20 never wins, and 21 has no rival.
    rankings = [[(i, 1.0), (20, 1.01 + i / 100), *((j, 5.0) for j in range(20) if j != i)] for i in range(20)]
    rankings.append([(21, 9.0)])
    kept = repertoire.thin_out(rankings, {i: {i} for i in range(22)})
    assert len(kept) == 12 and {21, 19, 18} <= kept


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": -1}, "m=-1"),
        ({"m": 1.5}, "m=1.5"),
        ({"n": None}, "n=None"),
        ({"groups": 4}, "only op=grouped_gemm"),
        ({"op": "gemv"}, "only m and k"),
        ({"op": None}, "needs op"),
        ({"k": 24}, "K=24 .* multiple of 16"),
        ({"gpu": "B200"}, "not arch=sm_90a"),
        ({"gpu": "H1OO"}, "not one of"),
        ({"b": "bfloat16", "quantize_a": True}, "quantize_a is refused"),
    ],
)
def test_select_refuses(fields, message):
    with pytest.raises(ConfigError, match=message):
        cutjit.select(W4A16, **{"m": 8, "n": 64, "k": 64} | fields)


@pytest.mark.parametrize(
    ("device", "name", "arch"),
    [
        (("NVIDIA H100 80GB HBM3", 90, 132), "H100-SXM", "sm_90a"),
        (("NVIDIA H100 PCIe", 90, 114), "H100-PCIe", "sm_90a"),
        (("NVIDIA H200", 90, 132), "H200", "sm_90a"),
        (("NVIDIA H200 MIG 1g.18gb", 90, 16), "NVIDIA H200 MIG 1g.18gb", "sm_90a"),
        (("Orin", 87, 16), "Orin", "sm_86"),
        (("NVIDIA Thor", 110, 20), "NVIDIA Thor", "sm_89"),
    ],
)
def test_devices_are_described(device, name, arch):
    gpu = devices.describe(*device)
    assert (gpu.name, gpu.arch, gpu.sm_count) == (name, arch, device[2])


def test_a_gpu_older_than_every_target_is_refused():
    with pytest.raises(LaunchError, match="sm_75"):
        devices.describe("Tesla T4", 75, 40)


def test_a_field_that_a_family_lacks_is_refused_without_trying_every_tile(monkeypatch):
    request = {"op": "gemm", "a": "float16", "b": "float16", "arch": "sm_90a"}
    family, asked = cutjit.get_kernel(request).family, []
    rule = family.rules["stages"]
    counting = {**family.rules, "stages": lambda config: asked.append(config) or rule(config)}
    monkeypatch.setattr(family, "rules", counting)
    with pytest.raises(ConfigError, match=r"scale_rounding=ceil is refused .* does not apply"):
        cutjit.get_kernel(request, scale_rounding="ceil")
    assert len(asked) == 1
