// How the quantisation kernels divide a stack of matrices among threads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cutlass/fast_math.h>

#include "common/launch.cuh"

namespace cutjit::quantize {

// A thread takes a run of this many consecutive elements: one block of NVFP4, or half a block of MX.
constexpr int kRunLength = 16;
using Run = float[kRunLength];

struct Position {
  int batch, row, column;
};

// Numbers the cells of a [batch, rows, columns] array in row-major order.
class Numbering {
 public:
  // FastDivmod is exact below 2^31, and threads count up to a grid's width past the last cell.
  static constexpr int64_t kMostCells = (int64_t{1} << 31) - (1 << 22);

  Numbering() = default;
  Numbering(int64_t batch, int64_t rows, int64_t columns) : count_(batch * rows * columns) {
    if (count_ > 0 && !check()) {
      rows_ = cutlass::FastDivmod(int(rows));
      columns_ = cutlass::FastDivmod(int(columns));
    }
  }

  Error check() const { return count_ > kMostCells ? "the tensor is too large; take it in parts" : nullptr; }

  __host__ __device__ int count() const { return int(count_); }

  __device__ __forceinline__ Position operator[](int index) const {
    Position at;
    rows_(at.batch, at.row, columns_.divmod(at.column, index));
    return at;
  }

 private:
  int64_t count_ = 0;
  cutlass::FastDivmod rows_, columns_;
};

// The bytes of a stack of matrices.
struct Matrices {
  uint8_t* base;
  Strides strides;

  Matrices(void const* address, Strides strides)
      : base(static_cast<uint8_t*>(const_cast<void*>(address))), strides(strides) {}

  __device__ __forceinline__ uint8_t* matrix(int batch) const { return base + batch * strides.batch; }
  __device__ __forceinline__ uint8_t* row(Position at) const {
    return matrix(at.batch) + at.row * strides.row;
  }
};

// Spreads one word of `Source` values over floats.
__device__ __forceinline__ void widen(float, uint32_t word, float* values) {
  values[0] = __uint_as_float(word);
}

__device__ __forceinline__ void widen(__nv_bfloat16, uint32_t word, float* values) {
  values[0] = __uint_as_float(word << 16);
  values[1] = __uint_as_float(word & 0xFFFF0000);
}

__device__ __forceinline__ void widen(__half, uint32_t word, float* values) {
  values[0] = __half2float(__ushort_as_half(word));
  values[1] = __half2float(__ushort_as_half(word >> 16));
}

template <class Source>
__device__ __forceinline__ void load_run(Matrices const& source, Position at, Run& run) {
  constexpr int kPerWord = 4 / sizeof(Source), kVectors = kRunLength / kPerWord / 4;
  uint4 const* vectors = reinterpret_cast<uint4 const*>(source.row(at)) + int64_t{at.column} * kVectors;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    uint4 const vector = vectors[v];
    uint32_t const words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int w = 0; w < 4; ++w) widen(Source(), words[w], run + (4 * v + w) * kPerWord);
  }
}

}  // namespace cutjit::quantize
