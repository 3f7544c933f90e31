"""Describes the GPUs of this machine. Only the functions that ask a GPU import torch."""

import dataclasses
import functools
import logging

from cutjit.codegen.gpus import ARCHS, Gpu, usual_gpus
from cutjit.errors import ConfigError, LaunchError

_log = logging.getLogger("cutjit")


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def runs_on(arch: str, capability: int) -> bool:
    """Whether code for a target runs on a GPU. That of an `a` target runs on no later generation."""
    return capability == _capability(arch) if arch.endswith("a") else capability >= _capability(arch)


def describe(name: str, capability: int, sm_count: int) -> Gpu:
    """The known model that a device is, or else its target's commonest with the device's name and size."""
    archs = [arch for arch in ARCHS if runs_on(arch, capability)]
    if not archs:
        raise LaunchError(f"{name} is an sm_{capability} GPU, but cutjit's oldest target is {ARCHS[0]}.")
    arch = archs[-1]
    if _capability(arch) // 10 != capability // 10:
        _log.warning("%s (sm_%d) has no target of its own; using the kernels for %s.", name, capability, arch)
    for gpu in usual_gpus(arch):
        if gpu.sm_count == sm_count and gpu.name.split("-")[0] in name:
            return gpu
    return dataclasses.replace(usual_gpus(arch)[0], name=name, sm_count=sm_count)


@functools.cache
def _properties(index: int) -> tuple[str, int, int]:
    import torch

    device = torch.cuda.get_device_properties(index)
    return device.name, device.major * 10 + device.minor, device.multi_processor_count


@functools.cache
def gpu_of(index: int) -> Gpu:
    return describe(*_properties(index))


def current_gpu() -> Gpu:
    """The GPU that torch has current. Raises `ConfigError` if there is none, as `arch` is then needed."""
    import torch

    if not torch.cuda.is_available():
        raise ConfigError(f"The config needs arch, since torch finds no GPU. Name one of {', '.join(ARCHS)}.")
    return gpu_of(torch.cuda.current_device())


def check_runs_on(arch: str, index: int) -> None:
    """Raises `LaunchError` unless a kernel for `arch` can run on this device."""
    name, capability, _ = _properties(index)
    if not runs_on(arch, capability):
        raise LaunchError(
            f"A kernel for {arch} cannot run on cuda:{index} ({name}, sm_{capability}). "
            f"Request arch={gpu_of(index).arch}, or leave arch out."
        )
