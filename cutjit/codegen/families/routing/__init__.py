"""What an expert layer launches besides its products: a sort of its slots, and their weighted sum."""

from collections.abc import Iterable, Mapping
from typing import Any

from cutjit.codegen import warp
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Estimator, Family, Rule, Shape, only
from cutjit.codegen.formats import FORMATS, OUT_DTYPES
from cutjit.codegen.gpus import ARCHS, Gpu

MOST_EXPERTS = 2048
MOST_SLOTS = 1 << 30

# Not fitted: it is what the other families' shortest kernels take on an H100.
_LAUNCH_US = 2.0
_SORT_SLOT_BYTES = 16


class Routing(Family):
    """In a shape, M is the tokens, K the slots of each, and N the results' width, or 0 for the sort."""

    name = "routing"
    archs = ARCHS
    rules: Mapping[str, Rule] = {"out_dtype": only(*OUT_DTYPES, because="a layer is written in one of these")}

    def serves(self, config: KernelConfig) -> bool:
        return config.op == "route" and config.a == "float32"

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        return [KernelConfig(op="route", a="float32", out_dtype="bfloat16", arch=arch)]

    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        return warp.common_context(config)

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        if shape.groups > MOST_EXPERTS:
            return f"{shape.groups} experts are over the limit of {MOST_EXPERTS}"
        if shape.m * shape.k > MOST_SLOTS:
            return f"{shape.m} tokens times top_k={shape.k} is over the limit of {MOST_SLOTS}"
        return None

    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        out_bytes = FORMATS[str(config.out_dtype)].element_bytes

        def estimate_us(shape: Shape) -> float:
            token_bytes = shape.n * (4 * shape.k + out_bytes) or shape.k * _SORT_SLOT_BYTES
            return _LAUNCH_US + warp.memory_us(shape.m * token_bytes, gpu)

        return estimate_us


FAMILY = Routing()
