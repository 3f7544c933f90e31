// Cuts the output into tiles and numbers them, within a problem and across groups.
#pragma once

#include "common/group_list.cuh"
#include "common/groups.cuh"
#include "hopper/stored.cuh"

namespace cutjit::hopper {

// The widths of a kernel's wgmmas, the narrowest first. The last is that of the config's tile.
template <int... Widths>
struct Instructions {
  static constexpr int kCount = sizeof...(Widths), kWidths[kCount] = {Widths...};
  static constexpr bool kHasChoice = kCount > 1;

  // Of the narrowest instruction that covers the rows.
  static __device__ __forceinline__ int index_for(int rows) { return ((Widths < rows) + ...); }

  // The narrowest width with which so many tiles cover the rows.
  static __device__ __forceinline__ int fitted_width(uint32_t rows, uint32_t tiles) {
    uint32_t width = 0;
    ((width = width && width * tiles >= rows ? width : Widths), ...);
    return width;
  }
};

struct Tile {
  int group;           // Which of a list's calls.
  int batch;           // Or, with offsets, the group.
  int row, row_end;    // Its rows of A and D.
  int column;          // Its first column of D.
  int k_begin, k_end;  // This block's share of the K tiles.
  bool is_narrow;      // Whether the launch does without the last consumer warpgroup.
  bool hands_over;     // With stream-K, whether another block finishes the tile.
  int helpers;         // If not, how many blocks hand their sums to this one.
};

// How a problem's rows are cut. Only the last tile may be lower.
struct RowCut {
  int tiles, height;
};

// The tiles of one problem or group. Its rows are shared evenly among as few tiles as hold them: 160 rows
// take less time as 80 + 80 than as 128 + 32, since a narrow tile has as many weights to decode.
template <class Traits>
class Tiling {
  static constexpr Grouping kGrouping = Traits::kGrouping;
  static constexpr int kTileM = Traits::kTileM, kTileN = Traits::kTileN / Traits::kSums;
  // Tiles run down bands of this many tile rows, so that a wave's operands fit in L2.
  static constexpr uint32_t kBandTiles = Traits::A::kBytes > 40 * 1024 ? 4 : 8;

 public:
  using Calls = GroupList<kGrouping, typename Traits::Entry>;

  static constexpr int kNarrowN = kTileN - 64 / Traits::kSums * Traits::kCanNarrow;

  // Without offsets the host cuts the rows. A lone problem takes more tiles than it must if those fill the
  // waves better, unless its clusters are too large to fill the SMs. The cost model makes the same choice.
  static RowCut cut(Problem const& problem) {
    constexpr bool kHasChoice = kGrouping == Grouping::kNone && !Traits::kStreamK && Traits::kSplitK <= 2;
    int64_t const across = columns(problem.n, false) * problem.batch;
    int64_t const wave = std::max<int64_t>(problem.sm_count * Traits::kBlocksPerSm / Traits::kSplitK, 1);
    RowCut best{};
    int64_t least = INT64_MAX;
    for (int const height : Traits::Mmas::kWidths) {
      int const tiles = ceil_div<int64_t>(problem.m, height);
      int64_t const time = kHasChoice ? ceil_div(tiles * across, wave) * tile_time(height) : tiles;
      if (time < least) least = time, best = {tiles, height};
    }
    return best;
  }

  // Exact, except with offsets, which the host cannot see: each group may then end in a ragged tile.
  static int64_t most_tiles(Problem const* problems, int count) {
    int64_t tiles = 0;
    for (Problem const* p = problems; p != problems + count; ++p) {
      int64_t const ragged = p->batch < p->m ? p->batch : p->m;
      int64_t const tile_rows =
          kGrouping == Grouping::kOffsets ? ragged + (p->m - ragged) / kTileM : cut(*p).tiles * p->batch;
      tiles += tile_rows * columns(p->n, Traits::kCanNarrow);
    }
    return tiles;
  }

  static __device__ __forceinline__ int groups(Calls const& calls) {
    if constexpr (kGrouping == Grouping::kList) return calls.count;
    return kGrouping == Grouping::kOffsets ? calls[0].problem.batch : 1;
  }

