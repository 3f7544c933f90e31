"""The steps of the `quantize` and `decode` families. Each binds its kernel to the first operands it meets."""

from __future__ import annotations

from typing import Any

import torch

from cutjit.codegen.formats import has_global_scale
from cutjit.runtime import abi
from cutjit.runtime.block_scaled import BlockScaled, unchecked
from cutjit.runtime.launch.copies import aligned_empty
from cutjit.runtime.launch.launcher import Launcher
from cutjit.runtime.launch.matrices import DTYPES, read_matrix
from cutjit.runtime.schedule import steps
from cutjit.runtime.schedule.calls import layouts_of
from cutjit.runtime.tensors import global_scales, layouts
from cutjit.runtime.tensors.global_scales import GlobalScale

_pack = abi.ARGUMENTS.pack


def _strides(value: torch.Tensor | BlockScaled | None) -> abi.OperandStrides:
    if not isinstance(value, BlockScaled):
        return (
            abi.OperandStrides(abi.Strides(*layouts.byte_strides(value)))
            if value is not None
            else abi.OperandStrides()
        )
    data, scales, factor = value.checked()
    pairs = layouts.byte_strides(data), layouts.byte_strides(scales), global_scales.strides(factor)
    return abi.OperandStrides(*(abi.Strides(*pair) for pair in pairs))


class Rewriting:
    """One step of one plan, whose operands have the same shapes and strides at every call."""

    def __init__(self, step: steps.Launch, device: int) -> None:
        self._step, self._device = step, device
        self._format, self._layouts = str(step.kernel.config.out_dtype), layouts_of(step.kernel.config, "out")
        self._dtypes = layouts.part_dtypes(self._format)
        self._launcher: Launcher | None = None
        self._shapes: list[tuple[int, ...]] = []

    def _bound(
        self, source: torch.Tensor | BlockScaled, target: BlockScaled | None, finds_scale: bool = False
    ) -> Launcher:
        if self._launcher is None:
            batch, m, k = (1, 1, *source.shape)[-3:]
            problem = abi.Problem(m, int(finds_scale), k, batch, _strides(source), _strides(target))
            self._launcher = Launcher(self._step.kernel, self._device, [problem])
        return self._launcher

    def _empty(self, like: torch.Tensor, source: torch.Tensor | BlockScaled, part: int) -> torch.Tensor:
        """Room for the data or the scales."""
        if not self._shapes:
            self._shapes = layouts.part_shapes(self._format, tuple(source.shape), self._layouts[1])
        # torch reads separate extents twice as fast as a tuple of them.
        return like.new_empty(*self._shapes[part], dtype=self._dtypes[part])

    def find_scale(self, values: dict[str, Any]) -> torch.Tensor:
        x: torch.Tensor = values[self._step.source]
        if not x.numel():
            return x.new_ones((), dtype=torch.float32)
        scale = x.new_empty((), dtype=torch.float32)
        self._bound(x, None, True)(abi.Arguments(a_data=x.data_ptr(), d=scale.data_ptr()).pack())
        return scale

    def quantize(self, values: dict[str, Any]) -> BlockScaled:
        """Into the target, under its own global scale, if the call gives one."""
        step = self._step
        assert isinstance(step, steps.Quantize)
        x: torch.Tensor = values[step.source]
        given = values.get(step.global_scale or "")
        finds_scale = given is None and has_global_scale(self._format)
        out: BlockScaled | None = values.get(step.target)
        if out is None:
            factor: GlobalScale = given if isinstance(given, torch.Tensor) else float(given or 1)
            if finds_scale:
                factor = (x.new_empty if x.numel() else x.new_ones)((), dtype=torch.float32)
            out = unchecked(
                (self._empty(x, x, 0), self._empty(x, x, 1), factor), self._format, *self._layouts
            )
        if not x.numel():
            out.held[1].zero_()  # A row of no elements may yet have a scale.
        else:
            data, scales, factor = out.held
            pointer, value = (0, factor) if isinstance(factor, float) else (factor.data_ptr(), 1.0)
            arguments = _pack(
                x.data_ptr(), 0, 0, 1.0, data.data_ptr(), scales.data_ptr(), pointer, value, pointer, 0
            )
            self._bound(x, out, finds_scale)(arguments)
        return out

    def convert(self, values: dict[str, Any]) -> BlockScaled:
        """A result that the caller gets has scales of its own in any case."""
        source: BlockScaled = values[self._step.source]
        data_in, scales_in, factor = source.held
        data = data_in if source.data_layout == self._layouts[0] else self._empty(data_in, source, 0)
        keeps_scales = source.scale_layout == self._layouts[1] and self._step.target != "out"
        scales = scales_in if keeps_scales else self._empty(data_in, source, 1)
        result = unchecked((data, scales, factor), self._format, *self._layouts)
        if data.numel():
            addresses = {
                "a_data": data_in.data_ptr(),
                "a_scales": scales_in.data_ptr(),
                "b_data": data.data_ptr(),
            }
            arguments = abi.Arguments(**addresses, b_scales=0 if keeps_scales else scales.data_ptr())
            self._bound(source, result)(arguments.pack())
        return result


