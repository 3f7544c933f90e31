"""Results as a table, as JSON, as Markdown and as a plot."""

import bisect
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.blind import MIDDLE_ROWS
from benchmarks.results import Lead, Result, mean_ratios
from cutjit.cli.output import print_table

FORMAT_VERSION = 1

# The map's bands, each under its least value. Those of N x K hold about a third of a draw each.
_ROW_BANDS = {1: "1 to 95", 96: "96 to 256", 257: "257 to 1,024", 1025: "over 1,024"}
_WEIGHT_BANDS = {1: "under 12 million", 12_000_000: "12 to 48 million", 48_000_000: "48 million or more"}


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


def write_json(path: Path, setting: Mapping[str, Any], suites: Mapping[str, Sequence[Result]]) -> None:
    """`setting` is what all the results share: the GPU, the versions and the seed."""
    body = {
        suite: {"time_over_cutjit": mean_ratios(results), "shapes": [result.to_dict() for result in results]}
        for suite, results in suites.items()
    }
    path.write_text(json.dumps({"version": FORMAT_VERSION, **setting, "suites": body}, indent=1) + "\n")


def _read_blind(json_paths: Sequence[Path]) -> tuple[str, dict[str, list[Lead]]]:
    """The GPU and seeds in words, and each blind suite's leads. A shape's last timing counts."""
    gpus, seeds = set(), set()
    suites: dict[str, dict[str, Lead]] = {}
    for path in json_paths:
        try:
            report = json.loads(path.read_text())
            if report["version"] != FORMAT_VERSION:
                raise ValueError(f"its version is {report['version']}, not {FORMAT_VERSION}")
            blind = {name: suite for name, suite in report["suites"].items() if name.startswith("blind")}
            for name, suite in blind.items():
                leads = map(Lead.of, suite["shapes"])
                suites.setdefault(name, {}).update((lead.label, lead) for lead in leads)
            gpus.add(report["gpu"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path} is not a file that --json wrote: {error!r}") from None
        if not blind:
            raise SystemExit(f"{path} has no blind suite.")
        seeds.add(str(report.get("seed", "unknown")))
    if len(gpus) > 1:
        raise SystemExit(f"The files are from {' and '.join(sorted(gpus))}. Summarise each GPU's apart.")
    setting = f"{gpus.pop()}, seed{'s' * (len(seeds) > 1)} {', '.join(sorted(seeds))}"
    return setting, {name: list(leads.values()) for name, leads in suites.items()}


def _markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headers, *rows))
    return "\n".join([head, "|---" * len(headers) + "|", *body])


def _mean_cell(leads: Sequence[Lead]) -> str:
    if not leads:
        return "-"
    mean = statistics.geometric_mean(lead.ratio for lead in leads)
    return f"**{mean:.3f}** ({len(leads)})" if mean < 1 else f"{mean:.3f} ({len(leads)})"


def _headline(suite: str, leads: Sequence[Lead]) -> list[str]:
    known = [lead for lead in leads if lead.is_known]
    worst = min(known, key=lambda lead: lead.ratio, default=None)
    return [
        f"`{suite}`",
        _mean_cell([lead for lead in known if lead.m in MIDDLE_ROWS]),
        _mean_cell(known),
        f"{worst.ratio:.3f} at {worst.label}" if worst else "-",
        str(sum(lead.ratio < 1 for lead in known)),
        str(len(leads) - len(known)),
    ]


def _band(bands: Mapping[int, str], value: int) -> str:
    return list(bands.values())[bisect.bisect(list(bands), value) - 1]


def _map_table(leads: Sequence[Lead]) -> str:
    cells: dict[str, dict[str, list[Lead]]] = {
        weights: {rows: [] for rows in _ROW_BANDS.values()} for weights in _WEIGHT_BANDS.values()
    }
    for lead in leads:
        cells[_band(_WEIGHT_BANDS, lead.weight_elements)][_band(_ROW_BANDS, lead.m)].append(lead)
    return _markdown_table(
        ["N·K", *(f"M {rows}" for rows in _ROW_BANDS.values())],
        ([weights, *map(_mean_cell, by_rows.values())] for weights, by_rows in cells.items()),
    )


def _suite_paragraphs(leads: Sequence[Lead]) -> Iterable[str]:
    known = [lead for lead in leads if lead.is_known]
    yield _map_table(known)
    if lost := sorted((lead for lead in known if lead.ratio < 1), key=lambda lead: lead.ratio):
        yield _markdown_table(
            ["Lost shape", "cutjit, µs", "Best peer, µs", "Lead"],
            (
                [lead.label, f"{lead.ours_us:.2f}", f"{lead.peer_us:.2f}", f"{lead.ratio:.3f}"]
                for lead in lost
            ),
        )
    for lead in leads:
        if not lead.is_known:
            cause = "a peer failed, or none ran" if lead.ours_us else "cutjit has no time"
            yield f"{lead.label} is left out: {cause}."


def blind_summary(json_paths: Sequence[Path]) -> str:
    """The blind suites of JSON reports as Markdown: their means, then each one's map and losses."""
    setting, suites = _read_blind(json_paths)
    middle = f"M {MIDDLE_ROWS[0]} to {MIDDLE_ROWS[-1]:,}"
    paragraphs = [
        f"Best peer / cutjit on {setting}: geometric means, with the number of shapes in brackets.",
        _markdown_table(
            ["Suite", middle, "All M", "Worst shape", "Lost", "Left out"],
            (_headline(suite, leads) for suite, leads in suites.items()),
        ),
    ]
    for suite, leads in suites.items():
        paragraphs += [f"### `{suite}`", *_suite_paragraphs(leads)]
    return "\n\n".join(paragraphs)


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
