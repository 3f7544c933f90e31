"""Runs kernels on this GPU, and compares each element of their results with float64."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

import cutjit
from cutjit.cache.tools import cutlass
from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Family, Shape, all_families
from cutjit.codegen.formats import BLOCK_FORMATS, DATA_LAYOUTS
from cutjit.codegen.legality import Resolved, completions
from cutjit.codegen.render import render_text
from cutjit.deploy.cells import Cell
from cutjit.deploy.probes import make_probe
from cutjit.errors import ConfigError, CutjitError, LaunchError
from cutjit.runtime import devices
from cutjit.runtime.builds import build_all
from cutjit.runtime.kernel import ConfigLike, Kernel, get_kernel
from cutjit.runtime.schedule.calls import Call, Task
from cutjit.runtime.schedule.sequencing import steps_for
from cutjit.runtime.schedule.steps import Copy, CopyPart

# Several tiles each way with a ragged last one, and more steps along K than any pipeline has stages.
_M, _N, _K = 301, 403, 2336
_BATCH = 2
_GROUPS = 5


@dataclass(frozen=True)
class Verdict:
    """How one kernel of a family fared."""

    family: str
    config: KernelConfig
    failure: str | None


def _shapes(config: KernelConfig) -> Iterator[Shape]:
    """Shapes for a config, from the most awkward to the roundest."""
    is_grouped, has_n = bool(config.grouping), config.operation.has_n
    for multiple in (1, 8, 16, 128, 256):
        m, n, k = (-(-extent // multiple) * multiple for extent in (_M, _N, _K))
        for rows, columns in ((m, n), (1, n), (m, 1)) if has_n else ((m, 1),):
            yield Shape(rows, columns, k, 1 if is_grouped else _BATCH, _GROUPS if is_grouped else 1)


def _can_be_stored(config: KernelConfig, shape: Shape) -> bool:
    stored = ((config.a, config.a_layout, shape.m), (config.b, config.b_layout, shape.n))
    for element, layout, rows in (*stored, (config.out_dtype, config.out_layout, shape.m)):
        tile = DATA_LAYOUTS[layout if layout and element in BLOCK_FORMATS else "row_major"]
        if rows % tile.rows or shape.k % tile.columns:
            return False
    return True


def awkward_shape(resolved: Resolved) -> Shape:
    """The least regular of a few shapes that the kernel computes on its operands as they are."""
    config = resolved.requested
    for shape in _shapes(config):
        if _can_be_stored(config, shape) and shortlist.refusal(resolved, shape) is None:
            steps = steps_for(resolved, config, Call(Task(config), shape).placement)
            if not any(isinstance(s, Copy) or (isinstance(s, CopyPart) and s.part == "data") for s in steps):
                return shape
    raise ConfigError(f"None of the self-test's shapes suits {config}; pass one.")


def check(config: ConfigLike, shape: Shape | None = None) -> None:
    """Runs a config's kernel on random operands. Raises `LaunchError` if any element is wrong."""
    kernel = get_kernel(config)
    shape = shape or awkward_shape(kernel.resolved)
    if fault := make_probe(kernel.config, shape).fault_of(kernel):
        raise LaunchError(f"{kernel} gave a wrong result for {shape}: {fault}.")


def part_built_by(family: Family, resolved: Resolved) -> Resolved | None:
    """A kernel itself, or one of its helpers."""
    return next((each for each in (resolved, *resolved.helpers) if each.family is family), None)


def samples_of(family: Family, arch: str) -> Iterator[Resolved]:
    """A family's samples as that family builds them, even where another would be preferred."""
    for sample in family.samples(arch):
        ways = completions(sample.replace(arch=arch), ())
        yield next(each for each in ways if part_built_by(family, each))


def _one_for_each_op(family: Family, arch: str) -> list[tuple[str, Kernel]]:
    first: dict[str | None, Resolved] = {}
    for resolved in samples_of(family, arch):
        if not resolved.requested.operation.is_step:
            first.setdefault(resolved.config.op, resolved)
    return [(family.name, Kernel(resolved)) for resolved in first.values()]


def check_families(jobs: int | None = None) -> list[Verdict]:
    """Builds and checks a kernel for each operation of every family that suits the current GPU."""
    arch = devices.current_gpu().arch
    suited = [family for family in all_families() if arch in family.archs]
    kernels = list(itertools.chain(*(_one_for_each_op(family, arch) for family in suited)))
    outcomes = build_all([kernel for _, kernel in kernels], jobs)
    verdicts = []
    for name, kernel in kernels:
        failure = next(filter(None, (outcomes[part].error for part in kernel.builds)), None)
        try:
            if failure is None:
                check(kernel.config)
        except (CutjitError, RuntimeError) as error:  # torch reports a kernel's crash as a RuntimeError.
            failure = error
        verdicts.append(Verdict(name, kernel.config, str(failure) if failure else None))
    return verdicts


def report(verdicts: Sequence[Verdict], cells: Sequence[Cell], nvcc: str) -> str:
    """A page of Markdown to attach to an issue."""
    gpu = devices.current_gpu()
    facts = {
        "Taken for": f"{gpu.name}, {gpu.arch}, {gpu.sm_count} SMs, {gpu.smem_bytes} bytes of shared memory",
        "cutjit": cutjit.__version__,
        "torch": torch.__version__,
        "CUTLASS": cutlass.version(),
        "nvcc": nvcc,
    }
    failures = [(each.config, each.failure) for each in verdicts if each.failure]
    failures += [(each.schedule.kernel.config, each.failure) for each in cells if each.failure]
    parts = {"facts": facts, "verdicts": verdicts, "cells": cells, "failures": failures}
    return render_text("selftest.md.j2", {"device": torch.cuda.get_device_name(), **parts})
