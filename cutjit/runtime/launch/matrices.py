"""How a kernel sees A and B: as stacks of [rows, K] matrices, with strides in bytes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, ELEMENT_BITS
from cutjit.codegen.operands import INDICES
from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError
from cutjit.runtime import abi
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.launch import signatures
from cutjit.runtime.schedule.calls import AMPLE_ALIGNMENT_BYTES, alignment_of
from cutjit.runtime.tensors import global_scales
from cutjit.runtime.tensors.layouts import byte_strides

DTYPES = {name: getattr(torch, name) for name in ELEMENT_BITS if name not in BLOCK_FORMATS}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_TMA_STRIDE_BYTES = 16


@dataclass(frozen=True)
class Matrix:
    format: str
    layout: str
    scale_layout: str | None
    shape: tuple[int, ...]
    strides: abi.OperandStrides
    alignments: dict[str, int]
    """By the suffix of each part's name: "", "_scales" and "_global_scale"."""
    tensors: dict[str, torch.Tensor]
    """Likewise."""
    are_vectors: bool = False
    """Whether it was given as [L, K], and is taken for [L, 1, K]."""

    @property
    def is_tiled(self) -> bool:
        """Whether its rows lie at no fixed distance."""
        return self.scale_layout not in (None, "row_major") or self.layout == "aiter"

    @property
    def batch(self) -> int | None:
        return self.shape[0] if len(self.shape) == 3 else None

    @property
    def rows(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    def as_vectors(self) -> Matrix:
        """[L, K] as [L, 1, K]."""
        data, scales, global_scale = self.strides
        strides = abi.OperandStrides(
            abi.Strides(data.row, data.row),
            abi.Strides(scales.row, scales.row),
            abi.Strides(0, global_scale.row),
        )
        is_strided = self.layout == "column_major"
        return dataclasses.replace(
            self,
            layout="row_major" if is_strided else self.layout,
            shape=(self.shape[0], 1, self.shape[1]),
            strides=strides,
            alignments={"": 0} if is_strided else self.alignments,
            are_vectors=True,
        )


def lone_row_stride(row_bytes: int) -> int:
    """A stride for a matrix of one row, which nothing steps by but a tensor map must still accept."""
    return max(-(-row_bytes // _TMA_STRIDE_BYTES), 1) * _TMA_STRIDE_BYTES


def row_strides(tensor: torch.Tensor) -> tuple[abi.Strides, int]:
    """The strides of [..., rows, columns], and its alignment: 0 unless the rows are dense and apart."""
    row, batch = byte_strides(tensor)
    row_bytes = tensor.shape[-1] * tensor.element_size()
    if tensor.numel() == 0:
        return abi.Strides(lone_row_stride(row_bytes), 0), AMPLE_ALIGNMENT_BYTES
    if tensor.ndim == 1 or tensor.shape[-2] == 1:
        row = lone_row_stride(row_bytes)
    is_followable = (tensor.stride(-1) == 1 or tensor.shape[-1] == 1) and row >= row_bytes
    return abi.Strides(row, batch), alignment_of(tensor.data_ptr(), row, batch) if is_followable else 0


def per_row_alignment(strides: abi.Strides) -> int:
    """That of a global scale, which kernels read if it is dense, or the same for all rows."""
    return AMPLE_ALIGNMENT_BYTES if strides.row in (0, torch.float32.itemsize) else 0


class _Alike:
    """Stands for all values with one signature, and lets go of its own once that has been described."""

    def __init__(self, matrix: BlockScaled) -> None:
        self.held, self._signature = [matrix], signatures.of_value(matrix)

    def __hash__(self) -> int:
        return hash(self._signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Alike) and self._signature == other._signature


@functools.lru_cache(maxsize=1024)
def _described(alike: _Alike) -> tuple[tuple[int, ...], abi.OperandStrides, dict[str, int]]:
    """A layer's weights meet many M, and are checked for the first alone."""
    matrix = alike.held.pop()
    data, scales, factor = matrix.checked()
    data_strides, data_alignment = row_strides(data)
    strides = abi.OperandStrides(
        data_strides, abi.Strides(*byte_strides(scales)), abi.Strides(*global_scales.strides(factor))
    )
    alignments = {"": data_alignment}
    if scales.numel():
        alignments["_scales"] = alignment_of(scales.data_ptr(), strides.scales.batch)
    if isinstance(factor, torch.Tensor):
        alignments["_global_scale"] = per_row_alignment(strides.global_scale)
    return matrix.shape, strides, alignments


def _block_scaled(matrix: BlockScaled) -> Matrix:
    parts = zip(("", "_scales", "_global_scale"), matrix.held, strict=True)
    tensors = {name: part for name, part in parts if isinstance(part, torch.Tensor)}
    return Matrix(
        matrix.format, matrix.data_layout, matrix.scale_layout, *_described(_Alike(matrix)), tensors
    )


def read_matrix(name: str, value: Any) -> Matrix:
    """Describes a `BlockScaled` or a tensor. Raises `OperandError` for anything that is no matrix."""
    if isinstance(value, BlockScaled):
        return _block_scaled(value)
    if not isinstance(value, torch.Tensor):
        raise OperandError(f"{name} must be a tensor or a BlockScaled, not {quoted(type(value).__name__)}.")
    if value.dtype not in DTYPE_NAMES:
        raise OperandError(
            f"{name} has dtype {value.dtype}, but must be one of {', '.join(DTYPES)}. "
            "Packed data goes in a cutjit.BlockScaled, with its scales."
        )
    if not 1 <= value.ndim <= 3:
        raise OperandError(
            f"{name} has shape {list(value.shape)}, but must be [rows, K] or [L, rows, K]. Reshape it."
        )
    is_column_major = value.ndim > 1 and value.stride(-2) == 1 and value.stride(-1) > 1
    strides, alignment = row_strides(value.mT if is_column_major else value)
    layout = "column_major" if is_column_major else "row_major"
    return Matrix(
        DTYPE_NAMES[value.dtype],
        layout,
        None,
        tuple(value.shape),
        abi.OperandStrides(strides),
        {"": alignment},
        {"": value},
    )


def check_indices(name: str, value: Any, ndim: int = 1) -> torch.Tensor:
    dtypes = (torch.int32,) if name == "a_rows" else (torch.int32, torch.int64)
    if not isinstance(value, torch.Tensor):
        raise OperandError(f"{name} must be a tensor, not {quoted(type(value).__name__)}.")
    if value.dtype not in dtypes:
        raise OperandError(f"{name} has dtype {value.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if value.ndim != ndim:
        raise OperandError(
            f"{name} has shape {list(value.shape)}, but must have {ndim} dimension{'s' * (ndim > 1)}."
        )
    return value


def routed(a: Matrix, values: Mapping[str, Any]) -> Matrix:
    """A with one row for each of the result's."""
    given = {name: check_indices(name, values[name]) for name in INDICES if name in values}
    if set(given) not in ({"a_rows"}, {"expert_ids"}, {"expert_ids", "expert_map"}):
        raise OperandError("grouped_gemm takes a_rows beside offsets, or expert_ids and perhaps expert_map.")
    name = "a_rows" if "a_rows" in given else "expert_ids"
    rows = len(given[name])
    if a.scale_layout:
        raise OperandError(f"a is in {a.format}, but {name} takes a plain tensor. Use quantize_a.")
    if rows and (not a.rows or (name == "expert_ids" and rows % a.rows)):
        rule = "at least one" if name == "a_rows" else "one for every so many ids"
        raise OperandError(f"a has {a.rows} rows and {name} has {rows} items, but a needs {rule}.")
    alignments = {"": 0} if a.layout == "column_major" else a.alignments
    layout = "indexed" if name == "a_rows" else "row_major"
    return dataclasses.replace(a, layout=layout, shape=(rows, a.shape[1]), alignments=alignments)
