"""What a peer's expert layer runs around its two products, each step as one Triton kernel."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_COLUMNS = 1024
_MOST_SLOTS_AT_ONCE = 4096
_MOST_SLOTS_COUNTED_BY_ALL = 1024


@triton.jit
def _count(ids: tl.tensor, counts: tl.tensor, slots: tl.tensor, block: tl.constexpr) -> None:
    own = tl.zeros((block,), tl.int32)
    for first in range(0, slots, block):
        slot = first + tl.arange(0, block)
        own += (tl.load(ids + slot, slot < slots, other=-1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(own))


@triton.jit
def _place(
    ids: tl.tensor, counts: tl.tensor, order: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    tile_experts: tl.tensor, slots: tl.tensor, experts: tl.tensor,
    block: tl.constexpr, bins: tl.constexpr, tile: tl.constexpr, tile_lanes: tl.constexpr,
    is_counted: tl.constexpr,
) -> None:  # fmt: skip
    """A program places one expert's slots, and pads them to whole tiles."""
    expert, each, lane = tl.program_id(0), tl.arange(0, bins), tl.arange(0, block)
    if is_counted:
        sizes = tl.load(counts + each, each < experts, other=0)
    else:
        # Lanes past the last slot count for the last bin, which comes before no other.
        sizes = tl.histogram(tl.load(ids + lane, lane < slots, other=bins - 1).to(tl.int32), bins)
    start = tl.sum(tl.where(each < expert, tl.cdiv(sizes, tile) * tile, 0))
    end = start
    for first in range(0, slots, block):
        slot = first + lane
        is_own = tl.load(ids + slot, slot < slots, other=-1) == expert
        row = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(order + row, slot, is_own)
        tl.store(rows + slot, row, is_own)
        end += tl.sum(is_own.to(tl.int32))
    padded_end = tl.cdiv(end, tile) * tile
    if tile > 1:
        spare = end + tl.arange(0, tile_lanes)
        tl.store(order + spare, slots, spare < padded_end)
        for first_tile in range(start // tile, padded_end // tile, tile_lanes):
            index = first_tile + tl.arange(0, tile_lanes)
            tl.store(tile_experts + index, expert, index < padded_end // tile)
    tl.store(starts + expert + 1, padded_end)
    if expert == 0:
        tl.store(starts, 0)


@triton.jit
def _gather(
    x: tl.tensor, order: tl.tensor, out: tl.tensor, width: tl.tensor, top_k: tl.constexpr, block: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    token = tl.load(order + row).to(tl.int64) // top_k
    tl.store(out + row * width + column, tl.load(x + token * width + column, column < width), column < width)


@triton.jit
def _activate(sums: tl.tensor, out: tl.tensor, width: tl.tensor, block: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(sums + 2 * row * width + column, column < width).to(tl.float32)
    up = tl.load(sums + (2 * row + 1) * width + column, column < width).to(tl.float32)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, column < width)


@triton.jit
def _combine(
    results: tl.tensor, rows: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor,
    top_k: tl.constexpr, is_sorted: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        row = slot
        if is_sorted:
            row = tl.load(rows + slot).to(tl.int64)
        total += tl.load(weights + slot) * tl.load(results + row * width + column, column < width).to(
            tl.float32
        )
    tl.store(out + token * width + column, total, column < width)


class Sorted(NamedTuple):
    order: torch.Tensor
    """The slot of each row, or the count of slots in a row of padding."""
    rows: torch.Tensor
    """Of each slot."""
    starts: torch.Tensor
    """Each expert's first row, and then the end of all."""
    tile_experts: torch.Tensor


def sort(ids: torch.Tensor, experts: int, tile: int = 1) -> Sorted:
    """A counting sort, in which each expert's rows start at a multiple of `tile`."""
    slots = ids.numel()
    tiles = (slots + min(experts, slots) * (tile - 1)) // tile
    counts, *parts = (
        ids.new_empty(size, dtype=torch.int32) for size in (experts, tiles * tile, slots, experts + 1, tiles)
    )
    block = min(max(triton.next_power_of_2(slots), 128), _MOST_SLOTS_AT_ONCE)
    is_counted = slots > _MOST_SLOTS_COUNTED_BY_ALL
    if is_counted:
        _count[(experts,)](ids, counts, slots, block, num_warps=8)
    bins, tile_lanes = max(triton.next_power_of_2(experts), 32), triton.next_power_of_2(tile)
    _place[(experts,)](
        ids,
        counts,
        *parts,
        slots,
        experts,
        block,
        bins,
        tile,
        tile_lanes,
        is_counted,
        num_warps=4 + 4 * is_counted,
    )
    return Sorted(*parts)


def _grid(out: torch.Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], _COLUMNS)


def gather(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(order), x.shape[1])
    _gather[_grid(out)](x, order, out, x.shape[1], len(order) // len(x), _COLUMNS)
    return out


def activate(sums: torch.Tensor) -> torch.Tensor:
    out = sums.new_empty(len(sums), sums.shape[1] // 2)
    _activate[_grid(out)](sums, out, out.shape[1], _COLUMNS)
    return out


def combine(results: torch.Tensor, weights: torch.Tensor, rows: torch.Tensor | None = None) -> torch.Tensor:
    out = results.new_empty(len(weights), results.shape[1])
    _combine[_grid(out)](
        results, rows, weights, out, out.shape[1], weights.shape[1], rows is not None, _COLUMNS
    )
    return out
