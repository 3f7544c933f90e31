"""The orders in which block-scaled data and scales are stored, as permutations of torch tensors.

The permutations take and give uint8 tensors of shape [..., rows, columns], on any device.
"""

from dataclasses import dataclass

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, DATA_LAYOUTS, FP4_FORMATS, SCALE_LAYOUTS, WHOLE_ROW
from cutjit.errors import OperandError


@dataclass(frozen=True)
class _Tiling:
    """Splits a matrix into (row tile, *row_digits, column tile, *column_digits) and reorders those axes."""

    row_digits: tuple[int, ...]
    column_digits: tuple[int, ...]
    order: tuple[int, ...]

    def _axes(self, matrix: torch.Tensor) -> list[int]:
        rows, columns = matrix.shape[-2:]
        for digit in self.row_digits:
            rows //= digit
        for digit in self.column_digits:
            columns //= digit
        return [rows, *self.row_digits, columns, *self.column_digits]

    def apply(self, plain: torch.Tensor) -> torch.Tensor:
        return _permuted(plain, self._axes(plain), list(self.order))

    def undo(self, tiled: torch.Tensor) -> torch.Tensor:
        axes = self._axes(tiled)
        inverse = [self.order.index(axis) for axis in range(len(axes))]
        return _permuted(tiled, [axes[axis] for axis in self.order], inverse)


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(0) if tensor.ndim == 1 else tensor


def _permuted(matrix: torch.Tensor, axes: list[int], order: list[int]) -> torch.Tensor:
    batch = matrix.shape[0] if matrix.ndim == 3 else 1
    split = matrix.reshape(batch, *axes).permute(0, *[axis + 1 for axis in order])
    return split.contiguous().view(matrix.shape)


_SCALE_TILINGS = {
    "128x4": _Tiling((4, 32), (4,), order=(0, 3, 2, 1, 4)),
    "aiter": _Tiling((2, 16), (2, 4), order=(0, 3, 5, 2, 4, 1)),
}
_AITER_DATA = _Tiling((16,), (16,), order=(0, 2, 1, 3))
# On single codes: element 8j + 2t + h of each 32 goes to nibble j + 4h of word t.
_PREPARED_CODES = _Tiling((), (4, 4, 2), order=(0, 1, 3, 4, 2))


