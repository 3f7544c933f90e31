"""Targets, and descriptions of GPUs from which kernels can be selected without one at hand."""

import re
from dataclasses import dataclass, field
from typing import Any

from cutjit.codegen.spelling import quoted, suggestion, text_of
from cutjit.errors import ConfigError

KIB = 1024


@dataclass(frozen=True)
class Target:
    """What nvcc compiles for, and what a kernel may count on there."""

    name: str
    smem_bytes: int
    """The dynamic shared memory that one thread block may ask for."""
    mma_sync_cycles: float = 0.0
    """The least between two 16-bit `mma.sync`, by the data sheets' rates, where that can be the limit."""

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_fp8_mma(self) -> bool:
        return self.capability >= 89

    @property
    def has_block_scaled_mma(self) -> bool:
        return self.capability >= 100

    def runs_on(self, capability: int) -> bool:
        """Code for an `a` target runs on no later GPU."""
        return capability == self.capability if self.name.endswith("a") else capability >= self.capability


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * KIB, mma_sync_cycles=8.0),
        Target("sm_86", 99 * KIB, mma_sync_cycles=16.0),
        Target("sm_89", 99 * KIB, mma_sync_cycles=16.0),
        Target("sm_90a", 227 * KIB),
        Target("sm_100a", 227 * KIB),
        Target("sm_103a", 227 * KIB),
        Target("sm_120a", 99 * KIB, mma_sync_cycles=16.0),
        Target("sm_121a", 99 * KIB, mma_sync_cycles=16.0),
    )
}
ARCHS = tuple(TARGETS)
SMEM_CAPACITY_BYTES = {name: target.smem_bytes for name, target in TARGETS.items()}


def target_for(capability: int) -> Target | None:
    """The newest target whose code a GPU runs."""
    return next((target for target in reversed(TARGETS.values()) if target.runs_on(capability)), None)


@dataclass(frozen=True)
class Gpu:
    """What selection knows of a GPU. Rates are nominal: only their ratios decide anything."""

    name: str
    arch: str
    sm_count: int
    clock_ghz: float
    memory_gb_per_s: float
    filed_as: tuple[str, ...] = field(default=(), compare=False)
    """Other names under which its tuned winners may be stored."""
    smem_limit_bytes: int | None = None
    """What a block may ask for, on a device that has less than its target."""

    @property
    def smem_bytes(self) -> int:
        return self.smem_limit_bytes or TARGETS[self.arch].smem_bytes


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", "sm_80", 108, 1.41, 2039),
        Gpu("A30", "sm_80", 56, 1.44, 933, ("NVIDIA A30",)),
        Gpu("RTX-3090", "sm_86", 82, 1.695, 936, ("NVIDIA GeForce RTX 3090",)),
        Gpu("A10", "sm_86", 72, 1.695, 600, ("NVIDIA A10",)),
        Gpu("A10G", "sm_86", 80, 1.71, 600, ("NVIDIA A10G",)),
        Gpu("A40", "sm_86", 84, 1.74, 696, ("NVIDIA A40",)),
        Gpu("RTX-A6000", "sm_86", 84, 1.8, 768, ("NVIDIA RTX A6000",)),
        Gpu("L40S", "sm_89", 142, 2.52, 864),
        Gpu("L4", "sm_89", 58, 2.04, 300),
        Gpu("RTX-4090", "sm_89", 128, 2.52, 1008),
        Gpu("L40", "sm_89", 142, 2.49, 864, ("NVIDIA L40",)),
        Gpu("L20", "sm_89", 92, 2.52, 864, ("NVIDIA L20",)),
        Gpu("RTX-6000-Ada", "sm_89", 142, 2.505, 960, ("NVIDIA RTX 6000 Ada Generation",)),
        Gpu("H100-SXM", "sm_90a", 132, 1.755, 3350),
        Gpu("H100-PCIe", "sm_90a", 114, 1.62, 2000),
        Gpu("H200", "sm_90a", 132, 1.755, 4800),
        # The next four take the clock at which the cost models were fitted.
        Gpu("H100-NVL", "sm_90a", 132, 1.755, 3900, ("H100-SXM",)),
        Gpu("GH200", "sm_90a", 132, 1.755, 4000, ("H200",)),
        Gpu("H800", "sm_90a", 132, 1.755, 3350, ("NVIDIA H800",)),
        Gpu("H20", "sm_90a", 78, 1.755, 4000, ("NVIDIA H20", "NVIDIA H20-3e")),
        Gpu("B200", "sm_100a", 148, 1.85, 8000),
        Gpu("GB200", "sm_100a", 152, 2.06, 8000, ("NVIDIA GB200",)),
        Gpu("B300", "sm_103a", 148, 1.85, 8000),
        Gpu("GB300", "sm_103a", 152, 2.06, 8000, ("NVIDIA GB300",)),
        Gpu("RTX-5090", "sm_120a", 170, 2.41, 1792),
        Gpu("RTX-PRO-6000", "sm_120a", 188, 2.6, 1792),
        Gpu("RTX-5080", "sm_120a", 84, 2.62, 960, ("NVIDIA GeForce RTX 5080",)),
        Gpu("GB10", "sm_121a", 48, 2.42, 273, ("NVIDIA GB10",)),
    )
}
_ALIASES = {
    "H100-SXM": ("H100",),
    "A100": ("A100-SXM", "A100-PCIe"),
    "H200": ("H200-SXM", "H200-NVL"),
    "H800": ("H800-SXM",),
    "H20": ("H20-3e",),
    "B200": ("B200-SXM",),
    "B300": ("B300-SXM",),
    "GB10": ("DGX-Spark",),
    **{f"RTX-{number}": (number,) for number in ("3090", "4090", "5080", "5090", "A6000")},
}
# What NVIDIA's tools print around a model's name: the brand, the memory, the edition and a socket's version.
_TRIMMINGS = re.compile(
    r"\b(nvidia|geforce|tesla|\d+ ?gi?b?|hbm\de?|blackwell|server|workstation|max q|edition|generation|ac)\b"
    r"|(?<=sxm)\d"
)


