// Dense and grouped products with FP4 weights on `mma.sync`, for every target.
//
// The kernel computes the transpose: weights are the instruction's 16-row operand and tokens its 8 columns,
// so a few tokens cost little. K is split among a block's teams of warps and a cluster's blocks, and their
// sums are added in a fixed order.
#pragma once

#include "portable/mainloop.cuh"
#include "portable/split_k.cuh"

namespace cutjit::portable {

template <class Config>
union Scratch {
  typename Plan<Config>::Stage stages[Plan<Config>::kTeams][Plan<Config>::kStages];
  // The padding puts the tokens of a quad's four lanes 8 banks apart.
  float sums[Plan<Config>::kTeams][Config::kTileM][Config::kTileN + 4];
};

template <class Config>
using Calls = GroupList<Config::kGrouping, typename Plan<Config>::Entry>;

template <class Config>
using InboxOf = Inbox<Config::kSplitK, Config::kTileM, Config::kTileN>;

// Turns the mma's layout into rows of D, in place of the staged tokens.
template <class Config>
__device__ __forceinline__ void publish(typename Plan<Config>::Sums const& sums, int team,
                                        Scratch<Config>& scratch) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Plan<Config>::kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < Plan<Config>::kTokenTiles; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        int const token = 8 * j + threadIdx.x % 4 * 2 + e % 2;
        scratch.sums[team][token][WeightReader<Config, true>::place(2 * i + e / 2)] = sums[i][j][e];
      }
    }
  }
  __syncthreads();
}

template <int Parts, int Tokens, int Pitch>
__device__ __forceinline__ float total_of(float const (&parts)[Parts][Tokens][Pitch], int token, int column) {
  float total = parts[0][token][column];
#pragma unroll
  for (int part = 1; part < Parts; ++part) total += parts[part][token][column];
  return total;
}

// Finishes `count` of the tokens in `parts`, whose token i is row `first_token + i * kSplitK` of D. `c` may
// be D, so no load can pass a store: several rows are loaded before any is stored.
template <class Config, class Output, int Parts, int Tokens, int Pitch>
__device__ __forceinline__ void finish(float const (&parts)[Parts][Tokens][Pitch], int first_token, int count,
                                       Output& output) {
  constexpr int kStep = Plan<Config>::kColumnThreads, kColumns = Plan<Config>::kColumns,
                kSums = Plan<Config>::kSums;
  constexpr int kTogether = Tokens < 8 * kStep ? ceil_div(Tokens, kStep) : 8;
#pragma unroll 1
  for (int first = threadIdx.x / kColumns; first < count; first += kTogether * kStep) {
    typename Output::Row rows[kTogether];
#pragma unroll
    for (int i = 0, token = first; i < kTogether; ++i, token += kStep) {
      if (token < count) rows[i] = output.load_row(first_token + token * Config::kSplitK);
    }
#pragma unroll
    for (int i = 0, token = first; i < kTogether; ++i, token += kStep) {
      if (token >= count) break;
      float sums[kSums];
#pragma unroll
      for (int part = 0; part < kSums; ++part)
        sums[part] =
            total_of(parts, token, threadIdx.x % kColumns * kSums + part) * Plan<Config>::Product::kFactor;
      output.store(rows[i], sums);
    }
  }
}

// Starts the first blocks' first weights on their way to the L2. Adjacent threads take adjacent rows.
template <class Config>
__device__ __forceinline__ void prefetch_weights(Tile const& tile) {
  using Plan = portable::Plan<Config>;
  using Epilogue = typename Config::Epilogue;
  constexpr int kRowThreads = Plan::kThreads / Config::kTileN;
  auto const& call = static_cast<CallOf<Epilogue> const&>(*tile.call);
  int const place = threadIdx.x % Config::kTileN, column = tile.first_column + place / Plan::kSums;
  if (column < call.problem.n && blockIdx.x < warp::kPrefetchBytes / (Config::kTileN * Config::kTileK / 2)) {
    WeightRow const own = weights_of<Epilogue>(call, column, place % Plan::kSums);
    typename Config::Weights const weights(own.operand, own.strides, call.problem.k, tile.batch);
    weights.prefetch(own.row, Config::kSplitK * Config::kTileK,
                     Plan::rank() * kRowThreads + threadIdx.x / Config::kTileN,
                     Config::kSplitK * kRowThreads);
  }
}

