"""Runs kernels on this GPU, and compares each element of their results with float64."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

import cutjit
from cutjit.cache.tools import cutlass
from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Family, LayerShape, Shape, all_families
from cutjit.codegen.formats import BLOCK_FORMATS, DATA_LAYOUTS
from cutjit.codegen.legality import Resolved, completions
from cutjit.codegen.render import render_text
from cutjit.deploy.cells import Cell
from cutjit.deploy.layer_probe import LayerProbe
from cutjit.deploy.probes import make_probe
from cutjit.errors import ConfigError, CutjitError, LaunchError
from cutjit.runtime import devices
from cutjit.runtime.builds import Outcome, build_all
from cutjit.runtime.kernel import ConfigLike, Kernel, LayerKernels, get_kernel
from cutjit.runtime.ops.moe import moe
from cutjit.runtime.schedule import experts
from cutjit.runtime.schedule.calls import Call, Task
from cutjit.runtime.schedule.sequencing import steps_for
from cutjit.runtime.schedule.steps import Copy, CopyPart
from cutjit.runtime.schedule.winners import Winners

# Several tiles each way with a ragged last one, and more steps along K than any pipeline has stages.
_M, _N, _K = 301, 403, 2336
_BATCH = 2
_GROUPS = 5

_LAYER = KernelConfig(op="moe", a="bfloat16", b="nvfp4", b_scale_layout="row_major")
# Few enough slots for both ways, and more than one warp of the sort takes.
_LAYER_SHAPE = LayerShape(37, 160, 416, groups=_GROUPS, top_k=3)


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
    """With and without gating, where the family's samples have both."""
    first: dict[tuple[str | None, bool], Resolved] = {}
    for resolved in samples_of(family, arch):
        if not resolved.requested.operation.is_step:
            first.setdefault((resolved.config.op, bool(resolved.config.gating)), resolved)
    return [(family.name, Kernel(resolved)) for resolved in first.values()]


def _check_layer(kernels: LayerKernels) -> None:
    probe = LayerProbe(_LAYER, _LAYER_SHAPE)
    if fault := probe.fault(moe(probe.x, *probe.weights, *probe.routing, config=kernels)):
        raise LaunchError(f"{kernels} gave a wrong result for {_LAYER_SHAPE}: {fault}.")


def _failure(kernel: Kernel, outcomes: Mapping[Kernel, Outcome], run: Callable[[], None]) -> str | None:
    """Why a kernel did not build, or else why it did not pass."""
    if failed := next(filter(None, (outcomes[part].error for part in kernel.builds)), None):
        return str(failed)
    try:
        run()
    except (CutjitError, OSError, RuntimeError) as error:  # torch reports a crash as a RuntimeError.
        return str(error)
    return None


def check_families(jobs: int | None = None) -> list[Verdict]:
    """Builds and checks a kernel for each operation of every family that suits the current GPU.

    The `routing` family runs only within an expert layer, so one of those is checked by each of its ways.
    """
    gpu = devices.current_gpu()
    suited = [family for family in all_families() if gpu.arch in family.archs]
    kernels = list(itertools.chain(*(_one_for_each_op(family, gpu.arch) for family in suited)))
    ways = [_LAYER.replace(arch=gpu.arch, grouping=each) for each in experts.groupings(_LAYER_SHAPE)]
    layers = {way: experts.ranking(way, _LAYER_SHAPE, gpu, Winners.none())[0].kernel for way in ways}
    outcomes = build_all([*(kernel for _, kernel in kernels), *layers.values()], jobs)
    verdicts = []
    for name, kernel in kernels:
        failure = _failure(kernel, outcomes, functools.partial(check, kernel.config))
        verdicts.append(Verdict(name, kernel.config, failure))
    for way, layer in layers.items():
        failure = _failure(layer, outcomes, functools.partial(_check_layer, layer))
        verdicts.append(Verdict(f"routing by {way.grouping}", way, failure))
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
