"""Checks a call's operands against each other, and describes them as a kernel's `Problem`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.operands import INDICES, UP, Operand
from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError
from cutjit.runtime import abi
from cutjit.runtime.launch.matrices import (
    DTYPE_NAMES,
    DTYPES,
    Matrix,
    lone_row_stride,
    per_row_alignment,
    read_matrix,
    routed,
    row_strides,
)
from cutjit.runtime.launch.overlap import Footprint
from cutjit.runtime.schedule.calls import AMPLE_ALIGNMENT_BYTES, alignment_of
from cutjit.runtime.tensors import global_scales

Values = Mapping[str, Any]
"""The operands that a call gave, by name: `a`, `b`, `out`, `offsets`, global scales and the epilogue's."""


class Checked(NamedTuple):
    """Operands that go together. It holds none of them."""

    problem: abi.Problem
    """In the user's axes."""
    layouts: dict[Operand, abi.OperandLayout]
    """Of the epilogue's operands, in its order."""
    shape: Shape
    out_shape: tuple[int, ...]
    alignments: dict[str, int]
    footprints: dict[str, Footprint]
    device: torch.device
    tracks_gradient: bool
    up: abi.OperandStrides | None = None
    """Of the second of a pair of weights."""
    indices: dict[str, tuple[int, int]] | None = None
    """The count and an item's bytes of each of `INDICES` that is given, if any is."""
    a_height: int = 0

    @property
    def further_outputs(self) -> list[Operand]:
        return [operand for operand in self.layouts if operand.result]


