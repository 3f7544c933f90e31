// Decides which tiles a block computes, and which part of their K.
#pragma once

#include "hopper/tiling.cuh"

namespace cutjit::hopper {

// Blocks take tiles in turn. A cluster that splits K takes just one, as its inbox is used only once.
template <class Traits>
class TilesInTurn {
  using Tiling = hopper::Tiling<Traits>;
  using Calls = typename Tiling::Calls;
  static constexpr int kSplitK = Traits::kSplitK;

  struct InTiles {
    using Length = uint32_t;
    bool narrow = false;
    __device__ __forceinline__ Length length(Tiling const& tiling) const { return tiling.tiles(narrow); }
  };
  struct InRows {
    using Length = uint32_t;
    static __device__ __forceinline__ Length length(Tiling const& tiling) { return tiling.rows(); }
  };

 public:
  __device__ __forceinline__ explicit TilesInTurn(Calls const& calls) {
    if constexpr (Traits::kCanNarrow) line_.measure.narrow = is_narrow_quicker(calls);
  }

  __device__ __forceinline__ bool next(Calls const& calls, Tile& tile) {
    if (kSplitK > 1 && index_ != blockIdx.x / kSplitK) return false;
    uint32_t index = index_;
    index_ += clusters();
    int const group = line_.find(calls, index);
    if (group < 0) return false;
    Tiling const tiling(calls, group);
    tiling.place(index, tile, line_.measure.narrow);
    uint32_t const rank = blockIdx.x % kSplitK;
    tile.k_begin = tiling.k_tiles() * rank / kSplitK;
    tile.k_end = tiling.k_tiles() * (rank + 1) / kSplitK;
    return true;
  }

 private:
  static __device__ __forceinline__ uint32_t clusters() { return gridDim.x / kSplitK; }

  // How well tiles fill their last wave depends on each group's rows, which selection does not see. On an
  // H100 a wave of tiles with two consumer warpgroups takes 0.7 of the time of one with three.
  static __device__ __forceinline__ bool is_narrow_quicker(Calls const& calls) {
    constexpr bool kHasOneN = Traits::kGrouping == Grouping::kOffsets;
    uint32_t const rows = kHasOneN ? GroupLine<Traits, InRows>{}.length(calls) : 0;
    auto const waves = [&](bool narrow) {
      GroupLine<Traits, InTiles> line;
      line.measure.narrow = narrow;
      uint32_t const tiles =
          kHasOneN ? rows * Tiling::columns(calls[0].problem.n, narrow) : line.length(calls);
      return uint64_t{ceil_div(tiles, clusters())};
    };
    return 7 * waves(true) < 10 * waves(false);
  }

  GroupLine<Traits, InTiles> line_;
  uint32_t index_ = blockIdx.x / kSplitK;
};

// Stretches are numbered from the last block down, so that a block waits only for blocks that were started
// before it.
__device__ __forceinline__ int own_stretch() { return gridDim.x - 1 - blockIdx.x; }

// Stream-K: the steps of all tiles are laid end to end, and each block takes an equal stretch of that line. A
// tile has a step for its epilogue, then one for each K tile. A step belongs to the stretch in which it
// starts.
//
// The block with a tile's first step finishes it, as the last thing that it does. The blocks with the other
// steps begin with those, and hand their sums over before they wait for anything.
template <class Traits>
class StreamK {
  using Tiling = hopper::Tiling<Traits>;
  using Calls = typename Tiling::Calls;

  // Groups differ in the height of their tiles. On an H100, decoding takes as long as 96 more rows would.
  static constexpr bool kIsWeighted = Traits::kGrouping != Grouping::kNone && Traits::Mmas::kHasChoice;
  static __device__ constexpr uint32_t step_length(int height) {
    return kIsWeighted ? (height + 96) / 16 : 1;
  }
  // A shorter stretch would spend more on its handover than it saves.
  static constexpr int kLeastSteps = 4;

  struct InSteps {
    using Length = uint64_t;
    static __device__ __forceinline__ uint32_t tile_length(Tiling const& tiling) {
      return (1 + tiling.k_tiles()) * step_length(tiling.height());
    }
    static __device__ __forceinline__ Length length(Tiling const& tiling) {
      return Length(tiling.tiles()) * tile_length(tiling);
    }
  };

 public:
  __device__ __forceinline__ explicit StreamK(Calls const& calls) {
    share_ = max(ceil_div<uint64_t>(line_.length(calls), gridDim.x),
                 uint64_t{kLeastSteps * step_length(Traits::kTileM)});
    position_ = own_stretch() * share_;
  }

  __device__ __forceinline__ bool next(Calls const& calls, Tile& tile) {
    uint64_t const end = (own_stretch() + 1) * share_;
    while (position_ < end) {
      uint64_t in_group = position_;
      int const group = line_.find(calls, in_group);
      if (group < 0) break;
      Tiling const tiling(calls, group);
      uint32_t const length = InSteps::tile_length(tiling), step = step_length(tiling.height());
      uint32_t const index = in_group / length, from = uint32_t(in_group) - index * length;
      uint32_t const to = min(from + (end - position_), uint64_t{length});
      position_ += to - from;

      int const first_step = ceil_div(from, step), end_step = ceil_div(to, step);
      if (first_step == end_step) continue;
      tiling.place(index, tile);
      tile.k_begin = max(first_step - 1, 0);
      tile.k_end = end_step - 1;
      tile.hands_over = first_step > 0;
      uint32_t const last_start = length - step;
      tile.helpers = last_start < to ? 0 : 1 + (last_start - to) / uint32_t(min(share_, uint64_t{length}));
      return true;
    }
    return false;
  }

 private:
  GroupLine<Traits, InSteps> line_;
  uint64_t share_, position_;
};

// Each of the loader's warps keeps one, and calls it with all lanes.
template <class Traits>
using Scheduler = std::conditional_t<Traits::kStreamK, StreamK<Traits>, TilesInTurn<Traits>>;

}  // namespace cutjit::hopper
