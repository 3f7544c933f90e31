// Dense, batched and grouped products on CUTLASS's multistage mainloop, for sm_80 and later.
//
// With split K, blocks leave their sums in the workspace, and a second kernel adds them in a fixed order and
// applies the epilogue. So no block waits for another.
#pragma once

#include "sm80_dense/mainloop.cuh"
#include "sm80_dense/output.cuh"

namespace cutjit::sm80_dense {

template <class Config>
struct Job {
  GroupList<Config::kGrouping, typename Plan<Config>::Call> calls;
  float4* partial_sums;

  // Without a list, the compiler then knows that it is among the kernel's parameters.
  __device__ __forceinline__ auto const& call_of(Tile const& tile) const {
    return Config::kGrouping == Grouping::kList ? static_cast<typename Plan<Config>::Call const&>(*tile.call)
                                                : calls[0];
  }

  // A thread's are a block's worth of threads apart.
  __device__ __forceinline__ float4* sums_of(uint32_t block) const {
    return partial_sums + size_t{block} * (Config::kTileM * Config::kTileN / 4) + threadIdx.x;
  }
};

template <class Config, class Sums>
__device__ __forceinline__ void finish(typename Plan<Config>::Call const& call, Tile const& tile,
                                       Sums const& sums) {
#pragma unroll
  for (int run = 0; run < Plan<Config>::kLaneRuns; ++run) OutputRun<Config>(call, tile, run).finish(sums);
}

template <class Config>
__global__ void __launch_bounds__(Plan<Config>::kThreads, Config::kBlocksPerSm)
    kernel(__grid_constant__ Job<Config> const job) {
  using Plan = sm80_dense::Plan<Config>;
  using Mainloop = sm80_dense::Mainloop<Config>;
  extern __shared__ uint4 shared_memory[];
  wait_for_previous_grid();
  allow_next_grid();
  Tile const tile = Plan::Tiling::locate(job.calls, blockIdx.x / Config::kSplitK);
  if (Config::kGrouping == Grouping::kOffsets && !tile.call) return;
  auto const& call = job.call_of(tile);

  uint32_t const stages = ceil_div<uint32_t>(call.problem.k, Config::kTileK);
  uint32_t const part = blockIdx.x % Config::kSplitK;
  int const first = stages * part / Config::kSplitK, end = stages * (part + 1) / Config::kSplitK;
  typename Mainloop::Sums sums;
  sums.clear();
  if (first < end)
    Mainloop(*reinterpret_cast<typename Mainloop::Storage*>(shared_memory)).run(call, tile, first, end, sums);

  if constexpr (Config::kSplitK == 1) {
    finish<Config>(call, tile, sums);
  } else {
#pragma unroll
    for (int i = 0; i < Plan::kLaneSums; i += 4)
      job.sums_of(blockIdx.x)[i / 4 * Plan::kThreads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

template <class Config>
__global__ void __launch_bounds__(Plan<Config>::kThreads) add_parts(__grid_constant__ Job<Config> const job) {
  using Plan = sm80_dense::Plan<Config>;
  constexpr int kPartsAtOnce = ceil_div(64, Plan::kLaneSums);
  wait_for_previous_grid();
  allow_next_grid();
  Tile const tile = Plan::Tiling::locate(job.calls, blockIdx.x);
  if (Config::kGrouping == Grouping::kOffsets && !tile.call) return;
  float sums[Plan::kLaneSums] = {};
#pragma unroll kPartsAtOnce
  for (int part = 0; part < Config::kSplitK; ++part) {
#pragma unroll
    for (int i = 0; i < Plan::kLaneSums; i += 4) {
      float4 const own = job.sums_of(blockIdx.x * Config::kSplitK + part)[i / 4 * Plan::kThreads];
      sums[i] += own.x, sums[i + 1] += own.y, sums[i + 2] += own.z, sums[i + 3] += own.w;
    }
  }
  finish<Config>(job.call_of(tile), tile, sums);
}

// The workspace holds the reductions' partial results, the sums of a split K, and the list of groups.
template <class Config>
struct Workspace {
  int64_t tiles = 0;
  size_t sums_offset, list_offset, bytes;

  Workspace(Problem const* problems, int count) {
    for (int i = 0; i < count; ++i) tiles += Plan<Config>::Tiling::blocks(problems[i]);
    size_t const parts = Config::kSplitK > 1 ? tiles * Config::kSplitK : 0;
    sums_offset = Plan<Config>::Reductions::bytes(problems, count);
    list_offset = sums_offset + parts * Config::kTileM * Config::kTileN * sizeof(float);
    bytes = list_offset + decltype(Job<Config>::calls)::workspace_bytes(count);
  }
};

template <class Config>
Error multiply(Problem const* problems, void const* arguments, int count, char* workspace, void* stream) {
  using Plan = sm80_dense::Plan<Config>;
  static_assert(sizeof(typename Mainloop<Config>::Storage) == Config::kSmemBytes);
  Workspace<Config> const space(problems, count);
  if (space.tiles == 0) return nullptr;
  if (space.tiles * Config::kSplitK > INT32_MAX) return "the product has 2^31 tiles or more; split it";

  Job<Config> job;
  job.partial_sums = reinterpret_cast<float4*>(workspace + space.sums_offset);
  typename Plan::Reductions reductions(workspace);
  auto const describe = [&](int i, typename Plan::Call& call) -> Error {
    call = reductions.redirected(problems, arguments, i);
    int64_t const up_bytes = weights_of<typename Config::Epilogue>(call, 0, Plan::kSums - 1).strides.data.row;
    bool const is_far = uint64_t(call.problem.a.data.row | call.problem.b.data.row | up_bytes) >> 32;
    return is_far ? "the rows of A and of B must be less than 4 GiB apart; make them contiguous" : nullptr;
  };
  if (Error error = job.calls.fill(count, workspace + space.list_offset, stream, describe)) return error;

  LaunchShape shape{dim3(space.tiles * Config::kSplitK), Plan::kThreads, Config::kSmemBytes};
  shape.overlap = Config::kOverlap;
  Error error = launch<kernel<Config>>(shape, job, stream);
  if constexpr (Config::kSplitK > 1) {
    shape.grid = dim3(space.tiles), shape.smem_bytes = 0;
    if (!error) error = launch<add_parts<Config>>(shape, job, stream);
  }
  return error;
}

template <class Config>
Error run(Problem const* problems, void const* arguments, int count, void* workspace, void* stream) {
  if (Error error = multiply<Config>(problems, arguments, count, static_cast<char*>(workspace), stream))
    return error;
  return typename Plan<Config>::Reductions(workspace).finish(problems, arguments, count, stream);
}

}  // namespace cutjit::sm80_dense
