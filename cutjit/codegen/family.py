"""What a kernel family tells the rest of cutjit, and how families are found."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutjit.codegen import families
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.formats import BLOCK_FORMATS, HALF_DTYPES, OUT_DTYPES, SATURATING_DTYPE
from cutjit.codegen.gpus import Gpu


@dataclass(frozen=True)
class Legal:
    """The values that a field may take, the default first, and the rule that they follow from.

    `rule` completes the sentence "tile=... is refused: ...". With no values, the fields before this one
    are a dead end, and `rule` says why.
    """

    values: Sequence[Any]
    rule: str
    stays_open: bool = False
    """Whether the field is set only if it is given or swept. Open, it is left to CUTLASS or to the launch."""


Rule = Callable[[KernelConfig], Legal | None]
"""Gives a field's legal values once the fields before it are set; `None` if the field does not apply."""


@dataclass(frozen=True)
class Shape:
    """A problem's extents. With groups, `m` is the rows of all groups together. `n` is a result's width."""

    m: int
    n: int
    k: int
    batch: int = 1
    groups: int = 1


@dataclass(frozen=True)
class LayerShape(Shape):
    """Of an expert layer: `m` tokens of width `k`, each sent to `top_k` of `groups` experts of width `n`."""

    top_k: int = 1


Estimator = Callable[[Shape], float]
"""The expected time of a launch in microseconds, by which selection ranks the configs of all families."""


@dataclass(frozen=True)
class Alignment:
    """What the addresses, row strides and batch strides of a kernel's operands must be multiples of.

    None may be above 16.
    """

    a_bytes: int = 16
    b_bytes: int = 16
    out_bytes: int = 1
    """For `out` and the epilogue's matrices."""
    swizzled_scale_bytes: int = 16
    needs_zero_scale_padding: bool = False
    """Whether the kernel multiplies by the padding columns of swizzled scales."""
    writes_past_rows: bool = False
    """Whether the kernel writes each row of `out` up to a multiple of `out_bytes`, as a TMA store does."""


class Family(ABC):
    """One template and the decisions that fill it in. A package in `families` names its own `FAMILY`.

    Every method but `serves`, `samples`, `shortlist` and `fusion_refusal` gets a complete, legal config.
    """

    name: str
    """Also the folder under `templates` that holds `kernel.cu.j2`."""

    archs: tuple[str, ...]

    rules: Mapping[str, Rule]
    """The fields that the family honours, in the order in which they are decided. Others are refused."""

    priority: int = 0
    """Among families that accept a config, the highest builds it. A schedule's name tells them apart."""

    @abstractmethod
    def serves(self, config: KernelConfig) -> bool:
        """Whether the family computes this `op` on `a` and `b` for `arch`, which is one of `archs`."""

    @abstractmethod
    def samples(self, arch: str) -> Iterable[KernelConfig]:
        """Partial configs that between them cover what the family computes, for tests and self-tests."""

    @abstractmethod
    def context(self, config: KernelConfig) -> Mapping[str, Any]:
        """The template's variables, besides `config`."""

    @abstractmethod
    def estimator(self, config: KernelConfig, gpu: Gpu) -> Estimator:
        """Selection asks it about many shapes, so what does not depend on the shape is worked out here."""

    def shortlist(self, config: KernelConfig) -> Iterable[Mapping[str, Any]]:
        """The settings that selection tries for a partial config: few, since each may cost a build."""
        return [{}]

    def fusion_refusal(self, config: KernelConfig) -> str | None:
        """Why the kernels cannot apply a partial config's epilogue, which then takes a step of its own."""
        is_plain = not config.gating and not any(operand.result for operand in config.operands)
        return None if is_plain else "its kernels have no gating and no further outputs"

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        """Why the kernel cannot compute this shape: the dimension, and the multiple that it needs."""
        return None

    def alignment(self, config: KernelConfig) -> Alignment:
        return Alignment()


def float_outputs(config: KernelConfig) -> Legal:
    """The `out_dtype` rule of every matrix operation."""
    default = config.a if config.a in HALF_DTYPES else "bfloat16"
    others = [dtype for dtype in OUT_DTYPES if dtype != default]
    rule = f"a product is written in one of these, or quantised to {', '.join(BLOCK_FORMATS)}"
    return Legal([default, *others, SATURATING_DTYPE], rule)


def groupings(config: KernelConfig) -> Legal | None:
    """The `grouping` rule of a family that takes every form of its operations."""
    ways = config.operation.groupings
    return Legal(ways, "these are the groupings") if ways else None


def only(*values: Any, because: str) -> Rule:
    """A rule that does not depend on the other fields."""
    legal = Legal(values, because)
    return lambda config: legal


@functools.cache
def all_families() -> tuple[Family, ...]:
    """Every family, the highest priority first."""
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    found = [importlib.import_module(f"{families.__name__}.{name}").FAMILY for name in names]
    return tuple(sorted(found, key=lambda family: (-family.priority, family.name)))
