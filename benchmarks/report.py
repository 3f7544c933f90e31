"""Results as a table, as JSON and as a plot."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.blind import MIDDLE_ROWS
from benchmarks.results import Result, mean_ratios
from cutjit.cli.output import print_table

FORMAT_VERSION = 1


def _row(result: Result, names: Sequence[str]) -> list[str]:
    cells = {
        run.name: f"{run.time_us:.2f} ({run.error:.0e})" if run.time_us else "failed" for run in result.runs
    }
    floor_us, lead, floor_ratio = result.times_us["floor"], result.ratio("best peer"), result.ratio("floor")
    return [
        result.case.label,
        *(cells.get(name, "failed") for name in names),
        f"{floor_us:.2f}" if floor_us else "-",
        f"{lead:.2f}" if lead else "-",
        f"{1 / floor_ratio:.2f}" if floor_ratio else "-",
        next((run.how for run in result.runs if run.name == "cutjit"), ""),
    ]


def _print_spread(results: Sequence[Result]) -> None:
    leads = [(result.ratio("best peer") or 0, result.case) for result in results]
    if middle := [lead for lead, case in leads if case.shape.m in MIDDLE_ROWS]:
        mean = statistics.geometric_mean(middle)
        print(f"from {MIDDLE_ROWS[0]} to {MIDDLE_ROWS[-1]} rows: best peer/cutjit {mean:.3f}")
    losses = sorted((lead, case.label) for lead, case in leads if lead < 1)
    print("lost:", "; ".join(f"{label} {lead:.2f}" for lead, label in losses) or "none")


def print_suite(suite: str, results: Sequence[Result]) -> None:
    names = list({run.name: None for result in results for run in result.runs if run.role != "floor"})
    print(f"\n{suite}: microseconds (relative error)")
    headers = ["shape", *names, "floor", "peer/cutjit", "cutjit/floor", "cutjit's choice"]
    print_table(headers, [_row(result, names) for result in results])
    means = [
        f"cutjit/floor {1 / ratio:.3f}" if name == "floor" else f"{name}/cutjit {ratio:.3f}"
        for name, ratio in mean_ratios(results).items()
    ]
    if means:
        print("geometric means:", ", ".join(means))
    if suite.startswith("blind") and "best peer" in mean_ratios(results):
        _print_spread(results)
    for result in results:
        for failure in result.failures:
            print(f"FAILED {result.case.label}: {failure}")


def write_json(path: Path, machine: Mapping[str, str], suites: Mapping[str, Sequence[Result]]) -> None:
    body = {
        suite: {"time_over_cutjit": mean_ratios(results), "shapes": [result.to_dict() for result in results]}
        for suite, results in suites.items()
    }
    path.write_text(json.dumps({"version": FORMAT_VERSION, **machine, "suites": body}, indent=1) + "\n")


def plot_sweep(json_path: Path, path: Path) -> None:
    """Plots the `sweep` suite of a JSON report: the times over M, and cutjit's lead over the best peer."""
    from matplotlib.figure import Figure

    report = json.loads(json_path.read_text())
    shapes = report["suites"]["sweep"]["shapes"]
    rows, layer = [shape["workload"]["m"] for shape in shapes], shapes[0]["workload"]
    names = {name: None for shape in shapes for name in shape["times_us"]}
    series = {name: [shape["times_us"].get(name) or float("nan") for shape in shapes] for name in names}
    leads = [peer / ours for peer, ours in zip(series.pop("best peer"), series["cutjit"], strict=True)]

    figure = Figure(figsize=(7, 6), layout="constrained")
    times, lead = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for name, values in series.items():
        times.loglog(rows, values, "k:" if name == "floor" else ".-", label=name)
    title = f"{layer['a']} x {layer['b']}, N = {layer['n']}, K = {layer['k']}, {report['gpu']}"
    times.set(title=title, ylabel="microseconds")
    times.legend()
    lead.plot(rows, leads, ".-")
    lead.axhline(1, color="grey", linewidth=0.8)
    lead.set(xlabel="M", ylabel="best peer / cutjit")
    lead.set_xticks(rows, map(str, rows), fontsize="small")
    lead.tick_params(axis="x", which="minor", bottom=False)
    times.tick_params(axis="x", which="minor", bottom=False)
    figure.savefig(path, dpi=130)


def plot_map(json_path: Path, path: Path) -> None:
    """Plots each blind suite of a JSON report: cutjit's lead over the best peer, by M and N x K."""
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure

    report = json.loads(json_path.read_text())
    suites = {name: suite["shapes"] for name, suite in report["suites"].items() if name.startswith("blind")}
    if not suites:
        raise SystemExit(f"{json_path} has no blind suite.")
    figure = Figure(figsize=(1 + 4 * len(suites), 4), layout="constrained")
    panels = figure.subplots(1, len(suites), sharey=True, squeeze=False)[0]
    for panel, (name, shapes) in zip(panels, suites.items(), strict=True):
        timed = [each for each in shapes if each["times_us"].get("cutjit") and each["times_us"]["best peer"]]
        points = panel.scatter(
            [each["workload"]["m"] for each in timed],
            [each["workload"]["n"] * each["workload"]["k"] for each in timed],
            c=[each["times_us"]["best peer"] / each["times_us"]["cutjit"] for each in timed],
            s=90, cmap="RdBu", norm=TwoSlopeNorm(1, 0.75, 1.5), edgecolors="grey",
        )  # fmt: skip
        panel.set(title=name, xlabel="M", xscale="log", yscale="log")
    panels[0].set_ylabel("N x K")
    figure.colorbar(points, ax=panels, label=f"best peer / cutjit, {report['gpu']}", extend="both")
    figure.savefig(path, dpi=130)
