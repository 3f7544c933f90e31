// Quantises operand A into operand B, in one pass that also writes the zeros of the scales' padding.
//
// With n = 0, NVFP4 uses B's global scale. With n = 1 it computes one from A, and leaves it in D, a single
// float; if B's data is null, that is all it does.
#pragma once

#include <algorithm>

#include "quantize/addressing.cuh"
#include "quantize/encode.cuh"
#include "quantize/global_scale.cuh"

namespace cutjit::quantize {

constexpr int kThreads = 256, kBlocksPerSm = 6;

// The global scale is the first of these that there is.
struct GlobalScale {
  float const* maxima;  // From `amax_kernel`; the scale is then also written to `per_row`.
  int maxima_count;
  Matrices per_row;
  float value;

  // A whole warp must call this.
  __device__ __forceinline__ float of(Position at) const {
    if (maxima) {
      float const scale = global_scale_from(maxima, maxima_count);
      if (blockIdx.x == 0 && threadIdx.x == 0) *reinterpret_cast<float*>(per_row.base) = scale;
      return scale;
    }
    return per_row.base ? *reinterpret_cast<float const*>(per_row.row(at)) : value;
  }
};

template <class ScaleLayout>
struct QuantizeParams {
  Matrices source, data;
  Scales<ScaleLayout> scales;
  GlobalScale global_scale;
  Numbering padded_runs;
  uint32_t rows, runs_in_row;
};

template <class Source, class Encoder, class ScaleLayout>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerSm) void quantize_kernel(QuantizeParams<ScaleLayout> const params) {
  constexpr int kRunsInBlock = Encoder::kBlock / kRunLength;
  allow_next_grid();
  int const index = blockIdx.x * kThreads + threadIdx.x;
  Position const at = params.padded_runs[index];
  bool const has_scale = index < params.padded_runs.count();
  bool const is_inside = has_scale && at.row < params.rows && at.column < params.runs_in_row;
  wait_for_previous_grid();

  // Warps work as a whole: threads outside the matrix read its first run, and drop the result. A warp that
  // is all outside skips the work, but for the first, which may have a global scale to write.
  uint8_t scale = 0;
  if (__any_sync(0xFFFFFFFF, is_inside || index == 0)) {
    Position const read_at = is_inside ? at : Position{};
    StoredRun<Source> stored;
    stored.load(params.source, read_at);
    float const global_scale = Encoder::kHasGlobalScale ? params.global_scale.of(read_at) : 1.0f;

    float amax = stored.amax();
    if constexpr (kRunsInBlock == 2) amax = max_or_nan(amax, __shfl_xor_sync(0xFFFFFFFF, amax, 1));

    using Packed = typename Encoder::Packed;
    if (is_inside) {
      scale = Encoder::scale(amax, global_scale);
      Run run;
      stored.widen_to(run);
      Packed const packed =
          scale == Encoder::kNanScale ? Packed{} : Encoder::pack(run, amax, scale, global_scale);
      reinterpret_cast<Packed*>(params.data.row(at))[at.column] = packed;
    }
  }
  if (has_scale && index % kRunsInBlock == 0)
    params.scales[{at.batch, at.row, at.column / kRunsInBlock}] = scale;
}

template <class Source, class Encoder, class ScaleLayout, bool Overlap>
class Quantizer {
 public:
  static size_t workspace_bytes(Problem const& problem) {
    return problem.n == 1 && amax_blocks(problem) > 1 ? amax_blocks(problem) * sizeof(float) : 0;
  }

  static Error run(Problem const& problem, Arguments const& arguments, void* workspace, void* stream) {
    Matrices const source(arguments.a.data, problem.a.data);
    int64_t const columns = problem.k / Encoder::kBlock, runs_in_row = problem.k / kRunLength;
    Numbering padded_runs(problem.batch, padded_rows<ScaleLayout>(problem.m),
                          padded_columns<ScaleLayout>(columns) * Encoder::kBlock / kRunLength);
    if (Error error = padded_runs.check()) return error;
    if (!arguments.b.data) padded_runs = Numbering();

    Factor const& given = arguments.b.global_scale;
    GlobalScale global_scale{nullptr, 0, {given.pointer, problem.b.global_scale}, given.value};
    if constexpr (Encoder::kHasGlobalScale) {
      if (problem.n == 1) {
        int const blocks = amax_blocks(problem);
        float* const maxima = blocks > 1 ? static_cast<float*>(workspace) : nullptr;
        AmaxParams const params{
            source, {problem.batch, problem.m, runs_in_row}, maxima, static_cast<float*>(arguments.d)};
        if (Error error = launch<amax_kernel<Source>>(shape(blocks, kAmaxThreads), params, stream))
          return error;
        global_scale = {maxima, blocks, {arguments.d, {}}, 1.0f};
      }
    }
    if (padded_runs.count() == 0 && !global_scale.maxima) return nullptr;

    QuantizeParams<ScaleLayout> const params{source,
                                             {arguments.b.data, problem.b.data},
                                             {arguments.b.scales, problem.b.scales, columns},
                                             global_scale,
                                             padded_runs,
                                             uint32_t(problem.m),
                                             uint32_t(runs_in_row)};
    int const blocks = std::max(ceil_div(padded_runs.count(), kThreads), 1);
    return launch<quantize_kernel<Source, Encoder, ScaleLayout>>(shape(blocks, kThreads), params, stream);
  }

 private:
  static LaunchShape shape(int blocks, int threads) { return {dim3(blocks), threads, 0, 1, Overlap}; }

  static int amax_blocks(Problem const& problem) {
    int64_t const runs = problem.batch * problem.m * (problem.k / kRunLength);
    int64_t const wanted = std::min(ceil_div<int64_t>(runs, kAmaxThreads), problem.sm_count);
    return int(std::clamp<int64_t>(wanted, 1, kMostMaxima));
  }
};

}  // namespace cutjit::quantize
