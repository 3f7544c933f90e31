"""`BlockScaled`: packed elements with their scales."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, cast

import torch

from cutjit import runtime
from cutjit.codegen import spelling
from cutjit.codegen.formats import BLOCK_FORMATS, DATA_LAYOUTS, SCALE_LAYOUTS, WHOLE_ROW
from cutjit.errors import OperandError
from cutjit.runtime.tensors import fp8_torch, global_scales, layouts, packed, quantize_torch, relayout
from cutjit.runtime.tensors.global_scales import GlobalScale

Index = int | slice | EllipsisType

_block_format = spelling.one_of(BLOCK_FORMATS)
SLICE_LIMITS = ("shares_global_scale", "shares_scales", "shares_scale_padding", "is_copy")
_STORED = ("data", "scales", "format", "scale_layout", "data_layout", "global_scale")


def read_name(field: str, value: Any, canonical: Collection[str], read: spelling.Reader) -> str:
    """Reads a name. A canonical one skips the reader, which is slow, and which torch.compile cannot trace."""
    return value if isinstance(value, str) and value in canonical else read(field, value)


def read_format(value: Any) -> str:
    return read_name("format", value, BLOCK_FORMATS, _block_format)


def read_scale_layout(value: Any) -> str:
    return read_name("scale_layout", value, SCALE_LAYOUTS, spelling.scale_layout)


def read_data_layout(value: Any) -> str:
    return read_name("data_layout", value, DATA_LAYOUTS, spelling.data_layout)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class BlockScaled:
    """A block-scaled vector [K], matrix [rows, K] or stack of matrices [L, rows, K].

    It wraps `data` and `scales` without copying, so writing to them changes its values. Both are uint8 or
    torch's float4 and float8 dtypes, and are kept as uint8, but for the float32 scales of the `fp8_` formats.
    Swizzled scales may be flat, padded 2-D, or the 6-D view [32, 4, row tiles, 4, column tiles, L]. NVFP4's
    `global_scale` is a number or a tensor: a scalar, one per row, one per group, or [groups, rows]. The
    scales of `fp8_rowwise` may have those shapes too.

    Raises `OperandError` if the tensors do not fit each other, and `ConfigError` for an unknown name.
    """

    held: tuple[torch.Tensor, torch.Tensor, GlobalScale]
    """The data, scales and global scale as they were given. All else is read from these when it is needed,
    as torch lets anyone change a tensor's shape, dtype or memory."""
    format: str
    scale_layout: str
    data_layout: str
    # What a slice shares with the rest of the whole, and whether it is a copy, which no write may go to.
    shares_global_scale = False
    shares_scales = False
    shares_scale_padding = False
    is_copy = False
    # `signatures` keeps here what it last read of the tensors, after a test of whether that still holds.
    last_read = cast("tuple[Callable[..., bool] | None, str]", (None, ""))

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        *,
        scale_layout: str = "row_major",
        data_layout: str = "row_major",
        global_scale: GlobalScale | None = None,
    ) -> None:
        object.__setattr__(self, "format", read_format(format))
        object.__setattr__(self, "scale_layout", read_scale_layout(scale_layout))
        object.__setattr__(self, "data_layout", read_data_layout(data_layout))
        device = packed.as_bytes("data", data, self.format, packed.DATA_DTYPES[self.format]).device
        if not BLOCK_FORMATS[self.format].has_global_scale:
            global_scales.refuse(self.format, global_scale)
        factor = 1.0 if global_scale is None else global_scales.read(global_scale, device)
        object.__setattr__(self, "held", (data, scales, factor))
        self.checked()

    def checked(self) -> tuple[torch.Tensor, torch.Tensor, GlobalScale]:
        """`data`, `scales` and `global_scale`. Raises `OperandError` unless they fit each other."""
        data = self.data
        packed.check_data(data, self.format, self.data_layout)
        scales = self.scales
        if scales.device != data.device:
            raise OperandError(f"data is on {data.device} and scales on {scales.device}; move one of them.")
        return data, scales, self.global_scale

    @property
    def data(self) -> torch.Tensor:
        return packed.as_bytes("data", self.held[0], self.format, packed.DATA_DTYPES[self.format])

    @property
    def scales(self) -> torch.Tensor:
        return packed.shaped_scales(self.held[1], self.format, self.shape, self.scale_layout)

    @property
    def global_scale(self) -> GlobalScale:
        data, _, factor = self.held
        if isinstance(factor, torch.Tensor) and (
            factor.dtype != torch.float32 or factor.device != data.device
        ):
            raise OperandError(
                f"The global scale has become a {factor.dtype} tensor on {factor.device}, but must stay "
                f"float32, on {data.device} with the data. Make the BlockScaled anew."
            )
        return global_scales.shaped(factor, tuple(data.shape[:-1]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, with K counted in elements."""
        return layouts.value_shape(self.format, self.held[0])

    @property
    def ndim(self) -> int:
        return self.held[0].ndim

    @property
    def device(self) -> torch.device:
        return self.held[0].device

    @property
    def parts(self) -> relayout.Parts:
        data, scales, _ = self.checked()
        return relayout.Parts(data, scales, self.data_layout, self.scale_layout)

    def __getstate__(self) -> dict[str, Any]:
        limits = {name: True for name in SLICE_LIMITS if getattr(self, name)}
        return {name: getattr(self, name) for name in _STORED} | limits

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__dict__["held"] = tuple(self.__dict__.pop(name) for name in ("data", "scales", "global_scale"))

    def __repr__(self) -> str:
        return (
            f"BlockScaled({self.format}, shape={list(self.shape)}, scale_layout={self.scale_layout}, "
            f"data_layout={self.data_layout}, device={self.device})"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index | tuple[Index, ...]) -> BlockScaled:
        """Picks matrices and rows by numbers and slices, and whole blocks of K by a slice.

        The result is a view, or a copy if it cuts through the tiles of a swizzled layout.
        """
        picks = self._read_index(index)
        if len(picks) < self.ndim:
            return self._rows(picks)
        first, end = self._read_columns(picks[-1])
        is_whole = all(pick == slice(None) for pick in picks[:-1])
        return (self if is_whole else self._rows(picks[:-1]))._columns(first, end)

    def _rows(self, picks: tuple[int | slice, ...]) -> BlockScaled:
        if len(picks) == self.ndim - 1 and BLOCK_FORMATS[self.format].block_rows > 1:
            return self._rows_in_blocks(picks)
        data, scales, factor = self.checked()
        is_shared, scale_picks, shares_padding = self.shares_global_scale, picks, self.shares_scale_padding
        if len(picks) == self.ndim - 1 and (self.scale_layout, self.data_layout) != ("row_major",) * 2:
            padded_rows = self._whole_tiles(picks[-1])
            if padded_rows is None:
                return self._copy_of(picks)
            scale_picks = (*picks[:-1], padded_rows)
            end = padded_rows.start + data[picks].shape[-2]
            shares_padding = padded_rows.stop > end and (shares_padding or end < self.shape[-2])
        if isinstance(factor, torch.Tensor):
            by_row = factor.expand(self.shape[:-1])
            for axis, pick in enumerate(picks):
                is_shared |= pick != slice(None) and by_row.stride(axis) == 0 and by_row.shape[axis] > 1
            if factor.ndim > 0:
                factor = global_scales.shaped(by_row[picks], tuple(data[picks].shape[:-1]))
        part = self.with_tensors(data[picks], scales[scale_picks], factor)
        is_repeated = any(scales.stride(axis) == 0 and scales.shape[axis] > 1 for axis in range(len(picks)))
        return part._limited(
            self,
            shares_global_scale=is_shared,
            shares_scales=self.shares_scales or is_repeated,
            shares_scale_padding=shares_padding,
        )

    def _rows_in_blocks(self, picks: tuple[int | slice, ...]) -> BlockScaled:
        """Rows that do not start a block of rows each get a copy of their scales."""
        data, scales, _ = self.checked()
        block_rows, pick = BLOCK_FORMATS[self.format].block_rows, picks[-1]
        first, end, step = pick.indices(self.shape[-2]) if isinstance(pick, slice) else (0, 0, 0)
        if step != 1 or first % block_rows:
            own = fp8_torch.as_1x128(scales, self.format, self.shape)[picks]
            copy = BlockScaled(data[picks], own, "fp8_1x128").apart()
            return copy._limited(copy, is_copy=True)
        blocks = slice(first // block_rows, -(-end // block_rows))
        part = self.with_tensors(data[picks], scales[(*picks[:-1], blocks)], 1.0)
        cuts_a_block = end % block_rows != 0 and end < self.shape[-2]
        return part._limited(self, shares_scales=self.shares_scales or cuts_a_block)

    def _columns(self, first: int, end: int) -> BlockScaled:
        if end - first == self.shape[-1]:
            return self
        format, tile = BLOCK_FORMATS[self.format], DATA_LAYOUTS[self.data_layout]
        if format.block == WHOLE_ROW:
            return self.with_tensors(self.data[..., first:end], self.scales, 1.0)._limited(
                self, shares_scales=True
            )
        is_direct = tile.rows == 1 and first % tile.columns == 0 and end % tile.columns == 0
        data_layout = self.data_layout if is_direct else "row_major"
        plain = relayout.with_torch(self.parts, self.format, data_layout, "row_major")
        data = plain.data[..., first * format.element_bits // 8 : end * format.element_bits // 8]
        blocks = slice(first // format.block, -(-end // format.block) if end > first else 0)
        cut = plain._replace(data=data, scales=plain.scales[..., blocks])
        if is_direct and self.scale_layout == "row_major":
            return self.with_parts(cut)._limited(self, shares_global_scale=True)
        if layouts.fills_tiles(self.data_layout, (*self.shape[:-1], end - first)):
            data_layout = self.data_layout
        copy = self.with_parts(relayout.with_torch(cut, self.format, data_layout, self.scale_layout)).apart()
        return copy._limited(copy, is_copy=True)

    def _limited(self, whole: BlockScaled, **limits: bool) -> BlockScaled:
        """Gives a new slice these `SLICE_LIMITS`, and otherwise those of what it was cut from."""
        for name in SLICE_LIMITS:
            object.__setattr__(self, name, limits.get(name, getattr(whole, name)))
        return self

    def _copy_of(self, picks: tuple[int | slice, ...]) -> BlockScaled:
        matrices = self[picks[0]] if len(picks) == 2 else self
        rows = picks[-1:] if matrices.ndim == 2 else (slice(None), picks[-1])
        copy = matrices._relaid("row_major", "row_major")[rows].apart()
        return copy._limited(copy, is_copy=True)

    def _read_index(self, index: Any) -> tuple[int | slice, ...]:
        picks = index if isinstance(index, tuple) else (index,)
        for place in [place for place, pick in enumerate(picks) if pick is ...][:1]:
            picks = (*picks[:place], *[slice(None)] * (self.ndim + 1 - len(picks)), *picks[place + 1 :])
        if not 0 < len(picks) <= self.ndim:
            raise OperandError(f"{self!r} takes 1 to {self.ndim} indices, not {len(picks)}.")
        try:
            return tuple(pick if isinstance(pick, slice) else operator.index(pick) for pick in picks)
        except TypeError:
            raise OperandError(
                f"BlockScaled takes numbers and slices, not {spelling.quoted(index)}."
            ) from None

    def _read_columns(self, pick: int | slice) -> tuple[int, int]:
        if not isinstance(pick, slice) or pick.step not in (None, 1):
            raise OperandError(
                f"{self!r} takes only a slice with no step along K, not {spelling.quoted(pick)}."
            )
        first, end, _ = pick.indices(self.shape[-1])
        end, block = max(first, end), BLOCK_FORMATS[self.format].block
        if block != WHOLE_ROW and any(edge % block and edge < self.shape[-1] for edge in (first, end)):
            raise OperandError(
                f"{first}:{end} would cut a block of K, whose elements share a scale. Cut {self.format} at "
                f"multiples of {block}."
            )
        return first, end

    def _whole_tiles(self, rows: int | slice) -> slice | None:
        """The rows of `scales` that go with `rows`, if the layouts allow a view of them."""
        if not isinstance(rows, slice):
            return None
        start, stop, step = rows.indices(self.shape[-2])
        data_rows, scale_rows = DATA_LAYOUTS[self.data_layout].rows, SCALE_LAYOUTS[self.scale_layout].rows
        if step != 1 or start % scale_rows or start % data_rows or stop % data_rows:
            return None
        return slice(start, start + layouts.scale_extents(self.scale_layout, max(stop - start, 0), 0)[0])

    def with_tensors(
        self, data: torch.Tensor, scales: torch.Tensor, global_scale: GlobalScale
    ) -> BlockScaled:
        return BlockScaled(
            data,
            scales,
            self.format,
            scale_layout=self.scale_layout,
            data_layout=self.data_layout,
            global_scale=global_scale,
        )

    def with_parts(self, parts: relayout.Parts) -> BlockScaled:
        """Other data and scales under this format and global scale."""
        return BlockScaled(
            parts.data,
            parts.scales,
            self.format,
            scale_layout=parts.scale_layout,
            data_layout=parts.data_layout,
            global_scale=self.global_scale,
        )

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> BlockScaled:
        """The same values on a device: a copy or, as with a tensor, itself if it is there already."""
        if isinstance(device, torch.dtype):
            raise OperandError(f"BlockScaled.to takes a device; for {device} values, call dequantize.")
        data, scales = (part.to(device, non_blocking=non_blocking) for part in self.checked()[:2])
        return self if data.device == self.device else self.with_tensors(data, scales, self.global_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values as an ordinary tensor. They are exact in float64."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise OperandError(
                f"dequantize needs a floating-point torch dtype, not {spelling.quoted(dtype)}."
            )
        plain = relayout.with_torch(self.parts, self.format, "row_major", "row_major")
        return quantize_torch.decode(plain.data, plain.scales, self.format, self.global_scale, dtype)

    def with_layout(self, scale_layout: str | None = None, data_layout: str | None = None) -> BlockScaled:
        """The same values in other layouts. It is a copy, of what keeps its layout too."""
        scale_layout = self.scale_layout if scale_layout is None else read_scale_layout(scale_layout)
        data_layout = self.data_layout if data_layout is None else read_data_layout(data_layout)
        layouts.check_scale_layout(scale_layout, self.format)
        layouts.check_data_layout(data_layout, self.format, self.shape)
        relaid = self._relaid(data_layout, scale_layout)
        return relaid.apart(data=data_layout == self.data_layout)

    def apart(self, *, data: bool = True) -> BlockScaled:
        """With copies of its scales, its global scale and, unless they are new anyway, its data."""
        codes, scales, factor = self.checked()
        return self.with_tensors(
            codes.clone(memory_format=torch.contiguous_format) if data else codes,
            scales.clone(memory_format=torch.contiguous_format),
            factor.clone() if isinstance(factor, torch.Tensor) else factor,
        )

    def _relaid(self, data_layout: str, scale_layout: str) -> BlockScaled:
        """It may share what keeps its layout. Under torch.compile, the compiler makes the kernel."""
        is_same = (data_layout, scale_layout) == (self.data_layout, self.scale_layout)
        if is_same or self.device.type != "cuda" or torch.compiler.is_compiling():
            return self.with_parts(relayout.with_torch(self.parts, self.format, data_layout, scale_layout))
        converted: BlockScaled = runtime.quantize.convert(self, data_layout, scale_layout)
        return converted


def unchecked(
    held: tuple[torch.Tensor, torch.Tensor, GlobalScale], format: str, data_layout: str, scale_layout: str
) -> BlockScaled:
    """From tensors that are known to fit, in a fraction of the constructor's time."""
    result = object.__new__(BlockScaled)
    result.__dict__.update(held=held, format=format, scale_layout=scale_layout, data_layout=data_layout)
    return result
