// The float32 scales of fp8 operands. No 16-bit type holds an element times its scale, so they are applied to
// the sums of each stage, which lies within one block of K.
#pragma once

#include "sm80_dense/plan.cuh"

namespace cutjit::sm80_dense {

struct NoScales {
  static constexpr bool kExist = false;
};

// One for so many rows and elements along K. With 0 elements, one for all of K.
template <int Rows, int Elements>
struct ScaleBlocks {
  static constexpr bool kExist = true;
  static constexpr int kRows = Rows, kElements = Elements;
};

// Those of `Count` rows or columns of a warp. Lane i loads numbers i, i + 32 and so on, a stage ahead.
template <class Blocks, int Count>
class WarpScales {
  static constexpr int kOwn = ceil_div(Count, 32);

 public:
  template <class RowAt>
  __device__ __forceinline__ WarpScales(Operand const& operand, OperandStrides const& strides, int batch,
                                        RowAt row_at) {
    if constexpr (Blocks::kExist) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        uint32_t const block = uint32_t(row_at(threadIdx.x % 32 + 32 * i)) / Blocks::kRows;
        rows_[i] = advance_bytes(static_cast<float const*>(operand.scales),
                                 batch * strides.scales.batch + block * strides.scales.row);
      }
    }
  }

  // Moves on to the scales that were asked for last, and asks for those of the stage that starts at `k`.
  __device__ __forceinline__ void advance(uint32_t k) {
    if constexpr (Blocks::kExist) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        present_[i] = next_[i];
        if constexpr (Blocks::kElements > 0) {
          next_[i] = rows_[i][k / Blocks::kElements];
        } else {
          next_[i] = *rows_[i];
        }
      }
    }
  }

  // Number `8 * eighth + within`. All lanes call it with the same `eighth`.
  __device__ __forceinline__ float operator()(int eighth, int within) const {
    if constexpr (Blocks::kExist) return __shfl_sync(~0u, present_[eighth / 4], eighth % 4 * 8 + within);
    return 1.0f;
  }

 private:
  float const* rows_[kOwn];
  float present_[kOwn] = {}, next_[kOwn] = {};
};

}  // namespace cutjit::sm80_dense
