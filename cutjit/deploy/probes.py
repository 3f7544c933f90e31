"""Random operands for any config and shape, with the result that they should give.

The self-test, the tuner and the benchmark all check kernels with these before they trust or time them.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import BLOCK_FORMATS, FLOAT_SCALED_FORMATS, FP8_DTYPES, has_global_scale
from cutjit.codegen.operands import KEYWORDS, Operand
from cutjit.deploy import timing
from cutjit.deploy.expected import Expected, product, through_epilogue
from cutjit.deploy.probe_operands import (
    GLOBAL_SCALE,
    Matrix,
    RandomOperands,
    cloned,
    encoded,
    stored_bytes,
    values_of,
)
from cutjit.deploy.probe_operands import relaid as relaid
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.ops.quantize import as_multiplied


def _multiplied(matrix: Matrix, beside: str | None) -> torch.Tensor:
    return values_of(as_multiplied(matrix, beside) if isinstance(matrix, BlockScaled) else matrix)


class Probe(ABC):
    """One call's arguments, for a `Kernel` or for the operation of the same name."""

    operands: list[Any]
    keywords: dict[str, Any]
    out: Any
    _weights_at = 1
    _share_read = 1.0

    def call(self, function: Callable[..., object]) -> timing.Call:
        return partial(function, *self.operands, out=self.out, **self.keywords)

    def cold_calls(self, function: Callable[..., object]) -> list[timing.Call]:
        """The same call on each of enough copies of the weights to keep them out of the L2."""
        return [partial(function, *operands, out=self.out, **self.keywords) for operands in self._copies]

    @property
    def weights(self) -> Any:
        """The operand that a served model streams from memory."""
        return self.operands[self._weights_at]

    @property
    def weight_bytes(self) -> int:
        return stored_bytes(self.weights)

    @cached_property
    def _copies(self) -> list[list[Any]]:
        count = timing.cold_copies(int(self.weight_bytes * self._share_read))
        copies = [list(self.operands) for _ in range(count)]
        for operands in copies[1:]:
            operands[self._weights_at] = cloned(self.weights)
        return copies

    def fault_of(self, function: Callable[..., object]) -> str | None:
        """Makes the call, and says what is wrong with its result, if anything."""
        self.poison()
        self.call(function)()
        return self.fault()

    @abstractmethod
    def poison(self) -> None:
        """Fills `out` with what no right result holds, so that an element left unwritten shows."""

    @abstractmethod
    def fault(self) -> str | None:
        """What is wrong with `out`, if anything."""

    @abstractmethod
    def error(self) -> float:
        """How far `out` is from what it should be, as a share of the largest value."""