def _addresses(source: torch.Tensor | BlockScaled) -> tuple[int, int, int, float]:
    """As the first fields of `abi.Arguments`."""
    if isinstance(source, torch.Tensor):
        return source.data_ptr(), 0, 0, 1.0
    data, scales, factor = source.held
    global_scale = (0, factor) if isinstance(factor, float) else (factor.data_ptr(), 1.0)
    return data.data_ptr(), scales.data_ptr(), *global_scale


class Decoder:
    """Like `Rewriting`, for the step that decodes one operand."""

    def __init__(self, step: steps.Decode, device: int) -> None:
        self._step, self._device = step, device
        self._format = str(step.kernel.config.out_dtype)
        self._dtype = DTYPES.get(self._format, torch.uint8)
        self._strides: abi.OperandStrides | None = None
        self._launcher: Launcher | None = None

    def _parts(self, factors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if len(self._step.factors) == 1:
            return (factors,)
        return (factors[..., ::2], factors[..., 1::2]) if self._step.is_interleaved else factors.chunk(2, -1)

    def __call__(self, values: dict[str, Any]) -> torch.Tensor | BlockScaled:
        """Also leaves the factors among the values."""
        step, source = self._step, values[self._step.source]
        strides = self._strides = self._strides or read_matrix(step.operand, source).strides
        batch, rows, k = (1, 1, *source.shape)[-3:]
        # Matrices that are all one in memory are decoded once, and then for whichever group needs them.
        is_stack = any(each.batch for each in strides)
        leading = (batch, rows) if is_stack else (rows,)
        numbers = aligned_empty((*leading, k), self._dtype, source.device)
        factors = numbers.new_empty(leading, dtype=torch.float32) if step.factors else None
        offsets = values[step.offsets] if step.offsets and (is_stack or step.operand == "a") else None

        if rows:
            if self._launcher is None:
                row_bytes = numbers.stride(-2) * numbers.itemsize
                target = abi.OperandStrides(abi.Strides(row_bytes, layouts.byte_strides(numbers)[1]))
                groups = len(offsets) if offsets is not None and step.operand == "a" else 0
                extents = (rows, groups, k, batch if is_stack else 1)
                problem = abi.Problem(*extents, strides, target, abi.Strides(4, 4 * rows))
                self._launcher = Launcher(step.kernel, self._device, [problem])
            further = (0 if each is None else each.data_ptr() for each in (factors, offsets))
            self._launcher(abi.ARGUMENTS.pack(*_addresses(source), numbers.data_ptr(), 0, 0, 1.0, *further))
        if factors is not None:
            values.update(zip(step.factors, self._parts(factors), strict=True))
        numbers = numbers[0] if source.ndim == 1 else numbers.expand(source.shape)
        if self._format in DTYPES:
            return numbers
        _, scales, factor = source.held
        return unchecked((numbers, scales, factor), self._format, "row_major", source.scale_layout)
