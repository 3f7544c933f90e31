// Finishes one element of D: global scales, epilogue, rounding and store.
#pragma once

#include "common/group_list.cuh"
#include "common/inline_epilogue.cuh"
#include "common/output.cuh"

namespace cutjit::warp {

__device__ __forceinline__ int64_t global_scale_offset(OperandStrides const& strides, int batch, int row) {
  return batch * strides.global_scale.batch + row * strides.global_scale.row;
}

// The loads are steps of their own, so that a kernel can start them long before it has the sum.
template <class Output, class Epilogue>
class OutputElement {
 public:
  __device__ __forceinline__ OutputElement(Call const& call, int batch)
      : problem_(call.problem), arguments_(call.arguments), batch_(batch) {}

  __device__ __forceinline__ void load_column(int column, int bias_index) {
    column_ = column;
    b_scale_ = read(arguments_.b.global_scale, global_scale_offset(problem_.b, batch_, column));
    if constexpr (uses(kAlpha)) in_.alpha = read(arguments_.alpha, batch_ * problem_.alpha_batch_stride);
    if constexpr (uses(kBeta)) in_.beta = read(arguments_.beta, batch_ * problem_.beta_batch_stride);
    if constexpr (uses(kBias)) {
      bias_ = of_batch(static_cast<Output const*>(arguments_.bias), problem_.bias_batch_stride)[bias_index];
    }
    if constexpr (uses(kColScale)) {
      in_.col_scale = of_batch(arguments_.col_scale, problem_.col_scale_batch_stride)[column];
    }
  }

  // Follows `load_column`, once for each of the column's elements.
  __device__ __forceinline__ void load_row(int row) {
    row_ = row;
    a_scale_ = read(arguments_.a.global_scale, global_scale_offset(problem_.a, batch_, row));
    if constexpr (uses(kC)) c_ = element(static_cast<Output const*>(arguments_.c), problem_.c);
    if constexpr (uses(kRowScale)) {
      in_.row_scale = of_batch(arguments_.row_scale, problem_.row_scale_batch_stride)[row];
    }
  }

  __device__ __forceinline__ void store(float sum) {
    in_.acc = sum * a_scale_ * b_scale_;
    if constexpr (uses(kBias)) in_.bias = float(bias_);
    if constexpr (uses(kC)) in_.c = float(c_);
    element(static_cast<Output*>(arguments_.d), problem_.d) = Output(Epilogue::apply(in_));
  }

 private:
  static __device__ constexpr bool uses(unsigned operand) { return Epilogue::kOperands & operand; }

  template <class T>
  __device__ __forceinline__ T* of_batch(T* first, int64_t stride_bytes) const {
    return advance_bytes(first, batch_ * stride_bytes);
  }

  template <class T>
  __device__ __forceinline__ T& element(T* first, Strides const& strides) const {
    return advance_bytes(of_batch(first, strides.batch), row_ * strides.row)[column_];
  }

  Problem const& problem_;
  Arguments const& arguments_;
  int batch_, row_, column_;
  float a_scale_, b_scale_;
  Output bias_, c_;
  EpilogueInputs in_;
};

}  // namespace cutjit::warp
