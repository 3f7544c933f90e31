// Views of a call's operands: one batch or some rows of it, its strides in CuTe's terms, and the vectors
// that its epilogue reads.
#pragma once

#include <cute/layout.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "common/reductions.cuh"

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

template <class Epilogue>
CUTE_HOST_DEVICE CallOf<Epilogue> batch_of(CallOf<Epilogue> call, int64_t batch) {
  auto& [problem, arguments] = static_cast<Call&>(call);
  advance_batches(arguments.a, problem.a, batch);
  advance_batches(arguments.b, problem.b, batch);
  if constexpr (Epilogue::kGating == Gating::kPair) advance_batches(call.up.operand, call.up.strides, batch);
  advance(arguments.d, batch * problem.d.batch);
  Epilogue::Operands::for_each(call, [&](auto, EpilogueOperand& operand, int) {
    advance(operand.pointer, batch * operand.strides.batch);
  });
  problem.batch = 1;
  return call;
}

// A must be row-major. Its block scales stay where they are, as no pointer can name a row within their tiles.
template <class Epilogue, class Parts>
CUTE_DEVICE CallOf<Epilogue> rows_of(CallOf<Epilogue> call, int64_t first, int64_t count) {
  auto& [problem, arguments] = static_cast<Call&>(call);
  advance(arguments.a.data, first * problem.a.data.row);
  advance(arguments.a.global_scale.pointer, first * problem.a.global_scale.row);
  advance(arguments.d, first * problem.d.row);
  Epilogue::Operands::for_each(call, [&](auto kind, EpilogueOperand& operand, int) {
    if (kind.kIsReduced) {
      // These are partial results: a matrix of parts by the rows or the columns of D.
      advance(operand.pointer, kind.kAxes == epilogue::kColumns ? Parts::of_band(first) * operand.strides.row
                                                                : first * int64_t(sizeof(float)));
    } else if (kind.kAxes & epilogue::kRows) {
      advance(operand.pointer, first * operand.strides.row);
    }
  });
  problem.m = count;
  return call;
}

// Whether the MMA computes D^T = B A^T. A caller's D is row-major, so the kernel's is column-major then.
template <class Kernel>
inline constexpr bool kIsSwapped =
    cute::is_static_v<cute::tuple_element_t<0, cute::remove_pointer_t<typename Kernel::StrideD>>>;

// A caller's call as the MMA sees it. The strides of D and of the epilogue's operands hold either way.
template <class Kernel, class AnyCall>
CUTE_HOST_DEVICE AnyCall for_mma(AnyCall const& call) {
  AnyCall turned = call;
  if constexpr (kIsSwapped<Kernel>) {
    turned.problem.m = call.problem.n, turned.problem.n = call.problem.m;
    turned.problem.a = call.problem.b, turned.problem.b = call.problem.a;
    turned.arguments.a = call.arguments.b, turned.arguments.b = call.arguments.a;
  }
  return turned;
}

// Calls `visit(arguments, call)` with a mainloop's arguments, or with the gate's and then with up's. Up's
// call has its weights as B.
template <class Epilogue, class Arguments, class Visit>
CUTE_HOST_DEVICE void for_each_b(Arguments& mainloop, CallOf<Epilogue> const& call, Visit visit) {
  if constexpr (Epilogue::kGating == Gating::kPair) {
    Call of_up = call;
    of_up.arguments.b = call.up.operand, of_up.problem.b = call.up.strides;
    visit(mainloop.gate, call);
    visit(mainloop.up, of_up);
  } else {
    visit(mainloop, call);
  }
}

// Which operand CUTLASS loads as its C: the first matrix of D's dtype that is read. -1 if there is none.
template <class ElementD, class... Kinds>
CUTE_HOST_DEVICE constexpr int source_index(epilogue::Operands<Kinds...>) {
  using Element = cute::conditional_t<
      cute::is_same_v<ElementD, cutlass::half_t>, __half,
      cute::conditional_t<cute::is_same_v<ElementD, cutlass::bfloat16_t>, __nv_bfloat16, ElementD>>;
  bool const suits[] = {(cute::is_same_v<Kinds, epilogue::Matrix<Element>> ||
                         cute::is_same_v<Kinds, epilogue::UpdatedMatrix<Element>>)...,
                        true};
  int index = 0;
  while (!suits[index]) ++index;
  return index == int(sizeof...(Kinds)) ? -1 : index;
}

