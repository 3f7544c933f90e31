// Decodes a matrix to 16-bit numbers and a float32 factor for each row, in front of a dense product; or
// widens the elements of MXFP4 to those of MXFP8, which keeps their scales.
//
// It reads operand A, [m, k], and writes the numbers as B, whose rows are padded to 16 bytes, and the factors
// as D, if there is one. With offsets, it leaves out what the product will not read: with `n` as 0, the
// matrices of empty groups, and else the rows past the end of those `n` groups.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "decode/formats.cuh"

namespace cutjit::decoding {

inline constexpr int kThreads = 128, kOctetsAtOnce = 4;

struct Job {
  Call call;
  int blocks_per_matrix;
};

__device__ __forceinline__ int needed_rows(Call const& call, int batch) {
  int32_t const* const ends = call.arguments.offsets;
  if (!ends) return call.problem.m;
  if (call.problem.n) return min(ends[call.problem.n - 1], int(call.problem.m));
  return ends[batch] > (batch ? ends[batch - 1] : 0) ? call.problem.m : 0;
}

template <class Element>
__device__ __forceinline__ uint4 narrowed(Octet const& values) {
  uint32_t pairs[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    pairs[j] = std::is_same_v<Element, __half>
                   ? bit_cast<uint32_t>(__floats2half2_rn(values[2 * j], values[2 * j + 1]))
                   : bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * j], values[2 * j + 1]));
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <class Element>
__device__ __forceinline__ void store(void* row, uint32_t octet, Octet const& values) {
  if constexpr (sizeof(Element) == 2) {
    static_cast<uint4*>(row)[octet] = narrowed<Element>(values);
  } else {
    __nv_fp8x4_e4m3 const low(float4{values[0], values[1], values[2], values[3]});
    __nv_fp8x4_e4m3 const high(float4{values[4], values[5], values[6], values[7]});
    static_cast<uint2*>(row)[octet] = {low.__x, high.__x};
  }
}

// A block takes one row at a time.
template <class Row, class Element>
__global__ void __launch_bounds__(kThreads) kernel(__grid_constant__ Job const job) {
  auto const& [problem, arguments] = job.call;
  int const batch = blockIdx.x / job.blocks_per_matrix;
  uint32_t const octets = ceil_div<int64_t>(problem.k, 8);
  wait_for_previous_grid();
  allow_next_grid();
  int const rows = needed_rows(job.call, batch);
  for (int index = blockIdx.x % job.blocks_per_matrix; index < rows; index += job.blocks_per_matrix) {
    Row const row(arguments.a, problem.a, problem.k, batch, index);
    auto* const target = (void*)row_of(arguments.b.data, problem.b.data, batch, index);
    if (arguments.d && threadIdx.x == 0) *(float*)row_of(arguments.d, problem.d, batch, index) = row.factor;
    for (uint32_t first = threadIdx.x; first < octets; first += kOctetsAtOnce * kThreads) {
      typename Row::Loaded loaded[kOctetsAtOnce];
#pragma unroll
      for (int i = 0; i < kOctetsAtOnce; ++i) loaded[i] = row.load(min(first + i * kThreads, octets - 1));
#pragma unroll
      for (int i = 0; i < kOctetsAtOnce; ++i) {
        uint32_t const octet = first + i * kThreads;
        Octet values;
        row.values(loaded[i], octet, values);
        if (octet < octets) store<Element>(target, octet, values);
      }
    }
  }
}

template <class Row, class Element, bool Overlap>
Error run(Problem const& problem, Arguments const& arguments, void* stream) {
  // Enough blocks to fill the GPU even if few groups have rows, and few enough to skip the others quickly.
  int64_t const wanted = problem.sm_count * std::max<int64_t>(32 / problem.batch, 2);
  Job const job{{problem, arguments}, int(std::min(problem.m, wanted))};
  if (problem.batch * job.blocks_per_matrix > INT32_MAX)
    return "there are too many matrices; split the batch";
  LaunchShape shape{dim3(problem.batch * job.blocks_per_matrix), kThreads};
  shape.overlap = Overlap;
  return launch<kernel<Row, Element>>(shape, job, stream);
}

}  // namespace cutjit::decoding
