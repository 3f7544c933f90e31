"""Targets, and descriptions of GPUs from which kernels can be selected without one at hand."""

from dataclasses import dataclass

from cutjit.codegen import spelling

KIB = 1024

# The dynamic shared memory that one thread block may ask for.
SMEM_CAPACITY_BYTES = {
    "sm_80": 163 * KIB,
    "sm_89": 99 * KIB,
    "sm_90a": 227 * KIB,
    "sm_100a": 227 * KIB,
    "sm_103a": 227 * KIB,
    "sm_120a": 99 * KIB,
}
ARCHS = tuple(SMEM_CAPACITY_BYTES)

read_arch = spelling.one_of(
    ARCHS,
    {
        prefix + arch.removeprefix("sm_").removesuffix("a") + suffix: arch
        for arch in ARCHS
        for prefix in ("sm", "")
        for suffix in {"", "a" * arch.endswith("a")}
    },
)


@dataclass(frozen=True)
class Gpu:
    """What selection knows of a GPU. Rates are nominal: only their ratios decide anything."""

    name: str
    arch: str
    sm_count: int
    clock_ghz: float
    memory_gb_per_s: float


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", "sm_80", 108, 1.41, 2039),
        Gpu("L40S", "sm_89", 142, 2.52, 864),
        Gpu("L4", "sm_89", 58, 2.04, 300),
        Gpu("RTX-4090", "sm_89", 128, 2.52, 1008),
        Gpu("H100-SXM", "sm_90a", 132, 1.755, 3350),
        Gpu("H100-PCIe", "sm_90a", 114, 1.62, 2000),
        Gpu("H200", "sm_90a", 132, 1.755, 4800),
        Gpu("B200", "sm_100a", 148, 1.85, 8000),
        Gpu("B300", "sm_103a", 148, 1.85, 8000),
        Gpu("RTX-5090", "sm_120a", 170, 2.41, 1792),
        Gpu("RTX-PRO-6000", "sm_120a", 188, 2.6, 1792),
    )
}

read_gpu_name = spelling.one_of(GPUS, {"H100": "H100-SXM"})


def usual_gpus(arch: str) -> list[Gpu]:
    """The known models of a target, the commonest first."""
    return [gpu for gpu in GPUS.values() if gpu.arch == arch]
