// The prepass beside prepared weights, which need A in no other order: it only gathers an indexed A's rows.
//
// TMA can then load them. A loader that gathers by itself does so again for every column of tiles, and its
// cp.async takes time from the wgmmas.
#pragma once

#include "hopper_fp4/prepass.cuh"

namespace cutjit::hopper {

struct RowGather : WithRouting<Call> {
  static constexpr int kThreads = 256, kWarps = kThreads / kWarpThreads, kChunksAtOnce = 8;
  static constexpr int kPieceChunks = kChunksAtOnce * kWarpThreads;

  uint4* target;
  int row_chunks;  // Of 16 bytes, with the zeros that fill the last K tile.
};

// A warp takes a piece of a row.
template <class Config>
__global__ void __launch_bounds__(RowGather::kThreads) gather_tokens(__grid_constant__ RowGather const job) {
  constexpr int kChunkElements = sizeof(uint4) / sizeof(typename Config::Element);
  uint32_t const pieces = max(ceil_div(job.row_chunks, RowGather::kPieceChunks), 1);
  uint32_t const piece = blockIdx.x * RowGather::kWarps + threadIdx.x / kWarpThreads, row = piece / pieces;
  int const first = piece % pieces * RowGather::kPieceChunks + threadIdx.x % kWarpThreads;
  wait_for_previous_grid();
  allow_next_grid();
  if (row >= job.problem.m) return;

  auto const* const source =
      row_of<uint4>(job.arguments.a.data, job.problem.a.data, 0, row_of_a(job.routing, row)) + first;
  uint4* const target = job.target + int64_t{row} * job.row_chunks + first;
  int const stored = int(job.problem.k) / kChunkElements - first;
  uint4 chunks[RowGather::kChunksAtOnce];
#pragma unroll
  for (int i = 0; i < RowGather::kChunksAtOnce; ++i)
    chunks[i] = i * kWarpThreads < stored ? __ldcg(source + i * kWarpThreads) : uint4{};
#pragma unroll
  for (int i = 0; i < RowGather::kChunksAtOnce; ++i) {
    if (first + i * kWarpThreads < job.row_chunks) target[i * kWarpThreads] = chunks[i];
  }
}

// Its result lies in the workspace as an expanded A does.
template <class Config>
struct GatherPrepass : Fp4Prepass<Config> {
  static bool holds_back(Problem const&) { return true; }

  static Error launch(Problem const* problem, void const* arguments, int, void*, char* expanded,
                      void* stream) {
    RowGather job;
    static_cast<Call&>(job) = call_of<typename Config::Epilogue>(problem, arguments, 0);
    job.routing = routing_of<typename Config::Epilogue>(arguments);
    job.target = reinterpret_cast<uint4*>(expanded);
    job.row_chunks = Fp4Prepass<Config>::expanded_strides(*problem).row / sizeof(uint4);
    int64_t const pieces = problem->m * ceil_div(job.row_chunks, RowGather::kPieceChunks);
    if (pieces > INT_MAX) return "A has more pieces than a grid has warps";
    // Also with K = 0: the main kernel counts on being held back.
    dim3 const grid(std::max<int64_t>(ceil_div<int64_t>(pieces, RowGather::kWarps), 1));
    LaunchShape const shape{grid, RowGather::kThreads, 0, 1, /* overlap = */ true};
    return cutjit::launch<gather_tokens<Config>>(shape, job, stream);
  }
};

}  // namespace cutjit::hopper
