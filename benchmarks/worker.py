"""The process that uses the GPU. A CUDA context that a kernel has broken is replaced with its process."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def call_here(function: str, *arguments: Any) -> Any:
    """Calls a function of `measure`, which is imported here so that the parent need not load torch."""
    import torch

    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU, and torch finds none.")
    from benchmarks import measure

    return getattr(measure, function)(*arguments)


class Worker:
    def __init__(self) -> None:
        self._process: ProcessPoolExecutor | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        """`call_here` in the worker's process. After any failure, the next call gets a new one."""
        self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._process.submit(call_here, function, *arguments).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._process:
            self._process.shutdown()
        self._process = None
