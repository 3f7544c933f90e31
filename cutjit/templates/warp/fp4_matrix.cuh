// Where an FP4 matrix keeps its codes and its scales.
#pragma once

#include <type_traits>

#include "common/abi.h"
#include "common/decode.cuh"
#include "common/scale_layouts.cuh"

namespace cutjit::warp {

enum class DataLayout { kRowMajor, kAiter, kPrepared };

// A piece is 32 consecutive elements of a row, whose codes fill 16 adjacent bytes in every layout.
inline constexpr int kPieceElements = 32;
inline constexpr int kPieceBytes = 16;

// A row's index times its stride is one instruction if both have 32 bits. `within_limits` sees to that.
__device__ __forceinline__ char const* row_address(char const* base, uint32_t row, uint32_t stride_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(row), "r"(stride_bytes));
  return base;
}

inline Error within_limits(Problem const& problem) {
  constexpr int64_t kLargestExtent = INT32_MAX - (1 << 16);  // Leaves room to round up to a tile.
  if (problem.m > kLargestExtent || problem.n > kLargestExtent || problem.k > kLargestExtent) {
    return "M, N and K must each be at most 2^31 - 2^16 - 1; split the product";
  }
  for (OperandStrides const& strides : {problem.a, problem.b}) {
    if (uint64_t(strides.data.row | strides.scales.row) >> 32) {
      return "the rows of A and of B must be less than 4 GiB apart; make them contiguous";
    }
  }
  return nullptr;
}

// One batch of a matrix.
template <class Format_, DataLayout Layout, class ScaleLayout_>
class Fp4Matrix {
 public:
  using Format = Format_;
  using ScaleLayout = ScaleLayout_;
  static constexpr DataLayout kLayout = Layout;
  static constexpr bool kSwizzledScales = !std::is_same_v<ScaleLayout, RowMajor>;
  static constexpr int kScalesPerPiece = kPieceElements / Format::kBlock;

  // Whether each piece is whole, and can be read with one load for its codes and one for its scales.
  static bool is_aligned(Operand const& operand, OperandStrides const& strides, int64_t k) {
    auto const misses = [](void const* pointer, Strides const& s, int bytes) {
      return (reinterpret_cast<int64_t>(pointer) | s.row | s.batch) % bytes != 0;
    };
    return k % kPieceElements == 0 && !misses(operand.data, strides.data, kPieceBytes) &&
           (kSwizzledScales || !misses(operand.scales, strides.scales, kScalesPerPiece));
  }

  __device__ __forceinline__ Fp4Matrix(Operand const& operand, OperandStrides const& strides, int k,
                                       int batch)
      : data_(static_cast<char const*>(operand.data) + batch * strides.data.batch),
        scales_(static_cast<char const*>(operand.scales) + batch * strides.scales.batch),
        data_stride_(strides.data.row),
        scale_stride_(strides.scales.row),
        k_(k) {}

  __device__ __forceinline__ int k() const { return k_; }

  __device__ __forceinline__ char const* codes(uint32_t row, uint32_t piece) const {
    if constexpr (Layout == DataLayout::kAiter) {
      return row_address(data_ + uint64_t(piece) * 256, row & ~15u, k_ / 2) + row % 16 * kPieceBytes;
    } else {
      return row_address(data_ + piece * kPieceBytes, row, data_stride_);
    }
  }

  __device__ __forceinline__ char const* scale(uint32_t row, uint32_t column) const {
    if constexpr (kSwizzledScales) {
      return scales_ + swizzled_row_offset(row) + column_offset(column);
    } else {
      return row_address(scales_ + column, row, scale_stride_);
    }
  }

  __device__ __forceinline__ int64_t swizzled_row_offset(uint32_t row) const {
    return row / ScaleLayout::kAtomRows * atom_row_bytes<ScaleLayout>(k_ / Format::kBlock) +
           ScaleLayout::row_offset(row % ScaleLayout::kAtomRows);
  }

  static __device__ __forceinline__ int64_t column_offset(uint32_t column) {
    if constexpr (kSwizzledScales) {
      constexpr int64_t kAtomBytes = ScaleLayout::kAtomRows * ScaleLayout::kAtomColumns;
      return column / ScaleLayout::kAtomColumns * kAtomBytes +
             ScaleLayout::column_offset(column % ScaleLayout::kAtomColumns);
    } else {
      return column;
    }
  }

 private:
  char const* data_;
  char const* scales_;
  uint32_t data_stride_, scale_stride_;
  uint32_t k_;
};

}  // namespace cutjit::warp
