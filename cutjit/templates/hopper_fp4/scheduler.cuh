// Numbers the output's tiles, and tells each warp which tile a number stands for.
#pragma once

#include "common/group_list.cuh"
#include "hopper_fp4/stored.cuh"

namespace cutjit::hopper {

struct Tile {
  int group;           // Which of a list's calls.
  int batch;           // Or, with offsets, the group.
  int row, row_end;    // The tile's first row of A and D, and the end of its problem's or group's rows.
  int column;          // Its first row of B, which is its first column of D.
  int k_begin, k_end;  // This block's share of the K tiles.
};

// Every warp keeps a scheduler of its own and calls it with all lanes, so that roles share no state.
template <class Traits>
class Scheduler {
  static constexpr Grouping kGrouping = Traits::kGrouping;
  static constexpr int kTileM = Traits::kTileM, kTileN = Traits::kTileN, kSplitK = Traits::kSplitK;
  // Tiles run down bands of this many tile rows, so that a wave's operands fit in L2.
  static constexpr uint32_t kBandTiles = 8;

 public:
  using Calls = GroupList<kGrouping, typename Traits::Entry>;

  // Exact, except with offsets, which the host cannot see: each group may then end in a ragged tile.
  static int64_t most_tiles(Problem const* problems, int count) {
    int64_t tiles = 0;
    for (Problem const* p = problems; p != problems + count; ++p) {
      int64_t const ragged = p->batch < p->m ? p->batch : p->m;
      int64_t const tile_rows = kGrouping == Grouping::kOffsets ? ragged + (p->m - ragged) / kTileM
                                                                : ceil_div<int64_t>(p->m, kTileM) * p->batch;
      tiles += tile_rows * ceil_div<int64_t>(p->n, kTileN);
    }
    return tiles;
  }

  __device__ __forceinline__ explicit Scheduler(Calls const& calls) : calls_(calls) {}

  // Finds the first tile, and waits for the previous grid. Without groups the tile follows from the
  // parameters alone: then it is found, and `meanwhile` is called, before the wait.
  template <class Meanwhile>
  __device__ __forceinline__ bool first(Tile& tile, Meanwhile meanwhile) {
    if constexpr (kGrouping != Grouping::kNone) wait_for_previous_grid();
    bool const found = next(tile);
    if constexpr (kGrouping == Grouping::kNone) {
      if (found) meanwhile();
      wait_for_previous_grid();
    }
    return found;
  }
  __device__ __forceinline__ bool first(Tile& tile) {
    return first(tile, [] {});
  }

  // A cluster that splits K takes one tile, as its reduction overwrites the pipeline's stages.
  __device__ __forceinline__ bool next(Tile& tile) {
    if (kSplitK > 1 && index_ != blockIdx.x / kSplitK) return false;
    uint32_t const index = index_;
    index_ += gridDim.x / kSplitK;
    if constexpr (kGrouping == Grouping::kNone) {
      Span const span = span_of(0);
      return index < span.tiles && place(0, span, index, tile);
    } else {
      return search(index, tile);
    }
  }

 private:
  struct Span {
    int row, row_end;
    uint32_t tiles;
  };

  // Offsets are clamped, so that no values of theirs lead outside the operands.
  __device__ __forceinline__ Span span_of(int group) const {
    Call const& call = calls_[group];
    int row = 0, row_end = call.problem.m;
    uint32_t batches = call.problem.batch;
    if constexpr (kGrouping == Grouping::kOffsets) {
      if (group > 0) row = min(max(call.arguments.offsets[group - 1], 0), row_end);
      row_end = max(min(call.arguments.offsets[group], row_end), row);
      batches = 1;
    }
    return {row, row_end, ceil_div<uint32_t>(row_end - row, kTileM) * tile_columns(call) * batches};
  }

  static __device__ __forceinline__ uint32_t tile_columns(Call const& call) {
    return ceil_div<uint32_t>(call.problem.n, kTileN);
  }

  // The lanes sum up 32 groups at a time. Indices only grow, so groups that were passed stay passed.
  __device__ __forceinline__ bool search(uint32_t index, Tile& tile) {
    constexpr uint32_t kAll = ~0u;
    int const lane = threadIdx.x % kWarpThreads;
    int const groups = kGrouping == Grouping::kList ? calls_.count : int(calls_[0].problem.batch);
    for (; first_group_ < groups; first_group_ += kWarpThreads) {
      Span const mine = first_group_ + lane < groups ? span_of(first_group_ + lane) : Span{};
      uint32_t end = mine.tiles;
#pragma unroll
      for (int step = 1; step < kWarpThreads; step *= 2) {
        uint32_t const earlier = __shfl_up_sync(kAll, end, step);
        if (lane >= step) end += earlier;
      }
      end += tiles_passed_;
      if (uint32_t const beyond = __ballot_sync(kAll, index < end)) {
        int const owner = __ffs(beyond) - 1;
        Span const span{__shfl_sync(kAll, mine.row, owner), __shfl_sync(kAll, mine.row_end, owner)};
        return place(first_group_ + owner, span, index - __shfl_sync(kAll, end - mine.tiles, owner), tile);
      }
      tiles_passed_ = __shfl_sync(kAll, end, kWarpThreads - 1);
    }
    return false;
  }

  __device__ __forceinline__ bool place(int group, Span span, uint32_t index, Tile& tile) const {
    Call const& call = calls_[group];
    uint32_t const rows = ceil_div<uint32_t>(span.row_end - span.row, kTileM), columns = tile_columns(call);
    tile.group = kGrouping == Grouping::kList ? group : 0;
    tile.batch = kGrouping == Grouping::kOffsets ? group : 0;
    // Divisions are slow enough to show in a short kernel's time, and one row of tiles needs none.
    if (kGrouping != Grouping::kOffsets && call.problem.batch > 1) {
      tile.batch = index / (rows * columns);
      index %= rows * columns;
    }
    uint32_t row = 0, column = index;
    if (rows > 1) {
      uint32_t const band = index / kBandTiles / columns * kBandTiles, height = min(kBandTiles, rows - band);
      index -= band * columns;
      row = band + index % height;
      column = index / height;
    }
    tile.row = span.row + row * kTileM;
    tile.row_end = span.row_end;
    tile.column = column * kTileN;

    uint32_t const k_tiles = ceil_div<uint32_t>(call.problem.k, kTileK), rank = blockIdx.x % kSplitK;
    tile.k_begin = k_tiles * rank / kSplitK;
    tile.k_end = k_tiles * (rank + 1) / kSplitK;
    return true;
  }

  Calls const& calls_;
  uint32_t index_ = blockIdx.x / kSplitK;
  int first_group_ = 0;
  uint32_t tiles_passed_ = 0;
};

}  // namespace cutjit::hopper
