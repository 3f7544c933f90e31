"""The kernels that keep accumulators in registers, which sm_90a and sm_120a share."""

from __future__ import annotations

from cutjit.codegen.config import KernelConfig

SCHEDULES = ("cooperative", "pingpong")

MOST_ACCUMULATORS = 208
"""CUTLASS gives a consumer thread 240 registers at most, and the mainloop needs about 32 of them."""


def threads_per_tile(schedule: str) -> int:
    """Cooperative warp groups share a tile; pingpong ones take turns, with a tile each."""
    return 256 if schedule == "cooperative" else 128


def schedule_tags(config: KernelConfig) -> dict[str, str]:
    assert config.schedule
    name = config.schedule.title()
    if config.grouping:
        stem = f"PtrArrayTmaWarpSpecialized{name}"
        return {"kernel_schedule": f"Kernel{stem}", "epilogue_schedule": stem}
    return {
        "kernel_schedule": f"KernelTmaWarpSpecialized{name}",
        "epilogue_schedule": "TmaWarpSpecialized" + name * (config.schedule == "cooperative"),
    }
