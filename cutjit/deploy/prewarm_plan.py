"""Expands a manifest to the libraries that it needs, by asking selection what each call would launch."""

import dataclasses
import itertools
from collections.abc import Iterator

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.errors import ConfigError
from cutjit.manifests.manifest import KernelEntry, Manifest, Workload, errors_at
from cutjit.runtime import devices
from cutjit.runtime.kernel import Kernel, kernel_of, with_arch
from cutjit.runtime.schedule import experts, selection, winners
from cutjit.runtime.schedule.calls import Call, Task
from cutjit.runtime.schedule.options import libraries_of
from cutjit.runtime.schedule.sequencing import steps_for
from cutjit.runtime.schedule.steps import Step

MAX_SHAPES = 250_000
"""That selection is asked about: a range stands for the values of M at which the choice can change."""
_COUNTED_MODELS = 3
"""Of one target, so that a manifest does not outgrow the limit as more models become known."""
MAX_KERNELS = 4096


def with_targets(manifest: Manifest) -> Manifest:
    """The manifest with the current GPU as the target of the entries that name none."""
    kernels, workloads = [], []
    for entry in manifest.kernels:
        with errors_at(entry.place):
            kernels.append(dataclasses.replace(entry, config=with_arch(entry.config)))
    for workload in manifest.workloads:
        with errors_at(workload.place):
            gpus = workload.gpus or (devices.current_gpu(),)
        workloads.append(
            dataclasses.replace(workload, config=workload.config.replace(arch=gpus[0].arch), gpus=gpus)
        )
    return Manifest(tuple(kernels), tuple(workloads))


def _rows(workload: Workload) -> list[int]:
    return [m for span in workload.shapes.m for m in selection.m_buckets(span[0], span[-1])]


def _check_size(manifest: Manifest) -> None:
    total = 0
    for workload in manifest.workloads:
        per_row = (
            workload.shapes.combinations // len(workload.shapes.m) * min(len(workload.gpus), _COUNTED_MODELS)
        )
        total += per_row * len(_rows(workload))
        if total > MAX_SHAPES:
            raise ConfigError(
                f"{workload.place}: the workloads so far stand for {total} shapes, but the limit is "
                f"{MAX_SHAPES}. Narrow the ranges, name fewer GPUs, or split the manifest."
            )


def _storages(config: KernelConfig) -> list[KernelConfig]:
    """Scales whose layout is left open may come in the target's own, or as checkpoints hold them."""
    names = [f"{name}_scale_layout" for name in "ab" if getattr(config, name) in BLOCK_FORMATS]
    if not config.operation.multiplies and config.a not in BLOCK_FORMATS:
        names = ["out_scale_layout"]
    row_major = config.replace(**{name: getattr(config, name) or "row_major" for name in names})
    if config.operation.is_layer:
        return list(dict.fromkeys((config, row_major)))
    return list(dict.fromkeys(map(selection.described, (config, row_major))))


def _launched_by(workload: Workload, tuned_by: winners.Winners) -> Iterator[Kernel]:
    shapes = workload.shapes
    seen: dict[int, tuple[Step, ...]] = {}  # Equal steps are mostly one object, and slow to compare.
    for gpu, config, rows, layer in itertools.product(
        workload.gpus, _storages(workload.config), shapes.m, shapes.with_rows([0])
    ):
        if isinstance(layer, LayerShape):
            yield from experts.builds_of(config, rows, layer, gpu, tuned_by)
            continue
        for call in selection.calls_of(Task(config), rows, layer, gpu, tuned_by):
            chosen = selection.schedule(call, gpu, tuned_by)
            if id(chosen.steps) not in seen:
                seen[id(chosen.steps)] = chosen.steps
                yield from chosen.builds


def _builds_of(entry: KernelEntry) -> Iterator[Kernel]:
    """The kernel, and the helpers of a call whose operands have the config's own layouts."""
    kernel = kernel_of(entry.config, entry.own_source)
    call = Call(Task(kernel.config), Shape(0, 0, 0))
    return map(Kernel, libraries_of(steps_for(kernel.resolved, kernel.config, call.placement)))


def expand(manifest: Manifest, tuned_by: winners.Winners) -> dict[Kernel, str]:
    """One kernel for each library, helpers included, with the place of the first entry that needs it.

    Every entry must have a target. Raises `ConfigError` for one that no kernel computes.
    """
    _check_size(manifest)
    places: dict[Kernel, str] = {}
    entries: list[KernelEntry | Workload] = [*manifest.kernels, *manifest.workloads]
    for entry in entries:
        with errors_at(entry.place):
            kernels = _launched_by(entry, tuned_by) if isinstance(entry, Workload) else _builds_of(entry)
            for kernel in kernels:
                places.setdefault(kernel, entry.place)
            if len(places) > MAX_KERNELS:
                raise ConfigError(f"A manifest may need only {MAX_KERNELS} kernels; split it.")
    return places
