"""Fits the Hopper FP4 cost model to the timings of `benchmarks.cost_sweep`, and prints its constants.

It also says how much slower the config that the model ranks first is than the best one timed. Needs no GPU.
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scipy.optimize import least_squares

import cutjit
from benchmarks.cost_sweep import GPU, settings_of
from benchmarks.suites import Case
from cutjit.codegen.hopper.cost import COSTS, Costs, estimate_us, tiling_of, tiling_us

TIMINGS = Path(__file__).with_name("h100_timings.jsonl")


@dataclass(frozen=True)
class Contest:
    """The Hopper FP4 configs that were timed on one shape."""

    case: Case
    times_us: dict[cutjit.KernelConfig, float]

    @property
    def best_us(self) -> float:
        return min(self.times_us.values())

    def errors(self, costs: Costs) -> dict[cutjit.KernelConfig, float]:
        """With the groups' true sizes, which selection has to guess."""
        shape = self.case.shape
        rows = self.case.group_rows or [shape.m]
        return {
            each: math.log(tiling_us(each, shape, *tiling_of(each, rows), GPU, costs) / us)
            for each, us in self.times_us.items()
        }

    def regret(self, costs: Costs) -> float:
        chosen = min(self.times_us, key=lambda config: estimate_us(config, self.case.shape, GPU, costs))
        return self.times_us[chosen] / self.best_us


def read(path: Path) -> list[Contest]:
    contests = []
    for line in map(json.loads, path.read_text().splitlines()):
        rows = line["case"]["m"]
        case = Case(**line["case"] | {"m": tuple(rows) if isinstance(rows, list) else rows})
        times_us = {
            cutjit.select(**case.workload() | settings_of(name, case), gpu=GPU).config: us
            for name, us in line["us"].items()
            if not name.startswith("{")  # Another family's config.
        }
        contests.append(Contest(case, times_us))
    return contests


def fit(contests: Sequence[Contest]) -> Costs:
    """Least squares in logarithms. A config counts for less the further it is from being the best."""

    def costs_of(logarithms: Sequence[float]) -> Costs:
        return Costs(*map(math.exp, logarithms))

    def residuals(logarithms: Sequence[float]) -> list[float]:
        costs = costs_of(logarithms)
        return [
            error * (contest.best_us / contest.times_us[config]) ** 2
            for contest in contests
            for config, error in contest.errors(costs).items()
        ]

    start = [math.log(value) for value in dataclasses.astuple(COSTS)]
    return costs_of(least_squares(residuals, start, ftol=1e-3).x)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost_fit", description=__doc__)
    parser.add_argument("timings", type=Path, nargs="?", default=TIMINGS, help="the sweep's output")
    contests = read(parser.parse_args().timings)
    fitted = fit(contests)
    for name, value in dataclasses.asdict(fitted).items():
        print(f"{name}: float = {value:.3g}")
    for label, costs in (("In cost.py", COSTS), ("Fitted", fitted)):
        errors = [error for contest in contests for error in contest.errors(costs).values()]
        spread = math.sqrt(statistics.fmean(error**2 for error in errors))
        regret = statistics.geometric_mean(contest.regret(costs) for contest in contests)
        print(
            f"{label}: error {spread:.1%} over {len(errors)} timings; "
            f"its choices are {regret - 1:.1%} slower than the best on {len(contests)} shapes"
        )


if __name__ == "__main__":
    main()
