// Dense and grouped products with FP4 weights on `mma.sync`, for every target.
//
// The kernel computes the transpose: weights are the instruction's 16-row operand and tokens its 8 columns,
// so a few tokens cost little. A block splits K among teams of warps, and adds their sums in a fixed order.
#pragma once

#include "portable/mainloop.cuh"

namespace cutjit::portable {

template <class Config>
union Shared {
  typename Plan<Config>::Stage stages[Plan<Config>::kTeams][Plan<Config>::kStages];
  // The padding puts the tokens of a quad's four lanes 8 banks apart.
  float sums[Plan<Config>::kTeams][Config::kTileM][Config::kTileN + 4];
};

template <class Config, bool Aligned>
__global__ void __launch_bounds__(Plan<Config>::kThreads, Config::kBlocksPerSm)
    kernel(__grid_constant__ GroupList<Config::kGrouping> const calls) {
  using Plan = portable::Plan<Config>;
  using Mainloop = portable::Mainloop<Config, Aligned>;
  constexpr bool kIsGrouped = Config::kGrouping != Grouping::kNone;
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_memory);

  if constexpr (kIsGrouped) wait_for_previous_grid();
  Tile const tile = Plan::Tiling::locate(calls, blockIdx.x);
  if (Config::kGrouping == Grouping::kOffsets && !tile.call) return;
  Mainloop const mainloop(tile);
  if constexpr (!kIsGrouped && Config::kOverlap) {
    mainloop.prefetch(2);
    wait_for_previous_grid();
  }
  auto const first_slice = mainloop.load(Mainloop::team());
  allow_next_grid();

  // A thread finishes elements of one column of D.
  static_assert(Plan::kThreads % Config::kTileN == 0);
  int const column = threadIdx.x % Config::kTileN;
  bool const writes = tile.first_row + column < tile.call->problem.n;
  warp::OutputElement<typename Config::Output, typename Config::Epilogue> output(*tile.call, tile.batch);
  if (writes) output.load_column(tile.first_row + column, tile.first_row + column);

  typename Plan::Sums sums = {};
  mainloop.run(first_slice, shared.stages[Mainloop::team()], sums);

  __syncthreads();
#pragma unroll
  for (int i = 0; i < Plan::kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < Plan::kTokenTiles; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        int const token = 8 * j + threadIdx.x % 4 * 2 + e % 2;
        shared.sums[Mainloop::team()][token][Mainloop::first_row() + 16 * i + e / 2 * 8] = sums[i][j][e];
      }
    }
  }
  __syncthreads();

  int const tokens = writes ? min(tile.end_token - tile.first_token, Config::kTileM) : 0;
#pragma unroll 2
  for (int token = threadIdx.x / Config::kTileN; token < tokens; token += Plan::kThreads / Config::kTileN) {
    output.load_row(tile.first_token + token);
    float total = shared.sums[0][token][column];
#pragma unroll
    for (int team = 1; team < Plan::kTeams; ++team) total += shared.sums[team][token][column];
    output.store(total * Plan::Product::kFactor);
  }
}

template <class Config>
Error run(Problem const* problems, Arguments const* arguments, int count, void* workspace, void* stream) {
  using Weights = typename Config::Weights;
  static_assert(sizeof(Shared<Config>) == Config::kSmemBytes);
  int64_t blocks = 0;
  bool is_aligned = true;
  for (int i = 0; i < count; ++i) {
    if (Error error = warp::within_limits(problems[i])) return error;
    blocks += Plan<Config>::Tiling::blocks(problems[i]);
    is_aligned &= Weights::is_aligned(arguments[i].b, problems[i].b, problems[i].k);
  }
  if (blocks == 0) return nullptr;
  if (blocks > INT32_MAX) return "the product has 2^31 tiles or more; split it";

  GroupList<Config::kGrouping> calls;
  if (Error error = calls.assign(problems, arguments, count, workspace, stream)) return error;
  LaunchShape shape{dim3(blocks), Plan<Config>::kThreads, Config::kSmemBytes};
  shape.overlap = Config::kOverlap;
  if constexpr (Weights::kScalesPerPiece > 1) {
    if (!is_aligned) return launch<kernel<Config, false>>(shape, calls, stream);
  }
  return launch<kernel<Config, true>>(shape, calls, stream);
}

}  // namespace cutjit::portable
