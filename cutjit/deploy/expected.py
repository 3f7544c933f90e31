"""Results in float64, each element with a bound on how far honest fp32 arithmetic may stray from it."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutjit.codegen.epilogue import Accumulator, Call, Element, Node, Number, Temporary, parse
from cutjit.codegen.formats import Format
from cutjit.runtime.tensors.epilogues import APPROXIMATED, ARITHMETIC

_LEAST_NVFP4_SCALE = 2.0**-6
_FP32_ULP = 2.0**-23
# Before Blackwell, fp8 tensor cores add with about 14 significant bits, and truncate every term of a stage.
_FP8_SUM_ERROR = 2.0**-11


@dataclass(frozen=True)
class Expected:
    value: torch.Tensor
    slack: torch.Tensor

    @classmethod
    def exactly(cls, value: torch.Tensor) -> Expected:
        return cls(value.double(), value.new_zeros((), dtype=torch.float64))

    def error(self, result: torch.Tensor) -> float:
        """The largest distance of an element from its value, over the largest finite value."""
        value = self.value.reshape(result.shape)
        if not value.numel():
            return 0.0
        is_same = (result == value) | (result.isnan() & value.isnan())
        distance = (result.double() - value).abs().masked_fill(is_same, 0).max()
        return float(distance) / (float(value.abs().nan_to_num(0, 0).max()) or 1)

    @classmethod
    def joined(cls, parts: Sequence[Expected]) -> Expected:
        slacks = [part.slack.expand(part.value.shape) for part in parts]
        return cls(torch.cat([part.value for part in parts]), torch.cat(slacks))

    def __getitem__(self, index: Any) -> Expected:
        return Expected(self.value[index], self.slack[index])

    def reduced(self, reduction: str, dims: tuple[int, ...]) -> Expected:
        """Any order of adding n terms loses at most n last places of their magnitudes' sum."""
        slack = self.slack.expand(self.value.shape)
        count = math.prod(self.value.shape[dim] for dim in dims)
        if reduction == "sum":
            return Expected(self.value.sum(dims), (slack + count * _FP32_ULP * self.value.abs()).sum(dims))
        if not count:
            return Expected.exactly(self.value.sum(dims) - math.inf)
        return Expected(self.value.amax(dims), slack.amax(dims))

    def quantized(self, format: Format) -> Expected:
        """With room for the widest step between a block's values, and for the rounding of its scale."""
        slack = self.slack.expand(self.value.shape)
        largest = self.value.abs() + slack
        for dim, block in list({-1: format.block, -2: format.block_rows}.items())[: largest.ndim]:
            blocks = largest.split(block, dim) if block > 1 and largest.numel() else ()  # type: ignore[no-untyped-call]
            largest = torch.cat([each.amax(dim, True).expand_as(each) for each in blocks] or [largest], dim)
        step = largest / (3 if format.element_bits == 4 else 7)
        return Expected(self.value, slack + step + _LEAST_NVFP4_SCALE * format.has_global_scale)

    def fault(self, result: torch.Tensor) -> str | None:
        """What is wrong with `result`, if it is further off than the slack and its own last place."""
        value, number = self.value.reshape(result.shape), torch.finfo(result.dtype)
        if number.bits == 8:
            value = value.clamp(-number.max, number.max)
        rounded, result = value.to(result.dtype).double(), result.double()
        last_place = number.eps * torch.exp2(value.abs().clamp(min=number.smallest_normal).log2().floor())
        allowed = self.slack.expand(self.value.shape).reshape(result.shape) + last_place
        is_right = ((result - value).abs() <= allowed) | (result == rounded)
        is_wrong = ~(is_right | (result.isnan() & value.isnan()))
        if not is_wrong.any():
            return None
        first = tuple(is_wrong.nonzero()[0].tolist())
        return (
            f"{int(is_wrong.sum())} of {result.numel()} elements are wrong; the first, at {list(first)}, is "
            f"{float(result[first]):.7g} and should be within {float(allowed[first]):.2g} of "
            f"{float(value[first]):.7g}"
        )


def product(a: torch.Tensor, b: torch.Tensor, *, is_fp8: bool = False) -> Expected:
    """`a @ b.mT` of float64 matrices. Tensor cores may lose a last place for every 16 terms that they add."""
    relative = _FP32_ULP * (a.shape[-1] / 16 + 8) + _FP8_SUM_ERROR * is_fp8
    return Expected(a @ b.mT, relative * (a.abs() @ b.abs().mT))


def _chosen(comparison: str, x: Expected, y: Expected, p: Expected, q: Expected) -> Expected:
    """`where`. Sides that are too close to tell apart allow either result."""
    holds, doubt = getattr(operator, comparison)(x.value, y.value), x.slack + y.slack
    either = (p.value - q.value).abs().nan_to_num(math.inf) + p.slack + q.slack
    is_close = ((x.value - y.value).abs() <= doubt) & (doubt > 0)
    return Expected(
        torch.where(holds, p.value, q.value),
        torch.where(is_close, either, torch.where(holds, p.slack, q.slack)),
    )


def _applied(name: str, arguments: list[Expected]) -> Expected:
    """Each function passes on its arguments' slack and adds its own rounding."""
    function = (ARITHMETIC | APPROXIMATED)[name]
    values = [argument.value for argument in arguments]
    value = function(*values)
    slack = _FP32_ULP * value.abs()
    if name in APPROXIMATED:
        slack = 4 * (slack + _FP32_ULP * values[0].abs())
    for i, argument in enumerate(arguments):
        low, high = (
            (function(*values[:i], end, *values[i + 1 :]) - value).abs()
            for end in (argument.value - argument.slack, argument.value + argument.slack)
        )
        slack = slack + torch.maximum(low, high).nan_to_num(math.inf, math.inf)
    return Expected(value, slack)


def through_epilogue(
    text: str, sums: Mapping[str, Expected], operands: Mapping[str, Expected]
) -> tuple[Expected, dict[str, Expected]]:
    """The result, and what each element gives to each further output. All have the shape of the sums."""
    like = next(iter(sums.values())).value
    temporaries: dict[str, Expected] = {}
    further: dict[str, Expected] = {}

    def evaluated(node: Node) -> Expected:
        match node:
            case Number(value):
                return Expected.exactly(like.new_full((), value))
            case Accumulator(name):
                return sums[name]
            case Temporary(name):
                return temporaries[name]
            case Element(name):
                return operands[name]
            case Call("where", (Call(comparison, sides), *choices)):
                return _chosen(comparison, *map(evaluated, (*sides, *choices)))
        assert isinstance(node, Call)
        return _applied(node.function, [*map(evaluated, node.arguments)])

    for statement in parse(text):
        each, target = evaluated(statement.value), statement.target
        whole = Expected(each.value.expand(like.shape), each.slack.expand(like.shape))
        (temporaries if isinstance(target, Temporary) else further)[target.name] = whole
    return temporaries["out"], further
