// A lane's elements of D and of the epilogue's matrices, read and written straight from registers.
#pragma once

#include "common/decode.cuh"
#include "common/epilogue.cuh"

namespace cutjit::hopper {

// Predicated by hand: the compiler would branch around each access and its arithmetic.
template <int Bytes>
__device__ __forceinline__ void store_if(bool really, void* address, uint32_t low, uint32_t high = 0) {
#define CUTJIT_STORE_IF(access)                                                                             \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global." access "; }" ::"l"(address), "r"(low), \
               "r"(high), "r"(uint32_t(really))                                                             \
               : "memory")
  if constexpr (Bytes == 1) CUTJIT_STORE_IF("b8 [%0], %1");
  if constexpr (Bytes == 2) CUTJIT_STORE_IF("b16 [%0], %1");
  if constexpr (Bytes == 4) CUTJIT_STORE_IF("b32 [%0], %1");
  if constexpr (Bytes == 8) CUTJIT_STORE_IF("v2.b32 [%0], {%1, %2}");
#undef CUTJIT_STORE_IF
}

// The zeros tell ptxas that the registers' earlier values are dead.
template <int Bytes>
__device__ __forceinline__ uint2 load_if(bool really, void const* address) {
  uint2 words{};
#define CUTJIT_LOAD_IF(access)                                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global." access "; }" \
               : "+r"(words.x), "+r"(words.y)                                     \
               : "l"(address), "r"(uint32_t(really))                              \
               : "memory")
  if constexpr (Bytes == 2) CUTJIT_LOAD_IF("u16 %0, [%2]");
  if constexpr (Bytes == 4) CUTJIT_LOAD_IF("b32 %0, [%2]");
  if constexpr (Bytes == 8) CUTJIT_LOAD_IF("v2.b32 {%0, %1}, [%2]");
#undef CUTJIT_LOAD_IF
  return words;
}

// Two values as adjacent elements of 8 or 16 bits.
template <class Element>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  if constexpr (sizeof(Element) == 1) return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// A lane's rows of a matrix, one after the other: two adjacent ones in every `ChunkStep`-th chunk of eight.
// Given their numbers instead, the compiler would keep every row's offset from one tile to the next.
template <int ChunkStep>
class RowWalk {
 public:
  RowWalk() = default;
  __device__ __forceinline__ RowWalk(void* matrix, Strides const& strides, int element_bytes, int batch,
                                     int row, int column)
      : row_(static_cast<char*>(matrix) + batch * strides.batch + row * strides.row +
             int64_t(column) * element_bytes) {}

  template <class Element>
  __device__ __forceinline__ Element* row() const {
    return reinterpret_cast<Element*>(row_);
  }

  // Goes on from the lane's i-th row.
  __device__ __forceinline__ void leave(int i, Strides const& strides) {
    row_ += (i % 2 ? 8 * ChunkStep - 1 : 1) * strides.row;
  }

 private:
  char* row_;
};

// Where a lane's `Width` adjacent columns in one slab lie in a row. They are in its registers in the opposite
// order if they are `swapped`. With `Together` they are aligned as a whole, and all inside D or all outside.
template <int Width, bool Together>
struct Span {
  static constexpr bool kIsPair = Width == 2 && Together;
  int first, room;
  bool swapped;

  __device__ __forceinline__ int place(int i) const { return Width == 2 ? i ^ swapped : 0; }
  __device__ __forceinline__ bool has(int i) const { return (kIsPair ? 0 : place(i)) < room; }

  template <class Element>
  __device__ __forceinline__ void store(bool has_row, Element* row, float const (&values)[Width]) const {
    constexpr int kBytes = sizeof(Element);
    if constexpr (kIsPair && kBytes == 4) {
      store_if<8>(has_row && has(0), row + first, __float_as_uint(swapped ? values[1] : values[0]),
                  __float_as_uint(swapped ? values[0] : values[1]));
    } else if constexpr (kIsPair) {
      uint32_t const pair = pack<Element>(values[0], values[1]);
      store_if<2 * kBytes>(has_row && has(0), row + first,
                           kBytes == 2 ? __funnelshift_l(pair, pair, 16 * swapped)
                                       : __byte_perm(pair, 0, swapped ? 0x01 : 0x10));
    } else {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        uint32_t const bits = kBytes == 4 ? __float_as_uint(values[i]) : pack<Element>(values[i], 0);
        store_if<kBytes>(has_row && has(i), row + first + place(i), bits);
      }
    }
  }

  template <class Element>
  __device__ __forceinline__ uint2 fetch(bool has_row, Element const* row) const {
    if constexpr (kIsPair) return load_if<2 * sizeof(Element)>(has_row && has(0), row + first);
    uint2 words{load_if<sizeof(Element)>(has_row && has(0), row + first + place(0)).x, 0};
    if constexpr (Width == 2) words.y = load_if<sizeof(Element)>(has_row && has(1), row + first + place(1)).x;
    return words;
  }

  // Of value i, in the low bits of a word.
  template <class Element>
  __device__ __forceinline__ uint32_t bits(uint2 fetched, int i) const {
    if constexpr (kIsPair && sizeof(Element) == 2) return fetched.x >> 16 * place(i);
    return (kIsPair ? place(i) : i) ? fetched.y : fetched.x;
  }
};

// Whether each of the epilogue's matrices can be read and written two elements at a time.
template <class Epilogue>
__device__ __forceinline__ bool are_pairs_aligned(CallOf<Epilogue> const& call) {
  bool result = true;
  Epilogue::Operands::for_each(call, [&](auto kind, EpilogueOperand const& matrix, int) {
    using Kind = decltype(kind);
    if constexpr (Kind::kAxes == epilogue::kBothAxes)
      result &= (uintptr_t(matrix.pointer) | matrix.strides.row | matrix.strides.batch) %
                    (2 * sizeof(typename Kind::Element)) ==
                0;
  });
  return result;
}

// Starts a tile of each matrix that the epilogue reads on its way to the L2. By `Threads` threads.
template <class Epilogue, int Columns, int Threads>
__device__ __forceinline__ void prefetch_matrices(CallOf<Epilogue> const& call, int batch, int first_row,
                                                  int row_end, int first_column) {
  Epilogue::Operands::for_each(call, [&](auto kind, EpilogueOperand const& matrix, int) {
    using Kind = decltype(kind);
    if constexpr (epilogue::kIsReadAlong<Kind, epilogue::kBothAxes>) {
      constexpr int kLineColumns = 128 / sizeof(typename Kind::Element),
                    kLines = (Columns - 1) / kLineColumns + 1;
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < (row_end - first_row) * kLines; i += Threads) {
        int const column = first_column + i % kLines * kLineColumns;
        if (column < call.problem.n) prefetch_to_l2(kind.at(matrix, batch, first_row + i / kLines, column));
      }
    }
  });
}

}  // namespace cutjit::hopper
