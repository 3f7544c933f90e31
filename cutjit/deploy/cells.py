"""Checks and times, on this GPU, what a call with no config runs for each supported pair of formats."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import HALF_DTYPES
from cutjit.codegen.gpus import Gpu
from cutjit.deploy import timing
from cutjit.deploy.probes import make_probe, uneven_rows
from cutjit.errors import CutjitError
from cutjit.runtime import devices
from cutjit.runtime.builds import build_all
from cutjit.runtime.schedule import selection
from cutjit.runtime.schedule.options import Schedule

PAIRS = (
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("bfloat16", "nvfp4"),
    ("bfloat16", "mxfp4"),
    ("float16", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("mxfp8", "mxfp4"),
    ("bfloat16", "mxfp8"),
    ("bfloat16", "bfloat16"),
    ("float16", "float16"),
    ("float8_e4m3fn", "float8_e4m3fn"),
    ("bfloat16", "fp8_rowwise"),
    ("bfloat16", "fp8_128x128"),
    ("fp8_rowwise", "fp8_rowwise"),
    ("fp8_1x128", "fp8_rowwise"),
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_rowwise", "fp8_128x128"),
    ("fp8_128x128", "fp8_rowwise"),
)
"""A and B: at least one for each row of the table in docs/support.md that every target has."""

HOPPER_PAIRS = (("fp8_rowwise", "mxfp4"), ("fp8_rowwise", "nvfp4"))

# A step of generation, a prompt, and a layer of experts.
SHAPES = (Shape(16, 4096, 4096), Shape(2048, 4096, 4096), Shape(1024, 2048, 2048, groups=8))


@dataclass(frozen=True)
class Cell:
    """How one pair of formats fared at one shape."""

    schedule: Schedule
    failure: str | None = None
    time_us: float | None = None
    torch_us: float | None = None
    """Of `torch.mm` on 16-bit operands of the same shape, once for each group."""

    @property
    def name(self) -> str:
        config, shape = self.schedule.call.task.stored, self.schedule.call.shape
        groups = f" in {shape.groups} groups" if config.grouping else ""
        return f"{config.a} x {config.b}, {shape.m}x{shape.n}x{shape.k}{groups}"

    @property
    def route(self) -> str:
        resolved = self.schedule.resolved
        return "decode, " * bool(resolved.decoding) + resolved.family.name


def schedules(gpu: Gpu) -> Iterator[Schedule]:
    for (a, b), shape in itertools.product(PAIRS + HOPPER_PAIRS * (gpu.arch == "sm_90a"), SHAPES):
        op = "grouped_gemm" if shape.groups > 1 else "gemm"
        yield selection.choose(KernelConfig(op=op, a=a, b=b), shape, gpu)


def _torch_calls(shape: Shape, dtype: torch.dtype) -> list[timing.Call]:
    sizes = uneven_rows(shape.m, shape.groups)
    a = torch.randn(shape.m, shape.k, dtype=dtype, device="cuda")
    b = torch.randn(shape.groups, shape.n, shape.k, dtype=dtype, device="cuda")
    parts = list(zip(torch.split(a, sizes), torch.split(a.new_empty(shape.m, shape.n), sizes), strict=True))

    def multiply(weights: torch.Tensor) -> None:
        for (rows, out), own in zip(parts, weights, strict=True):
            torch.mm(rows, own.T, out=out)

    return [functools.partial(multiply, b.clone()) for _ in range(timing.cold_copies(b.nbytes))]


def _measured(cell: Cell) -> Cell:
    kernel, shape = cell.schedule.kernel, cell.schedule.call.shape
    probe = make_probe(kernel.config, shape)
    if fault := probe.fault_of(kernel):
        return replace(cell, failure=f"a wrong result: {fault}")
    dtype = getattr(torch, str(kernel.config.a) if kernel.config.a in HALF_DTYPES else "bfloat16")
    calls = {"ours": probe.cold_calls(kernel), "torch": _torch_calls(shape, dtype)}
    times = timing.median_us({name: timing.capture(each) for name, each in calls.items()}, rounds=5)
    return replace(cell, time_us=times["ours"], torch_us=times["torch"])


def check_cells(jobs: int | None = None) -> Iterator[Cell]:
    """Builds all kernels side by side first. A cell is timed only if its result matches float64."""
    cells = [Cell(each) for each in schedules(devices.current_gpu())]
    outcomes = build_all([cell.schedule.kernel for cell in cells], jobs)
    for cell in cells:
        try:
            for part in cell.schedule.kernel.builds:
                if error := outcomes[part].error:
                    raise error
            measured = _measured(cell)
            torch.cuda.empty_cache()  # Each graph has left a pool of its own behind.
        except (CutjitError, OSError, RuntimeError) as error:  # torch reports a crash as a RuntimeError.
            measured = replace(cell, failure=str(error))
        yield measured
