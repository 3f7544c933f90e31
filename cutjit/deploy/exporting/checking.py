"""Checks the tensors that an exported function is given, and notes where each goes. It is copied too."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cutjit.runtime.abi import DTYPES, Arguments, OperandLayout, OperandStrides, Strides

_Dims = tuple[int, ...]
_Hazard = tuple[str, str, int, int, bool]
"""What is written and another tensor, between which distances they meet, and whether 0 will do."""

_TMA_STRIDE_BYTES = 16
_WHOLE_ROW = 1 << 40
_A, _B, _D, _OFFSETS = map(Arguments._fields.index, ("a_data", "b_data", "d", "offsets"))


class Storage(NamedTuple):
    """How a kernel reads or writes a stack of [rows, K] matrices, and what it needs of their addresses."""

    name: str
    dtype: str
    alignment_bytes: int
    layout: str = "row_major"
    data_tile: tuple[int, int] = (1, 1)
    """What the rows and K must be multiples of, for the layout and the block."""
    elements_per_item: int = 1
    block: int = 0
    """The elements that share a scale; 0 if there are no scales."""
    block_rows: int = 1
    scale_dtype: str = ""
    scale_tile: tuple[int, int] = (1, 1)
    scale_alignment_bytes: int = 1
    global_scale: str = ""
    """The name of its global scale, if it has one."""

    @property
    def held_scale_dtype(self) -> str:
        return "float32" if self.scale_dtype == "float32" else "uint8"

    def scale_shape(self, shape: _Dims) -> _Dims:
        """For values of this shape. Swizzled scales are padded to whole tiles."""
        leading = (*shape[:-2], *(-(-rows // self.block_rows) for rows in shape[-2:-1]))
        columns = 1 if self.block >= _WHOLE_ROW else -(-shape[-1] // self.block)
        if self.scale_tile == (1, 1):
            return (*leading, columns)
        padded = (n + -n % tile for n, tile in zip((1, *leading, columns)[-2:], self.scale_tile, strict=True))
        return (*leading[:-1], *padded)


def _lone_row_stride(row_bytes: int) -> int:
    """A stride for a matrix of one row, which nothing steps by but a tensor map must still accept."""
    return max(row_bytes + -row_bytes % _TMA_STRIDE_BYTES, _TMA_STRIDE_BYTES)


def _step(tensor: torch.Tensor, axis: int) -> int:
    """In bytes. Zero along an axis that the tensor lacks, or that has one element."""
    is_long = tensor.ndim >= -axis and tensor.shape[axis] > 1
    return tensor.stride(axis) * tensor.element_size() if is_long else 0


def _check_gpu(name: str, device: torch.device, arch: str) -> None:
    if device.type != "cuda":
        raise ValueError(f"{name} is on {device}, but kernels run on a GPU.")
    major, minor = torch.cuda.get_device_capability(device)
    found, needed = major * 10 + minor, int(arch.strip("sm_a"))
    if found < needed or (arch.endswith("a") and found != needed):
        raise ValueError(f"The kernel is for {arch}, but {name} is on {device}, an sm_{found} GPU.")


class _Checker:
    """Goes through one problem's values. `fields` is its arguments, but for what each call sets."""

    def __init__(self, values: dict[str, Any], arch: str) -> None:
        self.values, self._arch = dict(values), arch
        self.device: torch.device | None = None
        self.fields: list[Any] = list(Arguments())
        self.addresses: list[tuple[int, str]] = []
        self.others: list[str] = []
        """The tensors that only a later step reads."""
        self.numbers: list[tuple[int, str]] = []
        self.made: dict[str, tuple[_Dims, torch.dtype]] = {}

    def make(self, name: str, shape: _Dims, dtype: str) -> None:
        """A result that each call allocates, unless it is given one."""
        if self.values.get(name) is None:
            self.made[name] = shape, getattr(torch, dtype)
            self.values[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def tensor(self, name: str, field: int | None, dtypes: Sequence[str], *shapes: _Dims) -> torch.Tensor:
        tensor = self.values[name]
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if str(tensor.dtype).removeprefix("torch.") not in dtypes:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(dtypes)}.")
        if shapes and tensor.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but these operands need {allowed}.")
        if tensor.is_neg():
            raise ValueError(f"{name} is a negated view, whose sign is not in its memory. Resolve it.")
        if self.device is None:
            _check_gpu(name, tensor.device, self._arch)
            self.device = tensor.device
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, and the first operand on {self.device}.")
        if field is None:
            self.others.append(name)
        else:
            self.addresses.append((field, name))
        return tensor

    def _is_number(self, name: str, field: int | None) -> bool:
        """A number goes in the field after that of a tensor's address."""
        is_number = isinstance(value := self.values[name], numbers.Real) and not isinstance(value, bool)
        if is_number and field is not None:
            self.numbers.append((field + 1, name))
        return is_number

    def rows(self, name: str, tensor: torch.Tensor, alignment_bytes: int, lines: str = "rows") -> Strides:
        """The strides of [..., rows, columns], whose rows must be dense, apart and aligned."""
        row_bytes = tensor.shape[-1] * tensor.element_size()
        if not tensor.numel():
            return Strides(_lone_row_stride(row_bytes))
        has_rows = tensor.ndim > 1 and tensor.shape[-2] > 1
        strides = Strides(_step(tensor, -2) if has_rows else _lone_row_stride(row_bytes), _step(tensor, -3))
        if (tensor.shape[-1] > 1 and tensor.stride(-1) != 1) or strides.row < row_bytes:
            given = list(self.values[name].stride())
            raise ValueError(f"{name} has strides {given}, but its {lines} must be dense and not overlap.")
        if any(each % alignment_bytes for each in (tensor.data_ptr(), *strides)):
            raise ValueError(
                f"Each of the {lines} of {name} must start at a multiple of {alignment_bytes} bytes."
            )
        return strides

    def _scales(self, storage: Storage, field: int, shape: _Dims, are_vectors: bool) -> Strides:
        name, dtypes = (
            f"{storage.name}_scales",
            [*dict.fromkeys((storage.held_scale_dtype, storage.scale_dtype))],
        )
        if storage.scale_tile == (1, 1):
            wanted = storage.scale_shape(tuple(self.values[storage.name].shape[:-1]) + shape[-1:])
            scales = self.tensor(name, field, dtypes, wanted)
            strides = self.rows(name, scales.unsqueeze(1) if are_vectors else scales, 1)
            return (
                strides if (1, *shape)[-2] > 1 else strides._replace(row=wanted[-1] * scales.element_size())
            )
        scales, wanted = self.tensor(name, field, dtypes), storage.scale_shape(shape)
        batch, rows, columns = (1, *wanted)[-3:]
        if scales.numel() != batch * rows * columns:
            raise ValueError(f"{name} has shape {list(scales.shape)}, but must hold {list(wanted)} scales.")
        if storage.scale_tile == (128, 4) and scales.shape == (32, 4, rows // 128, 4, columns // 4, batch):
            scales = scales.permute(5, 2, 4, 0, 1, 3)
        is_stack = batch > 1 and len(scales) == batch
        batch_bytes = scales.stride(0) if is_stack else rows * columns * (batch > 1)
        is_aligned = (scales.data_ptr() | batch_bytes) % storage.scale_alignment_bytes == 0
        if not ((scales[0] if is_stack else scales).is_contiguous() and is_aligned):
            raise ValueError(
                f"The swizzled scales of each matrix in {name} must be contiguous, and start at a multiple "
                f"of {storage.scale_alignment_bytes} bytes."
            )
        return Strides(columns, batch_bytes)

    def global_scale(self, name: str, field: int | None, batch: int, rows: int) -> Strides:
        if self._is_number(name, field):
            return Strides()
        factor = self.tensor(name, field, ("float32",), (), (1,), (rows,), (batch, 1), (batch, rows))
        if _step(factor, -1) not in (0, factor.element_size()):
            raise ValueError(f"{name} has a value for each row, and so must be contiguous.")
        return Strides(_step(factor, -1), _step(factor, -2))

    def matrices(
        self, storage: Storage, field: int, *, are_vectors: bool = False, groups: int | None = None
    ) -> tuple[_Dims, OperandStrides]:
        """The shape of the values, and the strides of the operand whose arguments start at `field`."""
        name = storage.name
        data = self.tensor(name, field, ("uint8", storage.dtype) if storage.block else (storage.dtype,))
        if not 1 <= data.ndim <= 3:
            raise ValueError(f"{name} has shape {list(data.shape)}, but must have 1 to 3 dimensions, K last.")
        if are_vectors := are_vectors and data.ndim == 2 and len(data) != 1:
            data = data.unsqueeze(1)
        shape = (*data.shape[:-1], data.shape[-1] * storage.elements_per_item)
        if storage.layout == "column_major":
            strides = self.rows(name, torch.atleast_2d(data).mT, storage.alignment_bytes, "columns")  # type: ignore[no-untyped-call]
        else:
            strides = self.rows(name, data, storage.alignment_bytes)
        batch, rows, k = (1, 1, *shape)[-3:]
        if storage.layout == "aiter" and rows > 1 and strides.row > data.shape[-1] > 0:
            raise ValueError(f"{name} is shuffled, so each of its matrices must be contiguous.")
        for what, extent, multiple in zip(("row count", "K"), (rows, k), storage.data_tile, strict=True):
            if extent % multiple:
                raise ValueError(f"The {what} of {name} is {extent}, but must be a multiple of {multiple}.")
        scales = self._scales(storage, field + 1, shape, are_vectors) if storage.block else Strides()
        factor = storage.global_scale and self.global_scale(
            storage.global_scale, field + 2, groups or batch, rows
        )
        return shape, OperandStrides(strides, scales, factor or Strides())

    def scalar_or_vector(self, name: str, own: _Dims, leading: _Dims, is_written: bool) -> None:
        """An epilogue's operand. Only one that is not written may serve a whole batch."""
        field = len(self.fields)
        shared = [own, own or (1,)] * (not is_written or math.prod(leading) == 1)
        if not (own or is_written) and self._is_number(name, field):
            self.fields += 0, 0.0, *OperandLayout()
        else:
            tensor = self.tensor(name, field, DTYPES, *shared, (*leading, *own))
            steps = (_step(tensor, -1), _step(tensor, -2)) if own else (0, _step(tensor, -1))
            self.add_layout(tensor, Strides(*steps))

    def add_layout(self, tensor: torch.Tensor, strides: Strides) -> None:
        self.fields += (
            0,
            0.0,
            *OperandLayout(DTYPES.index(str(tensor.dtype).removeprefix("torch.")), *strides),
        )

    def spans(self, written: Sequence[str]) -> dict[str, int]:
        """In bytes, of the tensors that the caller gave and that have elements."""
        names = [
            name for name in (*(name for _, name in self.addresses), *self.others) if name not in self.made
        ]
        return {
            name: span for name in names if (span := _span_bytes(name, self.values[name], name in written))
        }

    def hazards(self, written: Sequence[str], matrices: Sequence[str]) -> list[_Hazard]:
        """Only a matrix may be written where another is read."""
        spans, hazards = self.spans(written), []
        for target, name in itertools.permutations(spans, 2):
            if target in written:
                is_in_place = target in matrices and name in matrices and name not in written
                may_be_it = is_in_place and _lie_alike(self.values[name], self.values[target])
                hazards.append((target, name, -spans[name], spans[target], may_be_it))
        return hazards


def _lie_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.stride(), one.dtype) == (other.shape, other.stride(), other.dtype)


def _span_bytes(name: str, tensor: torch.Tensor, is_written: bool) -> int:
    reach = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if is_written and extent > 1 and stride < reach:
            raise ValueError(
                f"{name} has strides {list(tensor.stride())}, so some of its elements may be one."
            )
        reach += stride * (extent - 1)
    return reach * tensor.element_size() if math.prod(tensor.shape) else 0
