// Views of a call's operands: one batch or some rows of it, its strides in CuTe's terms, and the vectors
// that its epilogue reads.
#pragma once

#include <cute/layout.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "common/group_list.cuh"

namespace cutjit::builder {

// Moves a pointer on by some bytes. A null one stays null.
template <class T>
CUTE_HOST_DEVICE void advance(T*& pointer, int64_t bytes) {
  if (pointer) pointer = (T*)((char const*)pointer + bytes);
}

CUTE_HOST_DEVICE void advance_batches(Operand& operand, OperandStrides const& strides, int64_t batches) {
  advance(operand.data, batches * strides.data.batch);
  advance(operand.scales, batches * strides.scales.batch);
  advance(operand.global_scale.pointer, batches * strides.global_scale.batch);
}

CUTE_HOST_DEVICE Call batch_of(Call call, int64_t batch) {
  auto& [problem, arguments] = call;
  advance_batches(arguments.a, problem.a, batch);
  advance_batches(arguments.b, problem.b, batch);
  advance(arguments.c, batch * problem.c.batch);
  advance(arguments.d, batch * problem.d.batch);
  advance(arguments.alpha.pointer, batch * problem.alpha_batch_stride);
  advance(arguments.beta.pointer, batch * problem.beta_batch_stride);
  advance(arguments.bias, batch * problem.bias_batch_stride);
  advance(arguments.col_scale, batch * problem.col_scale_batch_stride);
  advance(arguments.row_scale, batch * problem.row_scale_batch_stride);
  problem.batch = 1;
  return call;
}

// A must be row-major. Its block scales stay where they are, as no pointer can name a row within their tiles.
CUTE_HOST_DEVICE Call rows_of(Call call, int64_t first, int64_t count) {
  auto& [problem, arguments] = call;
  advance(arguments.a.data, first * problem.a.data.row);
  advance(arguments.a.global_scale.pointer, first * problem.a.global_scale.row);
  advance(arguments.c, first * problem.c.row);
  advance(arguments.d, first * problem.d.row);
  advance(arguments.row_scale, first * sizeof(float));
  problem.m = count;
  return call;
}

// `Stride` has the modes (M or N, K, L), and a static 1 in the contiguous one.
template <class Element, class Stride>
CUTE_HOST_DEVICE Stride element_strides(Strides bytes) {
  constexpr int kBits = cute::sizeof_bits_v<Element>;
  constexpr int kLeading = cute::is_static_v<cute::tuple_element_t<0, Stride>> ? 1 : 0;
  Stride stride{};
  cute::get<kLeading>(stride) = bytes.row * 8 / kBits;
  if constexpr (!cute::is_static_v<cute::tuple_element_t<2, Stride>>) {
    cute::get<2>(stride) = bytes.batch * 8 / kBits;
  }
  return stride;
}

template <class Mainloop, class = void>
inline constexpr bool kIsBlockScaled = false;

template <class Mainloop>
inline constexpr bool kIsBlockScaled<Mainloop, cute::void_t<typename Mainloop::ElementSF>> = true;

template <class Mainloop>
int64_t scale_offset(Problem const& problem, int row, int k, int batch) {
  if constexpr (kIsBlockScaled<Mainloop>) {
    auto const shape = cute::make_shape(int(problem.m), int(problem.n), int(problem.k), int(problem.batch));
    return Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(shape)(row, k, batch);
  } else {
    return -1;
  }
}

// A scalar or a vector, as the epilogue sees it: in memory if there is a pointer, else `value` throughout.
struct Source {
  void const* pointer;
  Strides strides;
  float value;

  template <class Element>
  CUTE_DEVICE float read(int64_t index) const {
    if (!pointer) return value;
    return float(*reinterpret_cast<Element const*>(static_cast<char const*>(pointer) + index * strides.row));
  }
};

struct Sources {
  Source a_global_scale, b_global_scale, alpha, beta, bias, col_scale, row_scale;
};

template <class ElementD>
CUTE_HOST_DEVICE Sources sources_of(Call const& call) {
  auto const& [problem, in] = call;
  return {{in.a.global_scale.pointer, problem.a.global_scale, in.a.global_scale.value},
          {in.b.global_scale.pointer, problem.b.global_scale, in.b.global_scale.value},
          {in.alpha.pointer, {0, problem.alpha_batch_stride}, in.alpha.value},
          {in.beta.pointer, {0, problem.beta_batch_stride}, in.beta.value},
          {in.bias, {sizeof(ElementD), problem.bias_batch_stride}, 0},
          {in.col_scale, {sizeof(float), problem.col_scale_batch_stride}, 0},
          {in.row_scale, {sizeof(float), problem.row_scale_batch_stride}, 0}};
}

}  // namespace cutjit::builder
