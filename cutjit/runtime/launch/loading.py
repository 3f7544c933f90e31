"""Schedules a call, records it, and loads the libraries of its steps."""

from __future__ import annotations

import logging

from cutjit import settings
from cutjit.codegen.config import HOW_FIELDS
from cutjit.codegen.gpus import Gpu
from cutjit.errors import CacheMissError, OperandError
from cutjit.runtime import builds, libraries, record
from cutjit.runtime.schedule import fallback, selection, winners
from cutjit.runtime.schedule.calls import Call
from cutjit.runtime.schedule.options import Schedule
from cutjit.runtime.schedule.steps import Launch

_log = logging.getLogger("cutjit")


def _record(chosen: Schedule, gpu: Gpu) -> None:
    stored, allowed = chosen.call.task
    foreseen: tuple[object, ...] = ()
    if allowed is None and stored.operation.multiplies and selection.rank(stored, chosen.call.shape, gpu):
        record.note_workload(stored, chosen.call.shape, gpu)
        foreseen = selection.choose(stored, chosen.call.shape, gpu).builds
    # A workload has one N and one K, and the other groups of a list may have led to another kernel.
    for kernel in chosen.builds:
        if kernel not in foreseen:
            record.note_kernel(kernel.config, kernel.own_source)


def or_present(chosen: Schedule, call: Call, gpu: Gpu) -> Schedule:
    """The call's schedule, loaded; or, if that lacks a library and the task allows, one that lacks none."""
    if all(libraries.is_loaded(step.kernel) for step in chosen.steps if isinstance(step, Launch)):
        return chosen
    try:
        builds.load_all(chosen.builds)
    except CacheMissError:
        if not (is_open(call) and (present := fallback.best_present(chosen, gpu, call))):
            raise
        return present
    return chosen


def is_open(call: Call) -> bool:
    """Whether it leaves all of how to compute to selection."""
    stored, allowed = call.task
    return allowed is None and all(getattr(stored, name) is None for name in (*HOW_FIELDS, "nvcc_flags"))


def loaded(call: Call, gpu: Gpu) -> Schedule:
    try:
        chosen = selection.schedule(call, gpu, winners.current())
    except selection.NoKernelError as error:
        raise OperandError(str(error)) from None
    if settings.record_file():
        _record(chosen, gpu)
    chosen = or_present(chosen, call, gpu)
    if len(chosen.steps) > 1:
        _log.info("Each call of %s at %s %s.", chosen.kernel, call.shape, chosen)
    return chosen
