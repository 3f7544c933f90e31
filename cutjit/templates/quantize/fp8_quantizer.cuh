// Quantises operand A into operand B, in a format with float32 scales. A team of threads takes each block.
#pragma once

#include <algorithm>
#include <climits>

#include "common/fp8_formats.cuh"
#include "quantize/fp8_block.cuh"

namespace cutjit::quantize {

struct Fp8Params {
  Matrices source, data, scales;
  Numbering blocks;
  Team team;
  int64_t rows, k;
};

template <class Format>
constexpr int kHeldRuns = std::is_same_v<Format, Fp8By1x128> ? 1 : 4;

// Rows of a ragged K may start at any byte.
__device__ __forceinline__ void store_first(uint8_t* target, uint4 codes, int64_t count) {
  if (count >= kRunLength && uintptr_t(target) % sizeof(uint4) == 0) {
    *reinterpret_cast<uint4*>(target) = codes;
    return;
  }
  uint32_t const words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    if (i < count) target[i] = words[i / 4] >> i % 4 * 8;
  }
}

template <class Source, class Format>
__global__ __launch_bounds__(Team::kMostThreads) void quantize_fp8_kernel(Fp8Params const params) {
  constexpr int kRunsAcross = Format::kIsRowwise ? INT_MAX : Format::kBlock / kRunLength;
  allow_next_grid();
  // Only a row's length varies, so that the other formats' teams are known when compiling.
  Team const team{Format::kIsRowwise ? params.team.threads
                                     : Format::kBlockRows * kRunsAcross / kHeldRuns<Format>};
  bool const has_block = team.number() < params.blocks.count();
  Position const block = params.blocks[has_block ? team.number() : 0];
  int const rows = min(params.rows - int64_t{block.row} * Format::kBlockRows, int64_t{Format::kBlockRows});
  int const runs = Format::kIsRowwise ? ceil_div<int64_t>(params.k, kRunLength) : rows * kRunsAcross;
  auto const place_of = [&](int run) -> Position {
    if constexpr (Format::kIsRowwise) return {block.batch, block.row, uint32_t(run)};
    return {block.batch, block.row * Format::kBlockRows + run / kRunsAcross,
            block.column * kRunsAcross + run % kRunsAcross};
  };
  auto const load = [&](int run) {
    Position const at = place_of(run);
    int64_t const first = int64_t{at.column} * kRunLength;
    StoredRun<Source> stored;
    stored.load(reinterpret_cast<Source const*>(params.source.row(at)) + first, params.k - first);
    return stored;
  };
  auto const store = [&](int run, uint4 codes) {
    Position const at = place_of(run);
    int64_t const first = int64_t{at.column} * kRunLength;
    store_first(params.data.row(at) + first, codes, params.k - first);
  };
  wait_for_previous_grid();

  float const scale = round_block<kHeldRuns<Format>>(team, has_block ? runs : 0, load, store);
  if (has_block && team.member() == 0)
    reinterpret_cast<float*>(params.scales.row(block))[block.column] = scale;
}

template <class Source, class Format, bool Overlap>
struct Fp8Quantizer {
  static size_t workspace_bytes(Problem const&) { return 0; }

  static Error run(Problem const& problem, Arguments const& arguments, void*, void* stream) {
    int64_t const runs_in_row = ceil_div<int64_t>(problem.k, kRunLength);
    if (Error error = Numbering(problem.batch, problem.m, runs_in_row).check()) return error;
    Numbering const blocks(
        problem.batch, ceil_div<int64_t>(problem.m, Format::kBlockRows),
        Format::kIsRowwise ? 1 : ceil_div<int64_t>(problem.k, std::max(Format::kBlock, 1)));
    if (blocks.count() == 0) return nullptr;
    Team const team = Format::kIsRowwise
                          ? Team::for_blocks(blocks.count(), runs_in_row, kHeldRuns<Format>, problem.sm_count)
                          : Team{Format::kBlockRows * Format::kBlock / kRunLength / kHeldRuns<Format>};
    Fp8Params const params{{arguments.a.data, problem.a.data},
                           {arguments.b.data, problem.b.data},
                           {arguments.b.scales, problem.b.scales},
                           blocks,
                           team,
                           problem.m,
                           problem.k};
    LaunchShape const shape{dim3(ceil_div(blocks.count(), team.count_in_block())), Team::kMostThreads, 0, 1,
                            Overlap};
    return launch<quantize_fp8_kernel<Source, Format>>(shape, params, stream);
  }
};

}  // namespace cutjit::quantize
