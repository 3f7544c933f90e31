// How a tile is shared among warps and lanes.
//
// Of each 8 columns of the MMA, a lane holds two. B's rows are loaded in an order that makes a lane's eight
// of 32 such columns a run of adjacent ones in D, which it can store straight from its registers. With
// gating, they are the gate and up of a run of four.
#pragma once

#include "common/reductions.cuh"
#include "portable/tiles.cuh"

namespace cutjit::sm80_dense {

using portable::Tile;

template <class Config>
struct Plan {
  using Epilogue = typename Config::Epilogue;
  using Call = CallOf<Epilogue>;

  static constexpr int kWarpsM = Config::kTileM / Config::kWarpM;
  static constexpr int kThreads = 32 * kWarpsM * (Config::kTileN / Config::kWarpN);
  static constexpr int kSums = kSumsOf<Epilogue>;
  static constexpr int kLaneRows = Config::kWarpM / 8, kLaneRuns = Config::kWarpN / 32;
  static constexpr int kRunColumns = 8 / kSums;
  static constexpr int kLaneSums = kLaneRows * kLaneRuns * 8;

  using Tiling = portable::Tiling<Config::kTileM, Config::kTileN / kSums, Config::kGrouping>;
  using Parts = epilogue::Parts<4 * kRunColumns, Config::kWarpM, 1, Config::kGrouping>;
  using Reductions = epilogue::Reductions<Epilogue, Parts, Config::kOverlap>;

  // Among a lane's accumulators, sum `i` of a run. The lane's rows are 8 apart.
  static __device__ constexpr int accumulator(int row, int run, int i) {
    return ((4 * run + i / 2) * (kLaneRows / 2) + row / 2) * 4 + row % 2 * 2 + i % 2;
  }

  // The weights that the MMA has at one of the tile's columns. Past the end, they repeat the last.
  static __device__ __forceinline__ WeightRow weights_at(Call const& call, Tile const& tile, uint32_t place) {
    int const sum = place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2;
    int const column = min(tile.first_column + sum / kSums, int(call.problem.n) - 1);
    return weights_of<Epilogue>(call, column, place % kSums);
  }

  // Where the warp starts in the tile.
  static __device__ __forceinline__ int warp_row() { return threadIdx.x / 32 % kWarpsM * Config::kWarpM; }
  static __device__ __forceinline__ int warp_place() { return threadIdx.x / 32 / kWarpsM * Config::kWarpN; }
};

}  // namespace cutjit::sm80_dense
