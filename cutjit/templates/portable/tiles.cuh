// Which tile of which batch or group a block computes.
#pragma once

#include "common/group_list.cuh"
#include "common/groups.cuh"
#include "common/routing.cuh"

namespace cutjit::portable {

// Rows [first_token, end_token) of A, and the columns of D from `first_column` on. A block with nothing to do
// has no call.
struct Tile {
  Call const* call;
  int batch, first_token, end_token, first_column;
};

template <int TileM, int TileN, Grouping Kind>
class Tiling {
 public:
  // How many blocks to launch. The host does not know the offsets, so it allows every group a ragged tile.
  static int64_t blocks(Problem const& problem) {
    int64_t const ragged = problem.batch < problem.m ? problem.batch : problem.m;
    int64_t const token_tiles = Kind == Grouping::kIds ? problem.m
                                : Kind == Grouping::kOffsets
                                    ? ragged + (problem.m - ragged) / TileM
                                    : ceil_div<int64_t>(problem.m, TileM) * problem.batch;
    return token_tiles * ceil_div<int64_t>(problem.n, TileN);
  }

  // With groups this reads global memory.
  template <class Calls>
  static __device__ __forceinline__ Tile locate(Calls const& calls, uint32_t index) {
    if constexpr (Kind == Grouping::kNone) {
      return in_batches(calls[0], index);
    } else if constexpr (Kind == Grouping::kList) {
      auto const tiles_of = [&](int group) {
        Problem const& problem = calls[group].problem;
        return tiles(problem.m, problem.n) * uint32_t(problem.batch);
      };
      return in_batches(calls[GroupSearch<uint32_t>{}.find(calls.count, tiles_of, index)], index);
    } else if constexpr (Kind == Grouping::kIds) {
      // A tile has one row. Rows come first, so that those of one group share its weights in the L2.
      auto const& call = calls[0];
      int const row = index % uint32_t(call.problem.m), column = index / uint32_t(call.problem.m) * TileN;
      int const group = group_of_id(call.routing, index_at(call.routing.ids, row), call.problem.batch);
      return {group == kNoGroup ? nullptr : &call, group, row, row + 1, column};
    } else {
      Call const& call = calls[0];
      auto const tiles_of = [&](int group) {
        GroupRows const rows = rows_of_group(call, group);
        return tiles(rows.end - rows.first, call.problem.n);
      };
      int const group = GroupSearch<uint32_t>{}.find(call.problem.batch, tiles_of, index);
      if (group < 0) return {};
      GroupRows const rows = rows_of_group(call, group);
      return in_rows(call, group, rows.first, rows.end, index);
    }
  }

 private:
  static __device__ __forceinline__ uint32_t tiles(uint32_t m, uint32_t n) {
    return ceil_div<uint32_t>(m, TileM) * ceil_div<uint32_t>(n, TileN);
  }

  static __device__ __forceinline__ Tile in_batches(Call const& call, uint32_t index) {
    uint32_t const per_batch = tiles(call.problem.m, call.problem.n);
    return in_rows(call, index / per_batch, 0, call.problem.m, index % per_batch);
  }

  // Tiles go down a band of tokens first, so that blocks that run together share both operands in L2.
  static __device__ __forceinline__ Tile in_rows(Call const& call, int batch, int first, int end,
                                                 uint32_t index) {
    constexpr uint32_t kBandTiles = 16;
    uint32_t const per_band = kBandTiles * ceil_div<uint32_t>(call.problem.n, TileN);
    uint32_t const band = index / per_band, in_band = index % per_band;
    uint32_t const height = min(ceil_div<uint32_t>(end - first, TileM) - band * kBandTiles, kBandTiles);
    int const token_tile = band * kBandTiles + in_band % height;
    return {&call, batch, first + token_tile * TileM, end, int(in_band / height * TileN)};
  }
};

}  // namespace cutjit::portable
