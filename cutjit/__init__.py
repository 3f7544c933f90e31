"""cutjit generates, builds, caches and launches CUTLASS kernels for FP4 and dense matrix products.

Each name is imported when it is first used, so that torch is loaded only by those that need it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cutjit.errors import (
    CacheMissError,
    CompileError,
    ConfigError,
    CutjitError,
    LaunchError,
    OperandError,
    ToolchainError,
)

if TYPE_CHECKING:
    import cutjit.nn as nn
    from cutjit.cache import stats
    from cutjit.codegen.config import KernelConfig
    from cutjit.deploy.exporting.writing import export
    from cutjit.deploy.prewarm import prewarm
    from cutjit.deploy.tuning.tuner import tune
    from cutjit.runtime.block_scaled import BlockScaled
    from cutjit.runtime.kernel import Kernel, configs, get_kernel
    from cutjit.runtime.ops.joining import cat, stack
    from cutjit.runtime.ops.moe import moe
    from cutjit.runtime.ops.operations import gemm, gemv, grouped_gemm
    from cutjit.runtime.ops.quantize import prepare, quantize
    from cutjit.runtime.ops.scaled_mm import scaled_mm
    from cutjit.runtime.schedule.query import select

__version__ = "0.1.0"

__all__ = [
    "BlockScaled",
    "CacheMissError",
    "CompileError",
    "ConfigError",
    "CutjitError",
    "Kernel",
    "KernelConfig",
    "LaunchError",
    "OperandError",
    "ToolchainError",
    "cat",
    "configs",
    "export",
    "gemm",
    "gemv",
    "get_kernel",
    "grouped_gemm",
    "moe",
    "nn",
    "prepare",
    "prewarm",
    "quantize",
    "scaled_mm",
    "select",
    "stack",
    "stats",
    "tune",
]

_HOMES = {
    "BlockScaled": "runtime.block_scaled",
    "Kernel": "runtime.kernel",
    "KernelConfig": "codegen.config",
    "cat": "runtime.ops.joining",
    "configs": "runtime.kernel",
    "export": "deploy.exporting.writing",
    "gemm": "runtime.ops.operations",
    "gemv": "runtime.ops.operations",
    "get_kernel": "runtime.kernel",
    "grouped_gemm": "runtime.ops.operations",
    "moe": "runtime.ops.moe",
    "prepare": "runtime.ops.quantize",
    "prewarm": "deploy.prewarm",
    "quantize": "runtime.ops.quantize",
    "scaled_mm": "runtime.ops.scaled_mm",
    "select": "runtime.schedule.query",
    "stack": "runtime.ops.joining",
    "stats": "cache",
    "tune": "deploy.tuning.tuner",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "nn":
            return importlib.import_module("cutjit.nn")
        if name not in _HOMES:
            raise AttributeError(f"module 'cutjit' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"cutjit.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
