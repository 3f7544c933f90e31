// The float32 scales of fp8 operands. No 16-bit type holds an element times its scale, so they are applied to
// the sums of each stage, which lies within one block of K.
#pragma once

#include "common/fp8_formats.cuh"
#include "sm80_dense/plan.cuh"

namespace cutjit::sm80_dense {

struct NoScales;

// Those of `Count` rows or columns of a warp. Lane i loads numbers i, i + 32 and so on, a stage ahead.
template <class Format, int Count>
class WarpScales {
  static constexpr bool kExist = !std::is_same_v<Format, NoScales>;
  static constexpr int kOwn = ceil_div(Count, 32);

 public:
  template <class RowAt>
  __device__ __forceinline__ WarpScales(Operand const& operand, OperandStrides const& strides, int batch,
                                        RowAt row_at) {
    if constexpr (kExist) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        uint32_t const block = uint32_t(row_at(threadIdx.x % 32 + 32 * i)) / Format::kBlockRows;
        rows_[i] = advance_bytes(static_cast<float const*>(operand.scales),
                                 batch * strides.scales.batch + block * strides.scales.row);
      }
    }
  }

  // Moves on to the scales that were asked for last, and asks for those of the stage that starts at `k`.
  __device__ __forceinline__ void advance(uint32_t k) {
    if constexpr (kExist) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        present_[i] = next_[i];
        if constexpr (Format::kIsRowwise) {
          next_[i] = *rows_[i];
        } else {
          next_[i] = rows_[i][k / Format::kBlock];
        }
      }
    }
  }

  // Number `8 * eighth + within`. All lanes call it with the same `eighth`.
  __device__ __forceinline__ float operator()(int eighth, int within) const {
    if constexpr (kExist) return __shfl_sync(~0u, present_[eighth / 4], eighth % 4 * 8 + within);
    return 1.0f;
  }

 private:
  float const* rows_[kOwn];
  float present_[kOwn] = {}, next_[kOwn] = {};
};

}  // namespace cutjit::sm80_dense
