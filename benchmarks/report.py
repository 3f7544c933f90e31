"""Results as a table, as JSON and as a plot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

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
