"""Times cutjit, its peers and the floor in turn, by CUDA-graph replay with the weights cold in the L2.

Every result is first checked against float64. The exit status is 1 if any contender failed.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks import blind, report
from benchmarks.results import Lineup, Result
from benchmarks.suites import FP4_SUITES, AnyCase
from benchmarks.worker import Worker, call_here
from cutjit import CutjitError, KernelConfig


def _config(text: str) -> dict[str, Any]:
    try:
        return KernelConfig.from_json(text).to_dict()
    except CutjitError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        help=f"of {', '.join(blind.all_suites(0))}, or all; by default {', '.join(FP4_SUITES)}",
    )
    add("--seed", type=int, default=0, help="which shapes the blind suites draw")
    add("--match", default="", metavar="TEXT", help="only the shapes whose label holds this")
    add("--skip", action="append", default=[], metavar="NAME", help="leave out contenders named like this")
    add("--config", action="append", default=[], type=_config, metavar="JSON", help="also time this config")
    add("--tune", action="store_true", help="also time the config that tuning finds")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--plot", type=Path, metavar="FILE", help="plot the sweep suite of the --json file")
    add(
        "--map",
        type=Path,
        metavar="FILE",
        help="plot the blind suites' lead of the --json file over M and N*K",
    )
    add(
        "--summary",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="measure nothing: print the blind suites of these --json files as Markdown",
    )
    add("--no-run", action="store_true", help="measure nothing: for --plot or --manifest, without a GPU")
    add("--manifest", type=Path, metavar="FILE", help="write the shapes as workloads, for prewarm or tune")
    add("--build-only", action="store_true", help="compile every contender's kernels in parallel, and stop")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many --build-only runs at once")
    arguments = parser.parse_args()
    if arguments.summary and (arguments.suites or arguments.json or arguments.manifest):
        parser.error("--summary only reads its files, so it takes no suite, --json or --manifest")
    suites = blind.all_suites(arguments.seed)
    arguments.suites = list(suites) if arguments.suites == ["all"] else arguments.suites or list(FP4_SUITES)
    if unknown := [suite for suite in arguments.suites if suite not in suites]:
        parser.error(f"{unknown[0]!r} is no suite; choose among {', '.join(suites)}")
    if arguments.plot and not (arguments.json and (arguments.no_run or "sweep" in arguments.suites)):
        parser.error("--plot needs --json and the sweep suite")
    if arguments.map and not arguments.json:
        parser.error("--map needs --json")
    arguments.cases = {
        suite: cases
        for suite in arguments.suites
        if (cases := [case for case in suites[suite] if arguments.match in case.label])
    }
    if not arguments.cases:
        parser.error(f"no shape's label holds {arguments.match!r}")
    return arguments


def _measure(cases: dict[str, list[AnyCase]], lineup: Lineup, seed: int, json_path: Path | None) -> bool:
    worker = Worker()
    machine = worker.call("machine")
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    results: dict[str, list[Result]] = {}
    for suite in cases:
        for case in cases[suite]:
            try:
                result = worker.call("measure", case, lineup)
            except Exception as error:
                result = Result(case, failure=f"{type(error).__name__}: {error}")
            results.setdefault(suite, []).append(result)
            if json_path:
                report.write_json(json_path, {**machine, "seed": seed}, results)
        report.print_suite(suite, results[suite])
        sys.stdout.flush()
    worker.close()
    return not any(result.failures for suite in results.values() for result in suite)


def main() -> int:
    arguments = _arguments()
    if arguments.summary:
        print(report.blind_summary(arguments.summary))
        return 0
    lineup = Lineup(arguments.config, arguments.tune, tuple(name.lower() for name in arguments.skip))
    cases = [case for suite in arguments.cases.values() for case in suite]
    if arguments.manifest:
        arguments.manifest.write_text(json.dumps({"workload": [case.workload() for case in cases]}, indent=1))
    if arguments.build_only:
        failures = call_here("build", cases, lineup, arguments.jobs)
        for case, run in failures:
            print(f"FAILED {case.label}: {run.name}: {run.failure}")
        print(f"Built the contenders of {len(cases)} shapes; {len(failures)} failed.")
        return bool(failures)
    passed = arguments.no_run or _measure(arguments.cases, lineup, arguments.seed, arguments.json)
    if arguments.plot:
        report.plot_sweep(arguments.json, arguments.plot)
    if arguments.map:
        report.plot_map(arguments.json, arguments.map)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
