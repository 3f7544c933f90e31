"""The benchmark's shapes can be served, and its ratios hide no failure."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import cutjit
from benchmarks import blind, report
from benchmarks.results import Result, Run, mean_ratios
from benchmarks.suites import SUITES
from cutjit.manifests.manifest import read_manifest

CASE = SUITES["gemm"][0]


def result(ours_us, *peers_us, read_us=4.0, arithmetic_us=1.0):
    runs = [Run("cutjit", "ours", ours_us, 2e-4), Run("read", "floor", read_us, 0.0)]
    runs += [
        Run(f"peer {i}", "peer", us, 2e-3, failure=None if us else "it broke")
        for i, us in enumerate(peers_us)
    ]
    return Result(CASE, runs, arithmetic_us)


@pytest.mark.parametrize("suite", blind.all_suites(0))
def test_each_shape_is_a_workload_that_a_kernel_serves(suite):
    workloads = [case.workload() for case in blind.all_suites(0)[suite]]
    assert len(read_manifest(workloads).workloads) == len(workloads)
    for workload in workloads:
        assert cutjit.select(**workload, gpu="H100-SXM").config.op == workload["op"].replace(
            "moe", "grouped_gemm"
        )


def test_blind_suites_differ_by_seed_and_share_no_layer_with_a_fit_or_a_listed_suite():
    timings = Path(blind.__file__).with_name("h100_timings.jsonl").read_text()
    listed = {(case.n, case.k) for suite in SUITES.values() for case in suite}
    draws = [blind.drawn(seed)["blind_w4a16"] for seed in (0, 0, 1, 2, 3)]
    assert draws[0] == draws[1] != draws[2]
    for cases in draws:
        assert sum(96 <= case.m <= 1024 for case in cases) == len(cases) // 2
        assert not any(
            f'"n": {case.n}, "k": {case.k},' in timings or (case.n, case.k) in listed for case in cases
        )
    assert len({case.note.split()[0] for cases in draws for case in cases}) >= 12


def test_a_blind_suite_reports_its_middle_and_its_losses(capsys):
    results = [
        replace(result(10, peer_us), case=replace(CASE, m=m)) for m, peer_us in ((8, 30), (96, 9), (1024, 40))
    ]
    report.print_suite("blind_gemm", results)
    table = capsys.readouterr().out
    assert "1024 rows: best peer/cutjit 1.897" in table and "lost: 96x7168x16384 0.90\n" in table


def test_a_suites_ratio_is_the_geometric_mean_against_each_shapes_best_peer():
    ratios = mean_ratios([result(10, 20, 90), result(10, 100, 80, arithmetic_us=9.0)])
    assert ratios["best peer"] == pytest.approx(4)
    assert ratios["floor"] == pytest.approx(0.6)


def test_a_failed_peer_leaves_the_ratio_unknown_and_is_reported(capsys, tmp_path):
    results = [result(10, 20, 90), result(10, 100, None), Result(CASE, failure="the context broke")]
    assert "best peer" not in mean_ratios(results[:2]) and mean_ratios(results) == {}
    report.print_suite("gemm", results)
    table = capsys.readouterr().out
    assert "peer 1: it broke" in table and "the context broke" in table
    report.write_json(tmp_path / "report.json", {"gpu": "H100"}, {"gemm": results})
    shapes = json.loads((tmp_path / "report.json").read_text())["suites"]["gemm"]["shapes"]
    assert [shape["times_us"]["best peer"] for shape in shapes] == [20, None, None]