template <class Config, bool Aligned>
__global__ void __launch_bounds__(Plan<Config>::kThreads, Config::kBlocksPerSm)
    kernel(__grid_constant__ Calls<Config> const calls) {
  using Plan = portable::Plan<Config>;
  using Epilogue = typename Config::Epilogue;
  using Mainloop = portable::Mainloop<Config, Aligned>;
  constexpr bool kIsGrouped = Config::kGrouping != Grouping::kNone;
  extern __shared__ uint4 shared_memory[];
  auto& scratch = *reinterpret_cast<Scratch<Config>*>(shared_memory);

  if constexpr (Plan::kHasIds && Config::kOverlap) {
    // The ids may be unfinished, and then this only prefetches in vain.
    Tile const guess = Plan::Tiling::locate(calls, blockIdx.x / Config::kSplitK);
    if (guess.call) prefetch_weights<Config>(guess);
  }
  if constexpr (kIsGrouped) wait_for_previous_grid();
  Tile const tile = Plan::Tiling::locate(calls, blockIdx.x / Config::kSplitK);
  if ((Config::kGrouping == Grouping::kOffsets || Plan::kHasIds) && !tile.call) return;
  if constexpr (Config::kSplitK > 1) InboxOf<Config>::announce();
  auto const& call = static_cast<CallOf<Epilogue> const&>(*tile.call);
  Mainloop const mainloop(tile);

  // A thread sends the sums of one of the tile's weight rows.
  static_assert(Plan::kThreads % Config::kTileN == 0);
  constexpr int kRowThreads = Plan::kThreads / Config::kTileN;
  int const place = threadIdx.x % Config::kTileN, place_column = tile.first_column + place / Plan::kSums;
  bool const has_place = place_column < call.problem.n;

  if constexpr (!kIsGrouped && Config::kOverlap) {
    prefetch_weights<Config>(tile);
    wait_for_previous_grid();
  }
  auto const first_slice = mainloop.load(mainloop.first_slice());
  allow_next_grid();
  warp::OutputColumn<typename Config::Output, Epilogue, typename Plan::Parts> output(
      call, tile.batch, tile.first_column + threadIdx.x % Plan::kColumns);
  if (output.takes_part()) output.load();

  typename Plan::Sums sums = {};
  mainloop.run(first_slice, scratch.stages[mainloop.team()], sums);
  publish<Config>(sums, mainloop.team(), scratch);

  int const tile_tokens = min(tile.end_token - tile.first_token, Config::kTileM);
  int const tokens = output.takes_part() ? tile_tokens : 0;
  if constexpr (Config::kSplitK == 1) {
    finish<Config>(scratch.sums, tile.first_token, tokens, output);
  } else {
    auto& inbox = *reinterpret_cast<InboxOf<Config>*>(&scratch + 1);
    inbox.wait_for_all();
    for (int token = threadIdx.x / Config::kTileN; has_place && token < tile_tokens; token += kRowThreads) {
      inbox.send(Plan::rank(), token, place, total_of(scratch.sums, token, place));
    }
    inbox.deliver();
    finish<Config>(inbox.sums, tile.first_token + Plan::rank(),
                   ceil_div(tokens - Plan::rank(), Config::kSplitK), output);
  }
  output.store_column_terms(Plan::Parts::of_band(tile.first_token) + Plan::rank() * Plan::kColumnThreads +
                            threadIdx.x / Plan::kColumns);
}

// The workspace holds the reductions' partial results, and then the list of groups.
template <class Config>
size_t workspace_bytes(Problem const* problems, int count) {
  return Plan<Config>::Reductions::bytes(problems, count) + Calls<Config>::workspace_bytes(count);
}

template <class Config>
Error multiply(Problem const* problems, void const* arguments, int count, void* workspace, void* stream) {
  using Epilogue = typename Config::Epilogue;
  using Weights = typename Config::Weights;
  using Reductions = typename Plan<Config>::Reductions;
  static_assert(sizeof(Scratch<Config>) + (Config::kSplitK > 1 ? sizeof(InboxOf<Config>) : 0) ==
                Config::kSmemBytes);
  int64_t blocks = 0;
  for (int i = 0; i < count; ++i) blocks += Plan<Config>::Tiling::blocks(problems[i]) * Config::kSplitK;
  if (blocks == 0) return nullptr;
  if (blocks > INT32_MAX) return "the product has 2^31 tiles or more; split it";

  Calls<Config> calls;
  Reductions reductions(workspace);
  bool is_aligned = true;
  void* const table = static_cast<char*>(workspace) + Reductions::bytes(problems, count);
  Error const error = calls.fill(count, table, stream, [&](int i, auto& call) -> Error {
    static_cast<CallOf<Epilogue>&>(call) = reductions.redirected(problems, arguments, i);
    if constexpr (Plan<Config>::kIsRouted) call.routing = routing_of<Epilogue>(arguments);
    for (int part = 0; part < kSumsOf<Epilogue>; ++part) {
      WeightRow const own = weights_of<Epilogue>(call, 0, part);
      Problem as_plain = call.problem;
      as_plain.n *= kSumsOf<Epilogue>, as_plain.b = own.strides;
      if (Error error = warp::within_limits(as_plain)) return error;
      is_aligned &= Weights::is_aligned(own.operand, own.strides, call.problem.k);
    }
    return nullptr;
  });
  if (error) return error;
  LaunchShape shape{dim3(blocks), Plan<Config>::kThreads, Config::kSmemBytes};
  shape.cluster = Config::kSplitK;
  shape.overlap = Config::kOverlap;
  if constexpr (Weights::kScalesPerPiece > 1) {
    if (!is_aligned) return launch<kernel<Config, false>>(shape, calls, stream);
  }
  return launch<kernel<Config, true>>(shape, calls, stream);
}

template <class Config>
Error run(Problem const* problems, void const* arguments, int count, void* workspace, void* stream) {
  if (Error error = multiply<Config>(problems, arguments, count, workspace, stream)) return error;
  return typename Plan<Config>::Reductions(workspace).finish(problems, arguments, count, stream);
}

}  // namespace cutjit::portable
