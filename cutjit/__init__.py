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
    from cutjit.runtime.block_scaled import BlockScaled
    from cutjit.runtime.kernel import Kernel, configs, get_kernel
    from cutjit.runtime.operations import gemm, gemv, grouped_gemm
    from cutjit.runtime.prewarm import prewarm
    from cutjit.runtime.quantize import prepare, quantize
    from cutjit.runtime.scaled_mm import scaled_mm
    from cutjit.runtime.selection import select
    from cutjit.runtime.tuning import tune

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
    "configs",
    "gemm",
    "gemv",
    "get_kernel",
    "grouped_gemm",
    "nn",
    "prepare",
    "prewarm",
    "quantize",
    "scaled_mm",
    "select",
    "stats",
    "tune",
]

_HOMES = {
    "BlockScaled": "runtime.block_scaled",
    "Kernel": "runtime.kernel",
    "KernelConfig": "codegen.config",
    "configs": "runtime.kernel",
    "gemm": "runtime.operations",
    "gemv": "runtime.operations",
    "get_kernel": "runtime.kernel",
    "grouped_gemm": "runtime.operations",
    "prepare": "runtime.quantize",
    "prewarm": "runtime.prewarm",
    "quantize": "runtime.quantize",
    "scaled_mm": "runtime.scaled_mm",
    "select": "runtime.selection",
    "stats": "cache",
    "tune": "runtime.tuning",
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
