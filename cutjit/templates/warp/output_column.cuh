// Finishes elements of one column of D: global scales, epilogue, rounding and store.
#pragma once

#include "common/group_list.cuh"
#include "common/inline_epilogue.cuh"
#include "common/memory.cuh"

namespace cutjit::warp {

__device__ __forceinline__ int64_t global_scale_offset(OperandStrides const& strides, int batch, int row) {
  return batch * strides.global_scale.batch + row * strides.global_scale.row;
}

// The loads are steps of their own, so that a kernel can start them long before it has the sums.
template <class Output, class Epilogue>
class OutputColumn {
 public:
  struct Row {
    int index;
    float a_scale, row_scale;
    Output c;
  };

  __device__ __forceinline__ OutputColumn(Call const& call, int batch, int column)
      : problem_(call.problem), arguments_(call.arguments), batch_(batch), column_(column) {}

  __device__ __forceinline__ void load(int bias_index) {
    b_scale_ = read(arguments_.b.global_scale, global_scale_offset(problem_.b, batch_, column_));
    if constexpr (uses(kAlpha)) in_.alpha = read(arguments_.alpha, batch_ * problem_.alpha_batch_stride);
    if constexpr (uses(kBeta)) in_.beta = read(arguments_.beta, batch_ * problem_.beta_batch_stride);
    if constexpr (uses(kBias)) {
      bias_ = of_batch(static_cast<Output const*>(arguments_.bias), problem_.bias_batch_stride)[bias_index];
    }
    if constexpr (uses(kColScale)) {
      in_.col_scale = of_batch(arguments_.col_scale, problem_.col_scale_batch_stride)[column_];
    }
  }

  __device__ __forceinline__ Row load_row(int index) const {
    Row row{index, read(arguments_.a.global_scale, global_scale_offset(problem_.a, batch_, index))};
    if constexpr (uses(kC)) row.c = element(static_cast<Output const*>(arguments_.c), problem_.c, index);
    if constexpr (uses(kRowScale)) {
      row.row_scale = of_batch(arguments_.row_scale, problem_.row_scale_batch_stride)[index];
    }
    return row;
  }

  __device__ __forceinline__ void store(Row const& row, float sum) {
    in_.acc = sum * row.a_scale * b_scale_;
    in_.row_scale = row.row_scale;
    if constexpr (uses(kBias)) in_.bias = float(bias_);
    if constexpr (uses(kC)) in_.c = float(row.c);
    element(static_cast<Output*>(arguments_.d), problem_.d, row.index) = Output(Epilogue::apply(in_));
  }

 private:
  static __device__ constexpr bool uses(unsigned operand) { return Epilogue::kOperands & operand; }

  template <class T>
  __device__ __forceinline__ T* of_batch(T* first, int64_t stride_bytes) const {
    return advance_bytes(first, batch_ * stride_bytes);
  }

  template <class T>
  __device__ __forceinline__ T& element(T* first, Strides const& strides, int row) const {
    return advance_bytes(of_batch(first, strides.batch) + column_, row * strides.row)[0];
  }

  Problem const& problem_;
  Arguments const& arguments_;
  int batch_, column_;
  float b_scale_;
  Output bias_;
  EpilogueInputs in_;
};

}  // namespace cutjit::warp
