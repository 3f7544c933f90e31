"""Tuning, timing and the self-test on a real GPU, with three small kernels."""

import json
from functools import partial

import pytest
import torch

import cutjit
from cutjit import cli
from cutjit.codegen.family import Shape
from cutjit.deploy import cells, selftest, timing
from cutjit.runtime import devices
from cutjit.runtime.launch import plans
from cutjit.runtime.schedule import winners

GEMV = {"op": "gemv", "a": "nvfp4", "b": "nvfp4", "out_dtype": "float16"}
GEMV |= {"a_scale_layout": "row_major", "b_scale_layout": "row_major"}
WORKLOAD = GEMV | {"m": 4096, "k": 4096}
TILES = [(128, 1, 256), (8, 1, 4096)]
CANDIDATES = [{"tile": tile} for tile in TILES]
SMALL = GEMV | {"m": 64, "k": 4096, "tile": TILES[1]}
EDITS = {
    "compile_error": "return acc",
    "wrong": "return 2 * acc;",
    "fault": "if (acc == acc) __trap(); return acc;",
    # About 20 s, for all eight blocks at once, so that it ends even if nothing stops it.
    "hang": "for (long long start = clock64(); clock64() - start < 35'000'000'000;) {} return acc;",
    "ok": "return 0.5f * (acc + acc);",
}


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Keeps winners apart from other tests, while the built kernels stay shared."""
    path = tmp_path / "winners.json"
    monkeypatch.setattr(winners, "path_of", lambda gpu: path)
    winners.forget()
    yield path
    winners.forget()
    plans.forget()


def edited(body):
    """The default kernel, with another body for its epilogue."""
    kernel = cutjit.select(**SMALL)
    assert kernel.source.count("return acc;") == 1
    return kernel.with_source(kernel.source.replace("return acc;", body))


def test_every_candidate_is_timed_and_the_winner_is_then_selected():
    default = cutjit.select(**WORKLOAD)
    (tuning,) = cutjit.tune(WORKLOAD, CANDIDATES)
    assert tuning.trials[0].config == default.config
    assert {trial.config.tile for trial in tuning.trials} >= set(TILES)
    assert all(trial.time_us > 0 and trial.failure is None for trial in tuning.trials)
    assert cutjit.select(**WORKLOAD).config == tuning.best.config


def test_a_sweep_outlives_edits_that_are_wrong_fault_or_hang(tuning_file):
    candidates = [edited(body) for body in EDITS.values()]
    (tuning,) = cutjit.tune(SMALL, candidates, keep=False, timeout_s=4)
    default, *trials = tuning.trials
    assert [(trial.kernel, trial.status) for trial in trials] == list(zip(candidates, EDITS, strict=True))
    assert [bool(trial.time_us) for trial in tuning.trials] == [True, False, False, False, False, True]
    assert default.error == trials[-1].error < 2**-10 and trials[1].error == pytest.approx(1, abs=0.01)
    assert default.resources.registers > 0 and tuning.winner == default and not tuning_file.exists()
    selftest.check(default.config, Shape(64, 1, 256))  # This process's own context is sound.


def test_a_shape_too_large_for_the_gpu_stops_no_other():
    huge, small = cutjit.tune([WORKLOAD | {"m": 1 << 30, "tile": TILES[0]}, WORKLOAD], candidates=1)
    assert "too little free memory" in huge.trials[0].failure
    assert small.best


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_command_reports_the_gain(tmp_path, capsys, tuning_file, options):
    manifest = tmp_path / "serve.json"
    manifest.write_text(json.dumps({"workload": [WORKLOAD]}))
    with pytest.raises(SystemExit) as ended:
        cli.main(["tune", str(manifest), "--candidates", "1", *options])
    report = capsys.readouterr().out
    assert ended.value.code == 0
    assert json.loads(report)[0]["gain"] == 1 if options else "1.00x" in report
    assert len(winners.stored(tuning_file)) == 1


def test_a_captured_graph_makes_the_calls_that_it_counts():
    counters = torch.zeros(3, device="cuda")
    captured = timing.capture([partial(counter.add_, 1) for counter in counters])
    torch.cuda.synchronize()
    counters.zero_()
    assert timing.median_us({"add": captured}, rounds=2)["add"] > 0
    assert counters.tolist() == [captured.count] * 3  # Three replays, the first untimed, over three counters.


def test_the_self_test_passes_a_sound_kernel_and_fails_a_silent_one(monkeypatch):
    config = cutjit.select(**WORKLOAD).config
    selftest.check(config)
    monkeypatch.setattr(cutjit.Kernel, "__call__", lambda *operands, **keywords: None)
    with pytest.raises(cutjit.LaunchError, match="64 of 64 elements are wrong"):
        selftest.check(config, Shape(64, 1, 256))


@pytest.mark.slow
def test_every_family_that_suits_this_gpu_passes_the_self_test():
    verdicts = selftest.check_families()
    assert {verdict.config.arch for verdict in verdicts} == {devices.current_gpu().arch}
    assert [verdict for verdict in verdicts if verdict.failure] == []


@pytest.mark.slow
def test_every_cell_passes_the_self_test_and_is_timed():
    measured = list(cells.check_cells())
    assert [(cell.name, cell.failure) for cell in measured if cell.failure] == []
    assert all(cell.time_us > 0 and cell.torch_us > 0 for cell in measured)
