// How the quantisation kernels divide a stack of matrices among threads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/launch.cuh"
#include "quantize/divisor.cuh"

namespace cutjit::quantize {

// A thread takes a run of this many consecutive elements: one block of NVFP4, or half a block of MX.
constexpr int kRunLength = 16;
using Run = float[kRunLength];

struct Position {
  uint32_t batch, row, column;
};

// Numbers the cells of a [batch, rows, columns] array in row-major order.
class Numbering {
 public:
  // A Divisor is exact below 2^31, and threads count up to a grid's width past the last cell.
  static constexpr int64_t kMostCells = (int64_t{1} << 31) - (1 << 22);

  Numbering() = default;
  Numbering(int64_t batch, int64_t rows, int64_t columns) : count_(batch * rows * columns) {
    if (count_ > 0 && !check()) {
      rows_ = Divisor(int(rows));
      columns_ = Divisor(int(columns));
    }
  }

  Error check() const { return count_ > kMostCells ? "the tensor is too large; take it in parts" : nullptr; }

  __host__ __device__ int count() const { return int(count_); }

  __device__ __forceinline__ Position operator[](int index) const {
    int row, column;
    int const batch = rows_.divide(columns_.divide(index, column), row);
    return {uint32_t(batch), uint32_t(row), uint32_t(column)};
  }

 private:
  int64_t count_ = 0;
  Divisor rows_, columns_;
};

// The bytes of a stack of matrices.
struct Matrices {
  uint8_t* base;
  Strides strides;

  Matrices(void const* address, Strides strides)
      : base(static_cast<uint8_t*>(const_cast<void*>(address))), strides(strides) {}

  __device__ __forceinline__ uint8_t* matrix(uint32_t batch) const { return base + batch * strides.batch; }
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

__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// A run as it lies in memory. Loading is apart from widening so that other loads can be issued between them.
template <class Source>
class StoredRun {
 public:
  __device__ __forceinline__ void load(Matrices const& source, Position at) {
    *this = reinterpret_cast<StoredRun const*>(source.row(at))[at.column];
  }

  // Of which only the first `count` elements exist, which may be none. The others are zeros.
  __device__ __forceinline__ void load(Source const* elements, int64_t count) {
    using Bits = std::conditional_t<sizeof(Source) == 4, uint32_t, uint16_t>;
    constexpr int kPerWord = kRunLength / kWords;
    if (count >= kRunLength) {
      *this = *reinterpret_cast<StoredRun const*>(elements);
      return;
    }
    *this = {};
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (i < count)
        words_[i / kPerWord] |= uint32_t{reinterpret_cast<Bits const*>(elements)[i]} << i % kPerWord * 16;
    }
  }

  // From four places that are `Distance` elements apart. A quarter that starts at `count` or later is zeros.
  template <int Distance>
  __device__ __forceinline__ void load_quarters(Source const* elements, int count) {
    using Quarter = std::conditional_t<kWords == 16, uint4, std::conditional_t<kWords == 8, uint2, uint32_t>>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Quarter const quarter =
          i * Distance < count ? *reinterpret_cast<Quarter const*>(elements + i * Distance) : Quarter{};
      memcpy(words_ + i * kWords / 4, &quarter, sizeof(quarter));
    }
  }

  // The largest magnitude; NaN if there is one.
  __device__ __forceinline__ float amax() const {
    if constexpr (std::is_same_v<Source, float>) {
      float largest = 0.0f;
#pragma unroll
      for (uint32_t word : words_) largest = max_or_nan(largest, fabsf(__uint_as_float(word)));
      return largest;
    } else {
      using Pair = std::conditional_t<std::is_same_v<Source, __half>, __half2, __nv_bfloat162>;
      Pair const* pairs = reinterpret_cast<Pair const*>(words_);
      Pair largest = __habs2(pairs[0]);
#pragma unroll
      for (int w = 1; w < kWords; ++w) largest = __hmax2_nan(largest, __habs2(pairs[w]));
      return float(__hmax_nan(largest.x, largest.y));
    }
  }

  __device__ __forceinline__ void widen_to(Run& run) const {
#pragma unroll
    for (int w = 0; w < kWords; ++w) widen(Source(), words_[w], run + w * kRunLength / kWords);
  }

 private:
  static constexpr int kWords = kRunLength * sizeof(Source) / 4;
  alignas(16) uint32_t words_[kWords];
};

}  // namespace cutjit::quantize