def _bare(name: str) -> str:
    return _TRIMMINGS.sub("", re.sub(r"[\W_]+", " ", name[:200].lower())).replace(" ", "")


_MODELS = {_bare(alias): gpu for name, gpu in GPUS.items() for alias in (name, *_ALIASES.get(name, ()))}
_CAPABILITY = re.compile(r"(?:sm|compute)?(\d{1,2})(\d)(a?)(?:\+ptx)?")


def usual_gpus(arch: str) -> list[Gpu]:
    """The known models of a target, the commonest first."""
    return [gpu for gpu in GPUS.values() if gpu.arch == arch]


def model_of(device_name: str, arch: str, sm_count: int) -> Gpu | None:
    """The known model that a device is, or is a variant of with the same SMs."""
    names = sorted((name for name in _MODELS if _bare(device_name).startswith(name)), key=len, reverse=True)
    return next(
        (gpu for gpu in map(_MODELS.__getitem__, names) if (gpu.arch, gpu.sm_count) == (arch, sm_count)), None
    )


def _as_capability(value: Any) -> re.Match[str] | None:
    text = re.sub(r"^[(\[](\d+), ?(\d)[)\]]$", r"\1.\2", text_of(value).strip().lower())
    return _CAPABILITY.fullmatch(re.sub(r"[\s_-]|\.(?=\d(?!\d))", "", text))


def read_arch(field: str, value: Any) -> str:
    """Reads a target as nvcc or torch writes it: `sm_90a`, `sm90`, `compute_90a`, `9.0` or `(9, 0)`."""
    cause = ""
    if match := _as_capability(value):
        capability = int(match[1] + match[2])
        target = target_for(capability)
        if target and target.capability == capability and target.name.endswith(match[3]):
            return target.name
        cause = f" Such a GPU runs the kernels of {target.name}." if target else " Such a GPU is too old."
    elif gpu := _MODELS.get(_bare(text_of(value))):
        cause = f" It is a GPU model, whose target is {gpu.arch}."
    raise ConfigError(
        f"{field}={quoted(value)} is not one of {', '.join(ARCHS)}."
        + (cause or suggestion(text_of(value), ARCHS))
    )


def read_gpu_name(field: str, value: Any) -> str:
    """Reads a model's name, also as `nvidia-smi` and torch print it."""
    if gpu := _MODELS.get(_bare(text_of(value))):
        return gpu.name
    cause = (
        " It is a target, which arch names."
        if _as_capability(value)
        else suggestion(_bare(text_of(value)), GPUS)
    )
    raise ConfigError(
        f"{field}={quoted(value)} is not one of {', '.join(GPUS)}.{cause} For others, give the arch."
    )