def scale_extents(layout: str, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns of scales with their padding."""
    row_multiple, column_multiple = SCALE_LAYOUTS[layout].rows, SCALE_LAYOUTS[layout].columns
    return (
        (rows + row_multiple - 1) // row_multiple * row_multiple,
        (columns + column_multiple - 1) // column_multiple * column_multiple,
    )


def scale_shape(format: str, shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """The shape that `BlockScaled.scales` has for values of this shape."""
    block_rows, block = BLOCK_FORMATS[format].block_rows, BLOCK_FORMATS[format].block
    columns = 1 if block == WHOLE_ROW else (shape[-1] + block - 1) // block
    if layout == "row_major":
        return (*shape[:-2], *[(rows + block_rows - 1) // block_rows for rows in shape[-2:-1]], columns)
    return (*shape[:-2], *scale_extents(layout, shape[-2] if len(shape) > 1 else 1, columns))


def part_shapes(format: str, shape: tuple[int, ...], scale_layout: str) -> list[tuple[int, ...]]:
    """Of the data and the scales that hold values of this shape."""
    return [data_shape(format, shape), scale_shape(format, shape, scale_layout)]


def part_dtypes(format: str) -> tuple[torch.dtype, torch.dtype]:
    """Of `BlockScaled.data` and `BlockScaled.scales`."""
    return torch.uint8, torch.float32 if BLOCK_FORMATS[format].has_float_scales else torch.uint8


def empty_parts(
    format: str, shape: tuple[int, ...], scale_layout: str, device: torch.device
) -> list[torch.Tensor]:
    """Room for the data and the scales."""
    parts = zip(part_shapes(format, shape, scale_layout), part_dtypes(format), strict=True)
    return [torch.empty(extents, dtype=dtype, device=device) for extents, dtype in parts]


def data_shape(format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the bytes that hold values of this shape."""
    return (*shape[:-1], shape[-1] * BLOCK_FORMATS[format].element_bits // 8)


def value_shape(format: str, data: torch.Tensor) -> tuple[int, ...]:
    """The shape of the values that these bytes hold."""
    *leading, k_bytes = data.shape
    return (*leading, k_bytes * 8 // BLOCK_FORMATS[format].element_bits)


def byte_strides(tensor: torch.Tensor) -> tuple[int, int]:
    """The row and batch strides of [..., rows, columns]: dense for a lone row, zero for a lone matrix."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.element_size()
    row = strides[-2] if len(shape) > 1 and shape[-2] > 1 else shape[-1]
    return row * size, strides[0] * size if len(shape) == 3 and shape[0] > 1 else 0


def fills_tiles(data_layout: str, shape: tuple[int, ...]) -> bool:
    rows, k = (1, *shape)[-2:]
    return rows % DATA_LAYOUTS[data_layout].rows == 0 and k % DATA_LAYOUTS[data_layout].columns == 0


def check_scale_layout(layout: str, format: str) -> None:
    if layout != "row_major" and BLOCK_FORMATS[format].has_float_scales:
        raise OperandError(f"scale_layout={layout} is for one-byte scales; keep those of {format} row_major.")


def check_data_layout(layout: str, format: str, shape: tuple[int, ...]) -> None:
    """Raises `OperandError` unless values of this format and shape can be stored in `layout`."""
    if layout == "row_major":
        return
    if layout not in DATA_LAYOUTS:
        raise OperandError(
            f"data_layout={layout} is refused: blocks run along K, which must be contiguous. "
            f"Use {', '.join(DATA_LAYOUTS)}."
        )
    if format not in FP4_FORMATS:
        raise OperandError(f"data_layout={layout} is for 4-bit formats; keep {format} data row_major.")
    rows, k = (1, *shape)[-2:]
    row_multiple, k_multiple = DATA_LAYOUTS[layout].rows, DATA_LAYOUTS[layout].columns
    for name, extent, multiple in (("the row count", rows, row_multiple), ("K", k, k_multiple)):
        if extent % multiple:
            raise OperandError(
                f"data_layout={layout} needs {name} to be a multiple of {multiple}, but it is {extent}. "
                "Use row_major."
            )


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Two 4-bit codes to a byte, the even one in the low nibble."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack((data & 0xF, data >> 4), dim=-1).flatten(-2)


def scales_to(layout: str, plain: torch.Tensor) -> torch.Tensor:
    """Row-major scales in `layout`, padded with zeros."""
    if layout == "row_major":
        return plain
    plain = _as_matrix(plain)
    rows, columns = plain.shape[-2:]
    padded = plain.new_zeros((*plain.shape[:-2], *scale_extents(layout, rows, columns)))
    padded[..., :rows, :columns] = plain
    return _SCALE_TILINGS[layout].apply(padded)


def scales_from(layout: str, stored: torch.Tensor, plain_shape: tuple[int, ...]) -> torch.Tensor:
    """Scales in `layout` as row-major ones, without their padding."""
    if layout == "row_major":
        return stored
    padded = _SCALE_TILINGS[layout].undo(stored)
    rows = slice(plain_shape[-2]) if len(plain_shape) > 1 else 0
    return padded[..., rows, : plain_shape[-1]]


def data_to(layout: str, plain: torch.Tensor) -> torch.Tensor:
    """Row-major data in `layout`."""
    if layout == "prepared":
        codes = _PREPARED_CODES.apply(unpack_nibbles(_as_matrix(plain)))
        return pack_nibbles(codes).view(plain.shape)
    return _AITER_DATA.apply(plain) if layout == "aiter" else plain


def data_from(layout: str, stored: torch.Tensor) -> torch.Tensor:
    """Data in `layout` as row-major data."""
    if layout == "prepared":
        codes = _PREPARED_CODES.undo(unpack_nibbles(_as_matrix(stored)))
        return pack_nibbles(codes).view(stored.shape)
    return _AITER_DATA.undo(stored) if layout == "aiter" else stored
