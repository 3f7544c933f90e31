"""The tables of docs/support.md against the code, and the self-test that covers them."""

import contextlib
import itertools
import re
from pathlib import Path

import emulated_gpu
import pytest
import torch
from cache_kit import command
from emulated_gpu import EmulatedGpu

import cutjit
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import FORMATS
from cutjit.codegen.gpus import ARCHS, GPUS, usual_gpus
from cutjit.codegen.legality import routes
from cutjit.deploy import cells, layer_probe, probes, selftest, timing
from cutjit.runtime import devices
from cutjit.runtime.builds import Outcome

PAGE = (Path(__file__).parents[2] / "docs/support.md").read_text(encoding="utf-8")
OPERATIONS = [{"op": "gemm"}, *({"op": "grouped_gemm", "grouping": way} for way in ("offsets", "list"))]


def table(first_heading):
    lines = itertools.takewhile(bool, PAGE[PAGE.index(f"\n| {first_heading} |") + 1 :].splitlines())
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return heading, rows


def names(cell):
    return re.findall(r"`(\w+)`", cell)


def ways(a, b, arch, **operation):
    """The families that read a pair as it is, and the steps that can come first instead."""
    with contextlib.suppress(cutjit.ConfigError):
        found = routes(cutjit.KernelConfig(a=a, b=b, arch=arch, **operation), unnamed_views=True)
        steps = {True: "widened", False: "decoded"}
        return {
            steps[way.decoding.widens] if way.decoding else family.name
            for family, way in found
            if not way.view
        }
    return set()


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda fields: fields.get("grouping", "gemm"))
def test_the_table_of_families_is_true_and_whole(operation):
    heading, rows = table("A")
    stated = {
        (a, b, arch): {*names(cell), *re.findall("decoded|widened", cell)}
        for row in rows
        for archs, cell in zip(heading[2:], row[2:], strict=True)
        for a, b, arch in itertools.product(names(row[0]), names(row[1]), names(archs))
    }
    for key in itertools.product(FORMATS, FORMATS, ARCHS):
        assert stated.get(key, set()) == ways(*key, **operation), key


def test_the_table_of_targets_names_every_model_and_only_hopper_as_run():
    rows = {names(row[0])[0]: row for row in table("Target")[1]}
    assert sorted(rows) == sorted(ARCHS)
    for arch, (_, models, status) in rows.items():
        assert re.sub(r" \(.*?\)", "", models).split(", ") == [gpu.name for gpu in usual_gpus(arch)]
        assert status.startswith("**Run**" if arch == "sm_90a" else "Compiled only")


def test_the_self_test_has_a_pair_for_each_row_that_every_target_has():
    for row in (row for row in table("A")[1] if "none" not in row):
        assert set(itertools.product(names(row[0]), names(row[1]))) & set(cells.PAIRS), row[:2]


@pytest.mark.parametrize("model", ["A100", "RTX-3090", "L4", "H100-SXM", "B200", "RTX-5090"])
def test_every_cell_selects(model):
    schedules = list(cells.schedules(GPUS[model]))
    assert len(schedules) == 3 * (len(cells.PAIRS) + len(cells.HOPPER_PAIRS) * (model == "H100-SXM"))
    assert all(0 < each.estimate_us < 1e4 and each.kernel.source for each in schedules)


@pytest.fixture
def selftest_run(monkeypatch, tmp_path, capsys):
    """Runs the command on the emulated GPU, with a clock that says 2 us for cutjit and 3 for torch."""
    gpu = EmulatedGpu(("NVIDIA L4", 89, 58)).install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(probes.make_probe.__kwdefaults__, "device", "cpu")
    monkeypatch.setattr(cells, "SHAPES", (Shape(5, 16, 128), Shape(12, 16, 128, groups=3)))
    monkeypatch.setattr(
        cells, "build_all", lambda kernels, _: {p: Outcome(None) for k in kernels for p in k.builds}
    )
    monkeypatch.setattr(cells, "_torch_calls", lambda shape, dtype: [])
    monkeypatch.setattr(selftest, "check_families", list)
    monkeypatch.setattr(timing, "cold_copies", lambda size: 1)
    monkeypatch.setattr(timing, "capture", list)
    monkeypatch.setattr(timing, "median_us", lambda graphs, rounds: {"ours": 2.0, "torch": 3.0})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA L4")
    return gpu, lambda *words: command(capsys, "doctor", "--selftest", *words)


def test_the_report_has_each_cell_with_its_times(selftest_run, tmp_path):
    _, out, _ = selftest_run[1]()
    report = (tmp_path / "cutjit-selftest.md").read_text(encoding="utf-8")
    assert report.startswith("# cutjit self-test on NVIDIA L4: all passed") and "failed" not in out
    assert len(re.findall(r"\| passed \| 2.0 \| [\d.]+ \| 3.0 \| 1.50 \|\n", report)) == 2 * len(cells.PAIRS)
    assert "| mxfp8 x mxfp4, 12x16x128 in 3 groups | decode, sm80_dense |" in report


def test_a_kernel_that_fails_is_reported_and_not_timed(selftest_run, tmp_path):
    gpu, run = selftest_run
    gpu.error = b"an illegal instruction"
    status, _, _ = run("--report", "mine.md")
    report = (tmp_path / "mine.md").read_text(encoding="utf-8")
    assert status == 1 and f"NVIDIA L4: {2 * len(cells.PAIRS)} failed" in report
    assert "an illegal instruction" in report and "passed" not in report


@pytest.mark.parametrize("model", ["A100", "RTX-3090", "L4", "H100-SXM", "B200", "RTX-5090"])
def test_the_self_test_checks_an_expert_layer_by_both_ways(monkeypatch, model):
    gpu = EmulatedGpu().install(monkeypatch)
    monkeypatch.setattr(devices, "gpu_of", lambda index: GPUS[model])
    monkeypatch.setattr(devices, "check_runs_on", lambda arch, index: None)
    monkeypatch.setattr(layer_probe.LayerProbe.__init__, "__defaults__", ("cpu",))
    monkeypatch.setattr(selftest, "all_families", list)
    monkeypatch.setattr(
        selftest, "build_all", lambda kernels, _: {p: Outcome(None) for k in kernels for p in k.builds}
    )
    verdicts = [(each.family, each.failure) for each in selftest.check_families()]
    assert verdicts == [("routing by offsets", None), ("routing by ids", None)]
    assert [config.grouping for config, _ in gpu.launches] == ["offsets", "offsets", "ids", "ids"]

    real = emulated_gpu._groups_of_rows  # From here on, the last expert's slots go to the one before.
    monkeypatch.setattr(emulated_gpu, "_groups_of_rows", lambda fields, n: real(fields, n).clamp(max=n - 2))
    assert all("wrong result" in each.failure for each in selftest.check_families())