template <class Epilogue, class ElementD>
CUTE_HOST_DEVICE EpilogueOperand source_matrix(CallOf<Epilogue> const& call) {
  constexpr int kIndex = source_index<ElementD>(typename Epilogue::Operands{});
  EpilogueOperand source{};
  if constexpr (kIndex >= 0) source = call.operands[kIndex];
  return source;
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
inline constexpr bool kIsBlockScaled<Mainloop, cute::void_t<typename Mainloop::Sm1xxBlkScaledConfig>> = true;

// Whether the mainloop applies float32 scales, which run along K.
template <class Mainloop, class = void>
inline constexpr bool kIsBlockwise = false;

template <class Mainloop>
inline constexpr bool kIsBlockwise<Mainloop, cute::void_t<typename Mainloop::ScaleConfig>> = true;

// A dense layout of those, with an operand's own strides. CUTLASS holds them in an `int`.
template <class Layout>
CUTE_HOST_DEVICE Layout with_strides(Layout layout, Strides bytes) {
  cute::get<0, 1>(layout.stride()) = bytes.row / sizeof(float);
  cute::get<2>(layout.stride()) = bytes.batch / sizeof(float);
  return layout;
}

template <class Mainloop>
Error check_blockwise_strides(Problem const& problem) {
  if constexpr (kIsBlockwise<Mainloop>) {
    auto const reach = [&](Strides bytes, int64_t rows) {
      return (rows * bytes.row + problem.batch * bytes.batch + problem.k) / 4;
    };
    bool const fits =
        cute::max(reach(problem.a.scales, problem.m),
                  reach(problem.b.scales, problem.n / Mainloop::ScaleGranularityN + 1)) <= INT32_MAX;
    if (!fits) return "an operand's scales must span less than 8 GiB";
  }
  return nullptr;
}

template <class Mainloop>
int64_t scale_offset(Problem const& problem, int row, int k, int batch) {
  if constexpr (kIsBlockScaled<Mainloop>) {
    auto const shape = cute::make_shape(int(problem.m), int(problem.n), int(problem.k), int(problem.batch));
    return Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(shape)(row, k, batch);
  } else if constexpr (kIsBlockwise<Mainloop>) {
    auto const shape = cute::make_shape(int(problem.m), int(problem.n), int(problem.k), int(problem.batch));
    return with_strides(Mainloop::ScaleConfig::tile_atom_to_shape_SFB(shape), problem.b.scales)(row, k,
                                                                                                batch);
  } else {
    return -1;
  }
}

// What the leaves of a visitor tree read: the global scales, and then the epilogue's operands.
inline constexpr int kScaleOfA = 0, kScaleOfB = 1, kScaleOfUp = 2, kFirstOperand = 3;

template <class Epilogue>
using Sources = EpilogueOperands<kFirstOperand + Epilogue::Operands::kCount>;

CUTE_HOST_DEVICE EpilogueOperand as_operand(Factor const& scale, Strides const& strides) {
  return {const_cast<float*>(scale.pointer), scale.value, Dtype::kFloat32, strides};
}

template <class Epilogue>
CUTE_HOST_DEVICE Sources<Epilogue> sources_of(CallOf<Epilogue> const& call) {
  Sources<Epilogue> sources{{as_operand(call.arguments.a.global_scale, call.problem.a.global_scale),
                             as_operand(call.arguments.b.global_scale, call.problem.b.global_scale)}};
  if constexpr (Epilogue::kGating == Gating::kPair)
    sources.operands[kScaleOfUp] = as_operand(call.up.operand.global_scale, call.up.strides.global_scale);
  Epilogue::Operands::for_each(call, [&](auto, EpilogueOperand const& operand, int i) {
    sources.operands[kFirstOperand + i] = operand;
  });
  return sources;
}

// An element of a scalar or a vector, which is `value` throughout if it has no pointer.
CUTE_DEVICE float element_of(EpilogueOperand const& source, int index) {
  using Vector = epilogue::PerRow;
  return source.pointer ? Vector::widen(source, Vector::fetch(source, 0, index, 0)) : source.value;
}

}  // namespace cutjit::builder
