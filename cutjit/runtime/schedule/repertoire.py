"""Thins out a shortlist for one layer, so that all values of M together need few builds. Needs no torch."""

import collections
import functools
import math
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.gpus import Gpu
from cutjit.runtime.schedule.calls import Call, Placement, Task
from cutjit.runtime.schedule.options import Option, shortlisted

MOST_BUILDS = 12

SAMPLED_ROWS = (1, 4, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 768, 1024, 1152, 2048, 4096, 8192)
"""The values of M, for each group, at which kernels are compared."""

Ranking = Sequence[tuple[int, float]]
"""The numbers and times of the kernels that can compute one sampled M, the fastest first."""


def _worth(rankings: Sequence[Ranking]) -> dict[int, tuple[float, float]]:
    """What each kernel gains on the runner-up wherever it wins, and how near it ever comes to winning."""
    gains: dict[int, float] = {}
    nearness: dict[int, float] = {}
    for ranking in filter(None, rankings):
        winner, best_us = ranking[0]
        margin = math.log(ranking[1][1] / best_us) if len(ranking) > 1 else math.inf
        gains[winner] = gains.get(winner, 0) + margin
        for number, us in ranking:
            if best_us / us > nearness.get(number, 0):
                nearness[number] = best_us / us
    return {number: (gains.get(number, 0), near) for number, near in nearness.items()}


def thin_out(rankings: Sequence[Ranking], builds: Mapping[int, Collection[Hashable]]) -> set[int]:
    """Drops the kernel that would be missed least, until the rest need at most `MOST_BUILDS` libraries.

    A kernel that alone can compute some M is always kept.
    """
    worth = _worth(rankings)
    users = collections.Counter(build for number in worth for build in builds[number])
    while len(users) > MOST_BUILDS:
        least = min(worth, key=worth.__getitem__)
        gain, _ = worth.pop(least)
        if gain == math.inf:
            return {least, *worth}
        for build in builds[least]:
            users[build] -= 1
            if not users[build]:
                del users[build]
        # Dropping a kernel that never wins changes only the winners' margins, which matter once all win.
        if min(worth.values())[1] == 1:
            rankings = [[entry for entry in ranking if entry[0] in worth] for ranking in rankings]
            worth = _worth(rankings)
    return set(worth)


@functools.lru_cache(maxsize=1024)
def repertoire(stored: KernelConfig, n: int, k: int, batch: int, groups: int, gpu: Gpu) -> tuple[Option, ...]:
    """The part of the shortlist that serves a layer, whatever its M."""
    options, task = shortlisted(stored, stored, gpu), Task(stored)
    calls = [Call(task, Shape(rows * groups, n, k, batch, groups)) for rows in SAMPLED_ROWS]
    rankings: list[list[tuple[int, float]]] = [[] for _ in calls]
    by_placement: dict[Placement, list[tuple[Shape, list[tuple[int, float]]]]] = {}
    for call, ranking in zip(calls, rankings, strict=True):
        by_placement.setdefault(call.placement, []).append((call.shape, ranking))
    builds, tallest = {}, calls[-1].placement
    for number, option in enumerate(options):
        takes_all = option.refusal((calls[0].shape, calls[-1].shape)) is None
        for placement, samples in by_placement.items():
            estimate_us = option.estimator(placement)
            for shape, ranking in samples:
                if takes_all or option.refusal((shape,)) is None:
                    ranking.append((number, estimate_us(shape)))
        builds[number] = option.library_names(tallest)
    kept = thin_out([sorted(ranking, key=operator.itemgetter(1)) for ranking in rankings], builds)
    return tuple(options[number] for number in sorted(kept))