  __device__ __forceinline__ Tiling(Calls const& calls, int group)
      : call_(calls[group]), group_(group), row_end_(call_.problem.m) {
    if constexpr (kGrouping == Grouping::kOffsets) {
      GroupRows const rows = rows_of_group(call_, group);
      row_ = rows.first, row_end_ = rows.end;
    }
  }

  static __host__ __device__ __forceinline__ uint32_t columns(uint32_t n, bool narrow) {
    return narrow ? ceil_div<uint32_t>(n, kNarrowN) : ceil_div<uint32_t>(n, kTileN);
  }

  __device__ __forceinline__ uint32_t rows() const {
    return kGrouping == Grouping::kOffsets ? ceil_div<uint32_t>(row_end_ - row_, kTileM) : call_.cut.tiles;
  }
  __device__ __forceinline__ uint32_t tiles(bool narrow = false) const {
    return rows() * columns(call_.problem.n, narrow) * batches();
  }
  __device__ __forceinline__ uint32_t k_tiles() const { return ceil_div<uint32_t>(call_.problem.k, kTileK); }
  __device__ __forceinline__ int height() const {
    return kGrouping == Grouping::kOffsets ? Traits::Mmas::fitted_width(row_end_ - row_, rows())
                                           : call_.cut.height;
  }

  // Sets all of `tile` but its share of K.
  __device__ __forceinline__ void place(uint32_t index, Tile& tile, bool narrow = false) const {
    uint32_t const across = columns(call_.problem.n, narrow);
    tile.group = kGrouping == Grouping::kList ? group_ : 0;
    tile.batch = kGrouping == Grouping::kOffsets ? group_ : 0;
    // Divisions are slow enough to show in a short kernel's time, and one row of tiles needs none.
    if (batches() > 1) {
      tile.batch = index / (rows() * across);
      index %= rows() * across;
    }
    uint32_t row = 0, column = index;
    if (rows() > 1) {
      uint32_t const band = index / kBandTiles / across * kBandTiles;
      uint32_t const band_rows = min(kBandTiles, rows() - band);
      index -= band * across;
      row = band + index % band_rows;
      column = index / band_rows;
    }
    tile.row = row_ + row * height();
    tile.row_end = min(tile.row + height(), row_end_);
    tile.column = column * (narrow ? kNarrowN : kTileN);
    tile.is_narrow = narrow;
  }

 private:
  // On an H100, decoding bounds a tile of up to 128 rows, and the tensor cores a taller one.
  static int tile_time(int height) { return std::max(5 * (height + 96), 7 * (height + 32)); }

  __device__ __forceinline__ uint32_t batches() const {
    return kGrouping == Grouping::kOffsets ? 1 : call_.problem.batch;
  }

  typename Traits::Entry const& call_;
  int group_, row_ = 0, row_end_;
};

// The groups laid end to end, each as long as the measure says of its tiling.
template <class Traits, class Measure, Grouping = Traits::kGrouping>
class GroupLine {
  using Tiling = hopper::Tiling<Traits>;
  using Calls = typename Tiling::Calls;
  using Length = typename Measure::Length;

 public:
  Measure measure;

  __device__ __forceinline__ Length length(Calls const& calls) const {
    return search_.total(Tiling::groups(calls),
                         [&](int group) { return measure.length(Tiling(calls, group)); });
  }

  __device__ __forceinline__ int find(Calls const& calls, Length& position) {
    return search_.find(
        Tiling::groups(calls), [&](int group) { return measure.length(Tiling(calls, group)); }, position);
  }

 private:
  GroupSearch<Length> search_;
};

template <class Traits, class Measure>
struct GroupLine<Traits, Measure, Grouping::kNone> {
  using Calls = typename Tiling<Traits>::Calls;
  using Length = typename Measure::Length;

  Measure measure;

  __device__ __forceinline__ Length length(Calls const& calls) const { return measure.length({calls, 0}); }
  __device__ __forceinline__ int find(Calls const& calls, Length position) const {
    return position < length(calls) ? 0 : -1;
  }
};

}  // namespace cutjit::hopper
