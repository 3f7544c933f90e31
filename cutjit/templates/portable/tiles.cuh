// Which tile of which batch or group a block computes.
#pragma once

#include "common/group_list.cuh"

namespace cutjit::portable {

// Rows [first_token, end_token) of A, and the weight rows from `first_row` on. A block with nothing to do has
// no call.
struct Tile {
  Call const* call;
  int batch, first_token, end_token, first_row;
};

// Finds the group that holds tile `index`, and makes `index` relative to it. Returns `groups` if none does.
// Every warp scans for itself, 32 groups at a time, which needs no barrier.
template <class TilesOf>
__device__ __forceinline__ int find_group(int groups, TilesOf tiles_of, uint32_t& index) {
  int const lane = threadIdx.x % 32;
  for (int first = 0; first < groups; first += 32) {
    uint32_t const own = first + lane < groups ? tiles_of(first + lane) : 0;
    uint32_t end = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      uint32_t const before = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += before;
    }
    if (uint32_t const holders = __ballot_sync(~0u, index < end)) {
      int const holder = __ffs(holders) - 1;
      index -= __shfl_sync(~0u, end - own, holder);
      return first + holder;
    }
    index -= __shfl_sync(~0u, end, 31);
  }
  return groups;
}

template <int TileM, int TileN, Grouping Kind>
class Tiling {
 public:
  // How many blocks to launch. The host does not know the offsets, so it allows every group a ragged tile.
  static int64_t blocks(Problem const& problem) {
    int64_t const token_tiles = Kind == Grouping::kOffsets
                                    ? (problem.m + problem.batch * (TileM - 1)) / TileM
                                    : ceil_div<int64_t>(problem.m, TileM) * problem.batch;
    return token_tiles * ceil_div<int64_t>(problem.n, TileN);
  }

  // With groups this reads global memory.
  static __device__ __forceinline__ Tile locate(GroupList<Kind> const& calls, uint32_t index) {
    if constexpr (Kind == Grouping::kNone) {
      return in_batches(calls[0], index);
    } else if constexpr (Kind == Grouping::kList) {
      auto const tiles_of = [&](int group) {
        Problem const& problem = calls[group].problem;
        return tiles(problem.m, problem.n) * uint32_t(problem.batch);
      };
      return in_batches(calls[find_group(calls.count, tiles_of, index)], index);
    } else {
      Call const& call = calls[0];
      int const groups = call.problem.batch, m = call.problem.m;
      // The clamps keep offsets that are out of range or out of order from reaching outside the operands.
      auto const end_of = [&](int group) {
        return group < 0 ? 0 : min(max(call.arguments.offsets[group], 0), m);
      };
      auto const tiles_of = [&](int group) {
        return tiles(max(end_of(group) - end_of(group - 1), 0), call.problem.n);
      };
      int const group = find_group(groups, tiles_of, index);
      return group == groups ? Tile{} : in_rows(call, group, end_of(group - 1), end_of(group), index);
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
