"""What the cache has done for this process."""

import threading
from typing import TypedDict


class Stats(TypedDict):
    hits: int
    """Requests served by a bundle, the cache, the remote or another process's build."""
    misses: int
    """Requests that had to be compiled, or were refused."""
    compiles: int
    """Builds that succeeded."""
    compile_seconds: float
    """The time spent in all builds."""


_lock = threading.Lock()
_stats = Stats(hits=0, misses=0, compiles=0, compile_seconds=0.0)


def add(*, hits: int = 0, misses: int = 0, compiles: int = 0, compile_seconds: float = 0.0) -> None:
    with _lock:
        _stats["hits"] += hits
        _stats["misses"] += misses
        _stats["compiles"] += compiles
        _stats["compile_seconds"] += compile_seconds


def stats() -> Stats:
    """This process's `hits`, `misses`, `compiles` and `compile_seconds`, as a new dict."""
    with _lock:
        return _stats.copy()
