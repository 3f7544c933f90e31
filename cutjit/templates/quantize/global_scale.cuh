// NVFP4's global scale, from the largest finite magnitude in a tensor.
//
// Each thread block leaves one partial maximum, and every warp of the next kernel combines them for itself.
// That needs no atomics, and so no memory that has to be zeroed first.
#pragma once

#include "quantize/runs.cuh"

namespace cutjit::quantize {

constexpr int kAmaxThreads = 1024, kAmaxRunsInFlight = 4, kMostMaxima = 128;

// Magnitudes are ordered as their bits are.
__device__ __forceinline__ float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(0xFFFFFFFF, __float_as_uint(magnitude)));
}

// A whole warp must call this.
__device__ __forceinline__ float global_scale_from(float const* maxima, int count) {
  float amax = 0.0f;
#pragma unroll
  for (int first = 0; first < kMostMaxima; first += 32) {
    int const i = first + threadIdx.x % 32;
    amax = fmaxf(amax, i < count ? maxima[i] : 0.0f);
  }
  float const scale = __fdiv_rn(warp_max(amax), 6.0f * 448.0f);
  return scale == 0.0f ? 1.0f : scale;
}

template <class Source>
__device__ __forceinline__ float finite_amax(StoredRun<Source> const& stored) {
  float amax = stored.amax();
  if (isfinite(amax)) return amax;
  Run run;
  stored.widen_to(run);
  amax = 0.0f;
#pragma unroll
  for (float value : run) amax = isfinite(value) ? fmaxf(amax, fabsf(value)) : amax;
  return amax;
}

struct AmaxParams {
  Matrices source;
  Numbering runs;
  float* maxima;        // One for each thread block, if there are several.
  float* global_scale;  // A lone thread block writes this instead.
};

template <class Source>
__global__ __launch_bounds__(kAmaxThreads) void amax_kernel(AmaxParams const params) {
  __shared__ float warp_maxima[kAmaxThreads / 32];
  allow_next_grid();
  wait_for_previous_grid();

  float amax = 0.0f;
  int const count = params.runs.count(), width = gridDim.x * kAmaxThreads;
#pragma unroll 1
  for (int first = blockIdx.x * kAmaxThreads + threadIdx.x; first < count;
       first += kAmaxRunsInFlight * width) {
    StoredRun<Source> stored[kAmaxRunsInFlight] = {};
#pragma unroll
    for (int r = 0; r < kAmaxRunsInFlight; ++r) {
      if (first + r * width < count) stored[r].load(params.source, params.runs[first + r * width]);
    }
#pragma unroll
    for (int r = 0; r < kAmaxRunsInFlight && first + r * width < count; ++r) {
      amax = fmaxf(amax, finite_amax(stored[r]));
    }
  }

  amax = warp_max(amax);
  if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = amax;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  bool const is_alone = gridDim.x == 1;
  float const result = is_alone ? global_scale_from(warp_maxima, 32) : warp_max(warp_maxima[threadIdx.x]);
  if (threadIdx.x == 0) *(is_alone ? params.global_scale : params.maxima + blockIdx.x) = result;
}

}  // namespace cutjit::quantize
