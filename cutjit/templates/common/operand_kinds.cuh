// The kinds of operand that an epilogue can have, and how one element of each is loaded or stored.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/epilogue_functions.cuh"
#include "common/memory.cuh"

namespace cutjit::epilogue {

// Those of D along which an operand varies.
enum Axes { kNoAxis, kRows, kColumns, kBothAxes };

template <Axes Along, bool IsRead, bool IsWritten>
struct Kind {
  static constexpr Axes kAxes = Along;
  static constexpr bool kIsRead = IsRead, kIsWrittenMatrix = IsWritten && Along == kBothAxes;
  static constexpr bool kIsReduced = IsWritten && Along != kBothAxes;
};

// Loading takes two steps, so that a kernel can start the first long before it needs the value: `fetch` gives
// the stored bits, and `widen` makes a float of them.
template <Axes Along>
struct OfAnyDtype : Kind<Along, true, false> {
  static __device__ __forceinline__ uint32_t fetch(EpilogueOperand const& operand, int batch, int row,
                                                   int column) {
    if (Along != kRows && !operand.pointer) return __float_as_uint(operand.value);
    int const index = Along == kRows ? row : Along == kColumns ? column : 0;
    void const* address =
        advance_bytes(operand.pointer, batch * operand.strides.batch + index * operand.strides.row);
    return operand.dtype == Dtype::kFloat32 ? *static_cast<uint32_t const*>(address)
                                            : *static_cast<uint16_t const*>(address);
  }

  static __device__ __forceinline__ float widen(EpilogueOperand const& operand, uint32_t bits) {
    float const half = __half2float(__ushort_as_half(bits));
    return operand.dtype == Dtype::kFloat16
               ? half
               : __uint_as_float(bits << 16 * (operand.dtype == Dtype::kBfloat16));
  }
};

using Scalar = OfAnyDtype<kNoAxis>;
using PerRow = OfAnyDtype<kRows>;
using PerColumn = OfAnyDtype<kColumns>;

template <class Element_, bool IsRead = true, bool IsWritten = false>
struct Matrix : Kind<kBothAxes, IsRead, IsWritten> {
  using Element = Element_;
  using Bits = std::conditional_t<sizeof(Element) == 4, uint32_t, uint16_t>;

  static __device__ __forceinline__ Element* at(EpilogueOperand const& operand, int batch, int row,
                                                int column) {
    return advance_bytes(static_cast<Element*>(operand.pointer),
                         batch * operand.strides.batch + row * operand.strides.row) +
           column;
  }

  static __device__ __forceinline__ uint32_t fetch(EpilogueOperand const& operand, int batch, int row,
                                                   int column) {
    return *reinterpret_cast<Bits const*>(at(operand, batch, row, column));
  }

  static __device__ __forceinline__ float widen(EpilogueOperand const&, uint32_t bits) {
    if constexpr (std::is_same_v<Element, __half>) return __half2float(__ushort_as_half(bits));
    return __uint_as_float(bits << 8 * (4 - sizeof(Element)));
  }
};

template <class Element>
using WrittenMatrix = Matrix<Element, false, true>;
template <class Element>
using UpdatedMatrix = Matrix<Element, true, true>;

// The epilogue gives a term of a reduction for each element of D; see reductions.cuh.
template <Axes Along>
struct Sum : Kind<Along, false, true> {
  static __device__ __forceinline__ float identity() { return 0.0f; }
  static __device__ __forceinline__ float join(float x, float y) { return __fadd_rn(x, y); }
};

template <Axes Along>
struct Amax : Kind<Along, false, true> {
  static __device__ __forceinline__ float identity() { return -INFINITY; }
  static __device__ __forceinline__ float join(float x, float y) { return epilogue::max(x, y); }
};

template <class... Kinds>
struct Operands {
  static constexpr int kCount = sizeof...(Kinds);
  // A reduction to a scalar starts as one for each row.
  static constexpr bool kReducesRows = ((Kinds::kIsReduced && Kinds::kAxes != kColumns) || ...);
  static constexpr bool kReducesColumns = ((Kinds::kIsReduced && Kinds::kAxes == kColumns) || ...);

  // How many are read along these axes.
  static __host__ __device__ constexpr int along(Axes axes) {
    return (0 + ... + (Kinds::kIsRead && Kinds::kAxes == axes));
  }

  // Calls `visit(kind, operand, index)` for each of a call's operands.
  template <class Call, class Visit>
  static __host__ __device__ __forceinline__ void for_each(Call& call, Visit visit) {
    if constexpr (kCount > 0) {
      int index = 0;
      ((visit(Kinds{}, call.operands[index], index), ++index), ...);
    }
  }
};

}  // namespace cutjit::epilogue