def device_of(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    """The GPU that holds all the tensors."""
    device = tensors["a"].device
    for name, tensor in tensors.items():
        if not tensor.is_cuda:
            raise OperandError(
                f"{name} is on {tensor.device}, but kernels run on a GPU. Move it with .to('cuda')."
            )
        if tensor.device != device:
            raise OperandError(f"{name} is on {tensor.device} and a is on {device}. Move them to one GPU.")
    return device


def _batch_of(a: Matrix, b: Matrix) -> int | None:
    batches = [batch for batch in (a.batch, b.batch) if batch is not None]
    if len(set(batches) - {1}) > 1:
        raise OperandError(
            f"a has batch size {a.batch} and b has {b.batch}; they must be equal, or one of them 1."
        )
    return next((batch for batch in batches if batch != 1), 1) if batches else None


def is_grouped(values: Values) -> bool:
    """Whether the groups of B share the rows of one A."""
    return "offsets" in values or "expert_ids" in values


def read_matrices(config: KernelConfig, values: Values) -> tuple[Matrix, Matrix]:
    """A and B, which have the ranks that the operation needs and the same K."""
    a, b = read_matrix("a", values["a"]), read_matrix("b", values["b"])
    ranks, rule = (len(a.shape), len(b.shape)), config.operation.takes
    if config.operation.has_vectors:
        is_valid = ranks[0] > 1 and (ranks[1] < 3 or b.rows == 1)
    elif is_grouped(values):
        is_valid, rule = ranks == (2, 3), "a [rows, K] and b [G, N, K] with offsets or expert_ids"
    else:
        is_valid = min(ranks) > 1
    if not is_valid or a.shape[-1] != b.shape[-1]:
        rule = "computes a @ b.T, so both must end in the same K" if is_valid else f"takes {rule}"
        raise OperandError(f"a has shape {list(a.shape)} and b has {list(b.shape)}, but {config.op} {rule}.")
    if not values.keys().isdisjoint(INDICES):
        return routed(a, values), b
    return a, b.as_vectors() if config.operation.has_vectors and b.rows != 1 else b


class Absent(float):
    """Zero, in place of a gated product's bias, so that one kernel serves layers with and without."""


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _width(config: KernelConfig, b: Matrix) -> int:
    """The result's N."""
    if not config.gating or config.takes_up:
        return b.rows
    if b.rows % 2:
        raise OperandError(f"b has {b.rows} rows, but gating={config.gating} needs as many of up as of gate.")
    return b.rows // 2


def _read_up(values: Values, gate: Matrix) -> Matrix:
    up = read_matrix(UP, values[UP])
    for name in ("format", "shape", "layout", "scale_layout"):
        if (own := getattr(up, name)) != (other := getattr(gate, name)):
            raise OperandError(
                f"{UP} has {name}={own} and b[0] has {name}={other}, but a pair must be alike."
            )
    return up


class _Checker:
    """Goes through one call's operands, collecting the problem's strides and the tensors' alignments."""

    def __init__(self, config: KernelConfig, values: Values, a: Matrix, b: Matrix) -> None:
        self._config, self._values, self._a, self._b = config, values, a, b
        self._has_n, self._is_grouped = config.operation.has_n, is_grouped(values)
        self._batch = b.batch if self._is_grouped else _batch_of(a, b)
        self._n, self._up = _width(config, b), _read_up(values, b) if config.takes_up else None
        self._matrix_shape = (a.rows, self._n) if self._has_n else (a.rows,)
        self._out_shape = self._matrix_shape if self._is_grouped else self._batched(self._matrix_shape)
        matrices = [("a", a), ("b", b), *([(UP, self._up)] if self._up else [])]
        self._alignments = {name + part: n for name, of in matrices for part, n in of.alignments.items()}
        self._tensors = {name + part: each for name, of in matrices for part, each in of.tensors.items()}

    def _batched(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self._batch is None else (self._batch, *shape)

    def _tensor(
        self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...], other: str = ""
    ) -> torch.Tensor:
        tensor = self._tensors[name] = self._values[name]
        if not isinstance(tensor, torch.Tensor):
            raise OperandError(f"{name} must be a tensor{other}, not {quoted(type(tensor).__name__)}.")
        if str(tensor.dtype).removeprefix("torch.") not in dtypes:
            allowed = " or ".join(f"torch.{dtype}" for dtype in dtypes)
            source = ", the output's dtype" if dtypes == (self._config.out_dtype,) and shapes else ""
            raise OperandError(f"{name} has dtype {tensor.dtype}, but must be {allowed}{source}. Convert it.")
        if shapes and tensor.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise OperandError(f"{name} has shape {list(tensor.shape)}, but these operands need {allowed}.")
        return tensor

    def _matrix_strides(self, name: str, dtype: str, *shapes: tuple[int, ...]) -> abi.Strides:
        tensor = self._tensor(name, (dtype,), *shapes)
        if self._has_n:
            strides, self._alignments[name] = row_strides(tensor)
            return strides
        step, batch = _vector_strides(tensor)
        is_dense = step == tensor.element_size() or tensor.shape[-1] <= 1
        self._alignments[name] = alignment_of(tensor.data_ptr(), batch) if is_dense else 0
        return abi.Strides(tensor.element_size(), batch)

    def _new_out(self, item_bytes: int) -> tuple[abi.Strides, Footprint]:
        """Of the dense tensor that the call will allocate."""
        shape, size_bytes = self._out_shape, math.prod(self._matrix_shape) * item_bytes
        batch = size_bytes if len(shape) > len(self._matrix_shape) and shape[0] > 1 else 0
        row = self._n * item_bytes
        if self._has_n and (self._a.rows == 1 or not size_bytes):
            row = lone_row_stride(row)
        self._alignments["out"] = alignment_of(row if self._has_n else 0, batch)
        return abi.Strides(row, batch), Footprint("out", item_bytes, (), 0)

    def _layout(self, operand: Operand) -> abi.OperandLayout:
        name, axes = operand.key, operand.axes
        # What is read may serve a whole batch. What is written has a part for each of its matrices.
        may_be_shared = not operand.result or self._batch in (None, 1)
        if operand.dtype:
            shapes = (self._out_shape, self._matrix_shape)[: 1 + may_be_shared]
            return abi.OperandLayout(
                abi.DTYPES.index(operand.dtype), *self._matrix_strides(name, operand.dtype, *shapes)
            )
        if isinstance(self._values[name], Absent) or (
            not (axes or operand.result) and is_number(self._values[name])
        ):
            return abi.OperandLayout()
        if axes:
            shape = (self._a.rows if axes == "m" else self._n,)
            batched = shape if self._is_grouped and axes == "m" else self._batched(shape)
            tensor = self._tensor(name, abi.DTYPES, *[shape] * may_be_shared, batched)
            step, batch = _vector_strides(tensor)
        else:
            shapes = (*[(), (1,)] * may_be_shared, self._batched(()))
            tensor = self._tensor(name, abi.DTYPES, *shapes, other="" if operand.result else " or a number")
            step, batch = 0, tensor.stride(0) * tensor.element_size() if tensor.numel() > 1 else 0
        return abi.OperandLayout(abi.DTYPES.index(DTYPE_NAMES[tensor.dtype]), step, batch)

    def _a_strides(self) -> abi.OperandStrides:
        if "a_global_scale" not in self._values or is_number(self._values["a_global_scale"]):
            return self._a.strides
        factor = self._tensor("a_global_scale", ("float32",), other=" or a number")
        leading = self._batched((self._a.rows,)) if self._is_grouped else self._a.shape[:-1]
        strides = abi.Strides(*global_scales.strides(global_scales.shaped(factor, leading)))
        if strides.row and self._a.layout == "indexed":
            raise OperandError("With a_rows, a_global_scale is one for all rows, or one for each group.")
        self._alignments["a_global_scale"] = per_row_alignment(strides)
        return self._a.strides._replace(global_scale=strides)

    def checked(self) -> Checked:
        m, n, k = self._a.rows, self._n, self._a.shape[-1]
        batch, out_dtype = 1 if self._batch is None else self._batch, str(self._config.out_dtype)
        given = {name: self._values[name] for name in INDICES if name in self._values}
        indices = {name: (each.numel(), each.element_size()) for name, each in given.items()}
        self._tensors |= given
        if "offsets" in self._values:
            self._tensor("offsets", ("int32",), (batch,))
        for name in self._tensors.keys() & {"offsets", *indices}:
            self._alignments[name] = AMPLE_ALIGNMENT_BYTES * self._tensors[name].is_contiguous()
        footprints = {}
        if "out_global_scale" in self._values and not is_number(self._values["out_global_scale"]):
            leading = self._batched((m,)) if self._is_grouped else self._out_shape[:-1]
            global_scales.shaped(
                self._tensor("out_global_scale", ("float32",), other=" or a number"), leading
            )
        if "out" in self._values:
            d = self._matrix_strides("out", out_dtype, self._out_shape)
        else:
            d, footprints["out"] = self._new_out(DTYPES.get(out_dtype, torch.float32).itemsize)
        problem = abi.Problem(m, n, k, batch, self._a_strides(), self._b.strides, d)
        layouts = {operand: self._layout(operand) for operand in self._config.operands}
        matrices = ["out", *(operand.key for operand in layouts if operand.is_matrix)]
        written = ["out", *(operand.key for operand in layouts if operand.result)]
        may_overlap = "out" in self._values or len(written) > 1
        for name, tensor in self._tensors.items():
            if tensor.is_neg():
                raise OperandError(
                    f"{name} is a negated view, whose sign is not in its memory. Call .resolve_neg() on it."
                )
            if may_overlap or name in matrices:
                footprints[name] = Footprint.of(name, tensor, name in matrices, name in written)
        for name in written:
            footprints[name].check_writable()
        return Checked(
            problem,
            layouts,
            Shape(m, n, k, groups=batch) if self._is_grouped else Shape(m, n, k, batch),
            self._out_shape,
            self._alignments,
            footprints,
            device_of(self._tensors),
            any(tensor.requires_grad for tensor in self._tensors.values()),
            self._up.strides if self._up else None,
            indices or None,
            len(self._values["a"]) if indices else 0,
        )


def _vector_strides(tensor: torch.Tensor) -> tuple[int, int]:
    """Between the elements and between the batches of [n] or [L, n], in bytes."""
    batch = tensor.stride(0) if tensor.ndim == 2 and len(tensor) > 1 else 0
    return tensor.stride(-1) * tensor.element_size(), batch * tensor.element_size()


def check(config: KernelConfig, values: Values, a: Matrix, b: Matrix) -> Checked:
    """Raises `OperandError` unless the operands' shapes, dtypes and devices go together."""
    return _Checker(config, values, a, b).checked()
