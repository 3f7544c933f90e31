"""How many builds this machine, or this container, can run at once."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cutjit.cache.recipe import Recipe
from cutjit.errors import ConfigError

_log = logging.getLogger("cutjit.cache")

# The peaks under nvcc 13.0, rounded up: of a kernel on CuTe's layouts, as all CollectiveBuilder kernels are,
# and of any other, whose two front ends take under 0.5 GiB each.
BUILD_BYTES = 4 * 2**30
SMALL_BUILD_BYTES = 2**30
_LARGE_HEADER = re.compile(
    r"#\s*include\s*<(cute/(tensor|layout)|cutlass/(gemm|epilogue)/(?!threadblock/|warp/))"
)
# What is left for the process that asks for the builds.
_RESERVED_BYTES = 2**30

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """The folders of our control group and of all above it, under version 1 and version 2.

    In a container, only the top one may exist, and then it is the container's own.
    """
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = CGROUPS / controller if controllers else CGROUPS
            group = Path(name.lstrip("/"))
            yield from (top / level for level in (group, *group.parents))


def cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        first_version = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        with contextlib.suppress(ValueError):
            quota, period = map(int, (_read(group / "cpu.max") or first_version).split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def memory_bytes() -> int:
    total = re.search(r"MemTotal:\s*(\d+) kB", _read(PROC / "meminfo"))
    limits = [int(total[1]) * 1024] if total else []
    for group in _groups("memory"):
        texts = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits, default=BUILD_BYTES)


def build_bytes(recipe: Recipe) -> int:
    """The memory that building a recipe can take."""
    is_large = any(map(_LARGE_HEADER.search, (recipe.source, *recipe.headers.values())))
    return BUILD_BYTES if is_large else SMALL_BUILD_BYTES


def builds_that_fit(each_bytes: int) -> int:
    return max(1, (memory_bytes() - _RESERVED_BYTES) // each_bytes)


def job_limit(requested: int | None = None, recipes: Iterable[Recipe] = ()) -> int:
    """The jobs to run at once: `requested`, or else one a core, but no more than fit in memory.

    It counts the smallest of `recipes`, since a larger one waits for room; without any, the largest kind.
    """
    if requested is not None and (type(requested) is not int or requested < 1):
        raise ConfigError(f"jobs={requested!r} is not a count of builds. Give 1 or more, or leave it out.")
    each_bytes = min(map(build_bytes, recipes), default=BUILD_BYTES)
    fitting = builds_that_fit(each_bytes)
    if requested and requested > fitting:
        _log.warning(
            "cutjit: running %d builds at once, not %d: each can need %d GiB, and the memory is %.1f GiB",
            *(fitting, requested, each_bytes >> 30, memory_bytes() / 2**30),
        )
    return min(requested or cores(), fitting)
