"""What is asked for and what comes back, and the ratios that follow from it."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.suites import AnyCase


@dataclass(frozen=True)
class Lineup:
    """Changes to the usual contenders."""

    configs: Sequence[dict[str, Any]] = ()
    tune: bool = False
    skipped: tuple[str, ...] = ()
    """Beginnings of names, in lower case."""


@dataclass
class Run:
    """One contender on one case. Its role is `ours`, `peer` or `floor`."""

    name: str
    role: str
    time_us: float | None = None
    error: float | None = None
    how: str = ""
    failure: str | None = None


@dataclass(frozen=True)
class Result:
    case: AnyCase
    runs: list[Run] = field(default_factory=list)
    arithmetic_us: float = 0.0
    failure: str | None = None

    @property
    def failures(self) -> list[str]:
        return [self.failure] if self.failure else [f"{r.name}: {r.failure}" for r in self.runs if r.failure]

    def _best_us(self, role: str) -> float | None:
        """The best of a role is unknown if one of them failed, since that one might have been it."""
        times = [run.time_us for run in self.runs if run.role == role]
        return min(filter(None, times)) if times and all(times) else None

    @property
    def times_us(self) -> dict[str, float | None]:
        """Each contender's time, then the best peer's and the floor."""
        read_us = self._best_us("floor")
        return {run.name: run.time_us for run in self.runs if run.role != "floor"} | {
            "best peer": self._best_us("peer"),
            "floor": read_us and max(read_us, self.arithmetic_us),
        }

    def ratio(self, name: str) -> float | None:
        """How many times as long as cutjit `name` takes."""
        theirs, ours = self.times_us.get(name), self.times_us.get("cutjit")
        return theirs / ours if theirs and ours else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "shape": self.case.label,
            "workload": self.case.workload(),
            "times_us": self.times_us,
            "arithmetic_us": self.arithmetic_us,
            "runs": [asdict(run) for run in self.runs],
            "failure": self.failure,
        }


@dataclass(frozen=True)
class Lead:
    """cutjit beside the best peer on one shape. A time is None if it failed, or if any peer did."""

    label: str
    m: int
    weight_elements: int
    ours_us: float | None
    peer_us: float | None

    @staticmethod
    def of(shape: Mapping[str, Any]) -> "Lead":
        """Reads what `Result.to_dict` gives."""
        size, times_us = shape["workload"], shape["times_us"]
        return Lead(
            shape["shape"], size["m"], size["n"] * size["k"], times_us.get("cutjit"), times_us["best peer"]
        )

    @property
    def is_known(self) -> bool:
        return bool(self.ours_us and self.peer_us)

    @property
    def ratio(self) -> float:
        assert self.ours_us and self.peer_us
        return self.peer_us / self.ours_us


def mean_ratios(results: Sequence[Result]) -> dict[str, float]:
    """The geometric mean of each ratio that is known for every one of a suite's shapes."""
    names = [name for name in results[0].times_us if name != "cutjit"]
    ratios = {name: [result.ratio(name) for result in results] for name in names}
    return {name: statistics.geometric_mean(filter(None, each)) for name, each in ratios.items() if all(each)}