class ProductProbe(Probe):
    """A gemm or a gemv; with `group_rows`, a gemm grouped by offsets."""

    def __init__(self, source: RandomOperands, shape: Shape, group_rows: Sequence[int] = ()) -> None:
        config = self._config = source.config
        m, n, k = shape.m, shape.n, shape.k
        batch = (shape.batch,) if shape.batch > 1 else ()
        groups = (len(group_rows),) if group_rows else ()
        columns = (n,) if config.operation.has_n else ()
        self._group_rows = list(group_rows)
        self._weights_at = len(columns)
        if group_rows:
            self._share_read = max(sum(map(bool, group_rows)), 1) / len(group_rows)
        rows = (2 * n,) if config.gating and not config.takes_up else columns
        a = source.matrix("a", *batch, m, k)
        weights = tuple(source.matrix("b", *batch, *groups, *rows, k) for _ in range(1 + config.takes_up))
        self.operands = [a, weights if config.takes_up else weights[0]]
        extents = (*batch, m, *columns)
        self.out = encoded(
            source.normal(*extents),
            str(config.out_dtype),
            GLOBAL_SCALE,
            scale_layout=config.out_scale_layout,
        )
        self._named = {}
        for each in config.operands:
            own = batch if each.result else ()
            by_axes = {"": (*own, *groups), "m": (*own, m), "n": (*own, *groups, n), "mn": extents}
            self._named[each.name] = source.operand(each, *by_axes[each.axes])
        self._before = {each.name: self._named[each.name].clone() for each in config.operands if each.is_read}
        self.keywords = {name: value for name, value in self._named.items() if name in KEYWORDS}
        if others := {name: value for name, value in self._named.items() if name not in KEYWORDS}:
            self.keywords["operands"] = others
        if has_global_scale(config.rounded_format):
            self.keywords["a_global_scale"] = source.global_scale
        if has_global_scale(config.out_dtype):
            self.keywords["out_global_scale"] = GLOBAL_SCALE
        if group_rows:
            self.keywords |= source.routing(group_rows)

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The values that are multiplied, in float64: A as it is after quantisation, and all rows of B."""
        a, b = self.operands
        if "a_rows" in self.keywords:
            a = a[self.keywords["a_rows"]]
        if self._config.quantize_a:
            global_scale = self.keywords.get("a_global_scale", 1.0)
            a = encoded(
                a, str(self._config.rounded_format), global_scale, rounding=self._config.scale_rounding
            )
        formats = self._config.rounded_format or self._config.a, self._config.b
        weights = [_multiplied(each, formats[0]) for each in (b if isinstance(b, tuple) else (b,))]
        return _multiplied(a, formats[1]), torch.cat(weights, dim=-2) if len(weights) > 1 else weights[0]

    def _spread(self, operand: Operand) -> torch.Tensor:
        """An epilogue's operand, shaped to broadcast against the accumulators, [..., M, N]."""
        value = self._before[operand.name]
        if self._group_rows and "m" not in operand.axes:
            repeats = torch.tensor(self._group_rows, device=value.device)
            return value.reshape(len(repeats), -1).repeat_interleave(repeats, dim=0)
        is_column = operand.axes == "m" or (operand.is_matrix and not self._config.operation.has_n)
        return value.unsqueeze(-1) if is_column else value

    def _sums(self) -> dict[str, Expected]:
        a, b = self.factors()
        multiplied = self._config.rounded_format or self._config.a
        multiply = partial(product, is_fp8=multiplied in (*FP8_DTYPES, *FLOAT_SCALED_FORMATS))
        if self._group_rows:
            acc = Expected.joined([*map(multiply, a.split(self._group_rows), b)])  # type: ignore[no-untyped-call]
        else:
            acc = multiply(a, b if self._config.operation.has_n else b.unsqueeze(-2))
        if not self._config.gating:
            return {"acc": acc}
        if self._config.gating == "interleaved":
            return {"gate": acc[..., ::2], "up": acc[..., 1::2]}
        return {"gate": acc[..., : b.shape[-2] // 2], "up": acc[..., b.shape[-2] // 2 :]}

    def _further(self, operand: Operand, terms: Expected) -> Expected:
        if operand.is_matrix:
            return terms
        dims = {"m": (-1,), "n": (-2,), "": (-2, -1)}[operand.axes]
        if not self._group_rows or operand.axes == "m":
            return terms.reduced(str(operand.result), dims)
        spans = itertools.pairwise(itertools.accumulate(self._group_rows, initial=0))
        return Expected.joined(
            [terms[None, slice(*span)].reduced(str(operand.result), dims) for span in spans]
        )

    @cached_property
    def _results(self) -> tuple[Expected, dict[str, Expected]]:
        operands = self._config.operands
        read = {each.name: Expected.exactly(self._spread(each)) for each in operands if each.is_read}
        out, terms = through_epilogue(self._config.epilogue or "acc", self._sums(), read)
        return out, {each.name: self._further(each, terms[each.name]) for each in operands if each.result}

    @property
    def expected(self) -> Expected:
        return self._results[0]

    def poison(self) -> None:
        if isinstance(self.out, BlockScaled):
            self.out.scales.view(torch.uint8).fill_(0xFF)
        else:
            self.out.fill_(torch.nan)
        for each in (each for each in self._config.operands if each.result):
            tensor = self._named[each.name]
            tensor.copy_(self._before[each.name]) if each.is_read else tensor.fill_(torch.nan)

    def fault(self) -> str | None:
        expected, further = self._results
        for name in further:
            if fault := further[name].fault(self._named[name]):
                return f"of {name}, {fault}"
        if not isinstance(self.out, BlockScaled):
            return expected.fault(self.out)
        expected = expected if self._config.operation.has_n else expected[..., 0]
        return expected.quantized(BLOCK_FORMATS[self.out.format]).fault(self.out.dequantize(torch.float32))

    def error(self) -> float:
        return self.expected.error(values_of(self.out))


class _ListProbe(Probe):
    """A grouped gemm whose groups are separate tensors."""

    def __init__(self, source: RandomOperands, shapes: Sequence[Shape]) -> None:
        parts = self._parts = [ProductProbe(source, shape) for shape in shapes]
        self.operands = [[part.operands[side] for part in parts] for side in range(2)]
        self.keywords = {name: [part.keywords[name] for part in parts] for name in parts[0].keywords}
        if named := self.keywords.get("operands"):
            self.keywords["operands"] = {name: [own[name] for own in named] for name in named[0]}
        self.out = [part.out for part in parts]

    def poison(self) -> None:
        for part in self._parts:
            part.poison()

    def fault(self) -> str | None:
        faults = (f"in group {i}, {fault}" for i, part in enumerate(self._parts) if (fault := part.fault()))
        return next(faults, None)

    def error(self) -> float:
        return float(torch.tensor([part.error() for part in self._parts]).max())  # Python's would lose a NaN.


class _QuantizeProbe(Probe):
    """A quantisation, or a change of layouts. Either must give the very bytes that torch gives."""

    _weights_at = 0

    def __init__(self, source: RandomOperands, shape: Shape) -> None:
        config, format = source.config, str(source.config.out_dtype)
        x = source.matrix("a", *(shape.batch,) * (shape.batch > 1), shape.m, shape.k)
        into = {"layout": config.out_layout, "scale_layout": config.out_scale_layout}
        self.operands, self.keywords = [x], {}
        if isinstance(x, BlockScaled):
            self._expected: Any = relaid(x, **into)
        else:
            self._expected = encoded(x, format, source.global_scale, rounding=config.scale_rounding, **into)
            if has_global_scale(format):
                self.keywords["global_scale"] = source.global_scale
        self.out = cloned(self._expected)

    def poison(self) -> None:
        torch.bitwise_not(self._expected.data, out=self.out.data)
        torch.bitwise_not(self._expected.scales.view(torch.uint8), out=self.out.scales.view(torch.uint8))

    def fault(self) -> str | None:
        for name in ("scales", "data"):
            differs = getattr(self.out, name) != getattr(self._expected, name)
            if differs.any():
                first = differs.nonzero()[0].tolist()
                return f"{int(differs.sum())} items of the {name} are wrong; the first is at {first}"
        return None

    def error(self) -> float:
        return Expected.exactly(values_of(self._expected)).error(values_of(self.out))


def uneven_rows(rows: int, groups: int) -> list[int]:
    """Splits rows among groups in the ratio 1 : 2 : 3 : 2 : 1 : 2 and so on, as a router might."""
    shares = list(itertools.accumulate(itertools.islice(itertools.cycle((1, 2, 3, 2)), groups), initial=0))
    return [end - start for start, end in itertools.pairwise(rows * share // shares[-1] for share in shares)]


def make_probe(
    config: KernelConfig,
    shape: Shape,
    *,
    group_rows: Sequence[int] | None = None,
    has_global_scales: bool = True,
    device: torch.device | str = "cuda",
) -> Probe:
    """The same operands every time, in the formats and layouts of `config`, whose `out_dtype` is set."""
    source = RandomOperands(config, torch.Generator(device).manual_seed(0), has_global_scales)
    if not config.operation.multiplies:
        return _QuantizeProbe(source, shape)
    if not config.operation.groupings:
        return ProductProbe(source, shape)
    group_rows = group_rows or uneven_rows(shape.m, shape.groups)
    if config.grouping == "list":
        return _ListProbe(source, [Shape(rows, shape.n, shape.k, shape.batch) for rows in group_rows])
    return ProductProbe(source, shape, group_rows)
