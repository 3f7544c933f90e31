"""Fits the cost models of cutjit's own mainloops to `benchmarks.cost_sweep`'s timings.

It prints their constants, and how much slower the config that they rank first is than the best one timed.
Needs no GPU.
"""

import argparse
import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.optimize import least_squares

import cutjit
from benchmarks.cost_sweep import GPU, settings_of
from benchmarks.suites import Case
from cutjit.codegen.families.hopper_fp4 import cost as hopper_cost
from cutjit.codegen.families.hopper_fp8 import cost as fp8_cost
from cutjit.codegen.families.portable import cost as portable_cost
from cutjit.codegen.families.sm80_dense import cost as dense_cost
from cutjit.codegen.family import Shape

TIMINGS = sorted(Path(__file__).parent.glob("h100_*.jsonl"))

_MODELS = {
    "hopper_fp4": hopper_cost,
    "hopper_fp8": fp8_cost,
    "portable": portable_cost,
    "sm80_dense": dense_cost,
}


@functools.lru_cache(maxsize=1024)
def _model(family: str, config: cutjit.KernelConfig, costs: Any) -> Any:
    return _MODELS[family].Model(config, GPU, costs)


@dataclass(frozen=True)
class Timing:
    case: Case
    family: str
    config: cutjit.KernelConfig
    us: float
    best_us: float
    """Of all configs on this shape."""

    @functools.cached_property
    def shape(self) -> Shape:
        """A model's N counts rows of B."""
        return dataclasses.replace(self.case.shape, n=self.case.weight_rows)

    def estimate_us(self, costs: Any) -> float:
        return float(_model(self.family, self.config, costs).estimate_us(self.shape))

    def error(self, costs: Any) -> float:
        """Hopper's models are told the groups' true sizes, which in selection they have to guess."""
        model = _model(self.family, self.config, costs)
        if not (self.case.group_rows and isinstance(model, hopper_cost.Model)):
            return math.log(self.estimate_us(costs) / self.us)
        tiling = hopper_cost.tiling_of(model.widths, self.case.group_rows)
        return math.log(model.mean_us(self.shape, [(*tiling, 1)]) / self.us)


def read(path: Path) -> list[list[Timing]]:
    """The timings of each shape."""
    contests = []
    for line in map(json.loads, path.read_text().splitlines()):
        rows = line["case"]["m"]
        case = Case(**line["case"] | {"m": tuple(rows) if isinstance(rows, list) else rows})
        contest = []
        for name, us in line["us"].items():
            if name.startswith("{"):
                kernel = cutjit.get_kernel(json.loads(name))
            else:
                kernel = cutjit.select(**case.workload() | settings_of(name, case), gpu=GPU)
            if kernel.family.name in _MODELS:
                contest.append(Timing(case, kernel.family.name, kernel.config, us, min(line["us"].values())))
        contests.append(contest)
    return contests


def fit(timings: Sequence[Timing], start: Any) -> Any:
    """Least squares in logarithms. A config counts for less the further it is from being the best."""

    def costs_of(logarithms: Sequence[float]) -> Any:
        return type(start)(*map(math.exp, logarithms))

    def residuals(logarithms: Sequence[float]) -> list[float]:
        costs = costs_of(logarithms)
        return [timing.error(costs) * (timing.best_us / timing.us) ** 2 for timing in timings]

    logarithms = [math.log(value) for value in dataclasses.astuple(start)]
    # A constant that the timings say little about stays within a factor of e^3.
    bounds = [each - 3 for each in logarithms], [each + 3 for each in logarithms]
    return costs_of(least_squares(residuals, logarithms, bounds=bounds, ftol=1e-3).x)


def _regret(contest: Sequence[Timing], costs: Mapping[str, Any]) -> float:
    chosen = min(contest, key=lambda timing: timing.estimate_us(costs[timing.family]))
    return chosen.us / chosen.best_us


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost_fit", description=__doc__)
    parser.add_argument("timings", type=Path, nargs="*", default=TIMINGS, help="the sweeps' outputs")
    parser.add_argument("--family", action="append", choices=_MODELS, help="fit only this; may be repeated")
    options = parser.parse_args()
    contests = [contest for path in options.timings for contest in read(path)]
    present = {family: model.COSTS for family, model in _MODELS.items()}
    fitted = dict(present)
    for family in options.family or _MODELS:
        model = _MODELS[family]
        if not (timings := [timing for contest in contests for timing in contest if timing.family == family]):
            print(f"# {model.__name__}: no timings")
            continue
        costs = fitted[family] = fit(timings, model.COSTS)
        spread = math.sqrt(statistics.fmean(timing.error(costs) ** 2 for timing in timings))
        print(f"# {model.__name__}: error {spread:.1%} over {len(timings)} timings")
        for name, value in dataclasses.asdict(costs).items():
            print(f"{name}: float = {float(f'{value:.3g}')}")
    for label, costs in (("present", present), ("fitted", fitted)):
        regret = statistics.geometric_mean(_regret(contest, costs) for contest in contests)
        print(
            f"# The {label} constants choose {regret - 1:.1%} slower than the best on {len(contests)} shapes."
        )


if __name__ == "__main__":
    main()
