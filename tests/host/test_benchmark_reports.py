"""The benchmark's shapes can be served, and its ratios hide no failure."""

import json
import subprocess
import sys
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


def timed(m, n, k, ours_us, *peers_us):
    return replace(result(ours_us, *peers_us), case=replace(CASE, m=m, n=n, k=k))


def saved(path, gpu="H100", seed=7, **suites):
    report.write_json(path, {"gpu": gpu, "seed": seed}, suites)
    return path


def test_the_command_summarises_saved_blind_suites(tmp_path):
    """The shapes lie on both sides of each band's edge. In the middle, 2 * 1/2 * 8 * 1/4 * 16 = 2^5."""
    gemm = [
        timed(95, 1000, 1000, 10, 10, 99),
        timed(96, 4000, 2999, 10, 30, 20),
        timed(256, 4000, 3000, 10, 5),
        timed(256, 6000, 7999, 10, 80),
        timed(257, 6000, 8000, 40, 10),
        timed(1024, 1000, 1000, 1, 16),
        timed(1025, 6000, 8000, 1, 4),
    ]
    path = saved(tmp_path / "blind.json", gemm=[timed(128, 8, 32, 9, 1)], blind_gemm=gemm)
    command = [sys.executable, "-m", "benchmarks", "--summary", str(path)]
    root = Path(blind.__file__).parents[1]
    printed = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    assert list(filter(None, printed.splitlines())) == [
        "Best peer / cutjit on H100, seed 7: geometric means, with the number of shapes in brackets.",
        "| Suite | M 96 to 1,024 | All M | Worst shape | Lost | Left out |",
        "|---|---|---|---|---|---|",
        "| `blind_gemm` | 2.000 (5) | 2.000 (7) | 0.250 at 257x6000x8000 | 2 | 0 |",
        "### `blind_gemm`",
        "| N·K | M 1 to 95 | M 96 to 256 | M 257 to 1,024 | M over 1,024 |",
        "|---|---|---|---|---|",
        "| under 12 million | 1.000 (1) | 2.000 (1) | 16.000 (1) | - |",
        "| 12 to 48 million | - | 2.000 (2) | - | - |",
        "| 48 million or more | - | - | **0.250** (1) | 4.000 (1) |",
        "| Lost shape | cutjit, µs | Best peer, µs | Lead |",
        "|---|---|---|---|",
        "| 257x6000x8000 | 40.00 | 10.00 | 0.250 |",
        "| 256x4000x3000 | 10.00 | 5.00 | 0.500 |",
    ]


def test_a_summary_names_each_shape_that_a_failure_keeps_out_of_its_means(tmp_path):
    broken = Result(replace(CASE, m=4, n=8, k=32), failure="the context broke")
    quant = [timed(8, 8, 32, 10, 90), timed(96, 8, 32, 10, 40), timed(97, 8, 32, 10, 5, None), broken]
    text = report.blind_summary([saved(tmp_path / "blind.json", blind_quant=quant, blind_w4a16=[broken])])
    assert "| `blind_quant` | 4.000 (1) | 6.000 (2) | 4.000 at 96x8x32 | 0 | 2 |" in text
    assert "| `blind_w4a16` | - | - | - | 0 | 1 |" in text
    assert "97x8x32 is left out: a peer failed" in text and "4x8x32 is left out: cutjit has no time" in text


def test_a_summary_pools_files_and_counts_a_shapes_later_timing(tmp_path):
    first = saved(tmp_path / "first.json", blind_gemm=[timed(8, 8, 32, 1, 9), timed(96, 8, 32, 1, 100)])
    second = saved(tmp_path / "second.json", seed=8, blind_gemm=[timed(96, 8, 32, 1, 4)])
    text = report.blind_summary([first, second])
    assert "seeds 7, 8:" in text and "| `blind_gemm` | 4.000 (1) | 6.000 (2) |" in text


def test_a_summary_takes_every_blind_suites_real_shapes(tmp_path):
    draw = blind.drawn(0)
    suites = {name: [replace(result(2, 3), case=case) for case in cases] for name, cases in draw.items()}
    text = report.blind_summary([saved(tmp_path / "blind.json", **suites)])
    for name in ("blind_gemm", "blind_quant", "blind_w4a16"):
        assert f"| `{name}` | 1.500 (12) | 1.500 (24) |" in text


def test_a_summary_refuses_what_it_cannot_pool(tmp_path):
    shapes = [result(1, 2)]
    good = saved(tmp_path / "good.json", blind_gemm=shapes)
    (tmp_path / "cut.json").write_text(good.read_text()[:50])
    (tmp_path / "later.json").write_text('{"version": 2}')
    for path, message in (
        (saved(tmp_path / "other.json", gpu="H200", blind_gemm=shapes), "from H100 and H200"),
        (saved(tmp_path / "listed.json", gemm=shapes), "listed.json has no blind suite"),
        (tmp_path / "cut.json", "cut.json is not a file that --json wrote"),
        (tmp_path / "missing.json", "missing.json .*No such file"),
        (tmp_path / "later.json", "its version is 2, not 1"),
    ):
        with pytest.raises(SystemExit, match=message):
            report.blind_summary([good, path])
