// The warp's operator in CUTLASS's mainloop, for each pairing of 16-bit and fp8 operands.
#pragma once

#include <cutlass/arch/mma.h>
#include <cutlass/gemm/warp/mma_tensor_op.h>

#include "common/widen.cuh"

namespace cutjit::sm80_dense {

using cutlass::gemm::GemmShape;

// CUDA's type for one of CUTLASS's.
template <class Element>
using Native = std::conditional_t<
    sizeof(Element) == 2, std::conditional_t<std::is_same_v<Element, cutlass::half_t>, __half, __nv_bfloat16>,
    std::conditional_t<std::is_same_v<Element, cutlass::float_e5m2_t>, __nv_fp8_e5m2, __nv_fp8_e4m3>>;

template <class A, class B, class Math = cutlass::arch::OpMultiplyAdd>
using Instruction = cutlass::arch::Mma<GemmShape<16, 8, 32 / sizeof(A)>, 32, A, cutlass::layout::RowMajor, B,
                                       cutlass::layout::ColumnMajor, float, cutlass::layout::RowMajor, Math>;

// The mainloop promotes the sums itself, so CUTLASS need not.
template <class A, class B>
using Fp8Instruction = Instruction<A, B, cutlass::arch::OpMultiplyAddFastAccum>;

// The fp8 instruction as two of float16, for targets that lack it. Each takes four elements along K from a
// lane. They are not the four that it expects, which does not matter, as both operands agree. The compiler
// shares the conversions among a warp's instructions.
template <class A, class B>
struct WidenedInstruction : Fp8Instruction<A, B> {
  using Base = Fp8Instruction<A, B>;
  using Halves = Instruction<cutlass::half_t, cutlass::half_t>;
  using Sums = typename Base::FragmentC;

  __device__ __forceinline__ void operator()(Sums& d, typename Base::FragmentA const& a,
                                             typename Base::FragmentB const& b, Sums const& c) const {
    auto const rows = bit_cast<uint4>(a);
    auto const columns = bit_cast<uint2>(b);
    multiply(d, rows.x, rows.y, columns.x, c);
    multiply(d, rows.z, rows.w, columns.y, d);
  }

 private:
  static __device__ __forceinline__ void multiply(Sums& d, uint32_t top, uint32_t bottom, uint32_t column,
                                                  Sums const& c) {
    uint4 const a{widen_pair<Native<A>, __half>(top, 0), widen_pair<Native<A>, __half>(bottom, 0),
                  widen_pair<Native<A>, __half>(top, 1), widen_pair<Native<A>, __half>(bottom, 1)};
    uint2 const b{widen_pair<Native<B>, __half>(column, 0), widen_pair<Native<B>, __half>(column, 1)};
    Halves{}(d, bit_cast<Halves::FragmentA>(a), bit_cast<Halves::FragmentB>(b), c);
  }
};

template <class Config>
using InstructionOf = std::conditional_t<
    sizeof(typename Config::A) == 2, Instruction<typename Config::A, typename Config::A>,
    std::conditional_t<Config::kHasFp8Mma, Fp8Instruction<typename Config::A, typename Config::B>,
                       WidenedInstruction<typename Config::A, typename Config::B>>>;

template <class Config>
using TensorOp = cutlass::gemm::warp::MmaTensorOp<
    GemmShape<Config::kWarpM, Config::kWarpN, Config::kTileK>, typename Config::A,
    cutlass::layout::RowMajorTensorOpMultiplicandCrosswise<8 * sizeof(typename Config::A), Config::kTileK>,
    typename Config::B,
    cutlass::layout::ColumnMajorTensorOpMultiplicandCrosswise<8 * sizeof(typename Config::B), Config::kTileK>,
    float, cutlass::layout::RowMajor,
    cutlass::gemm::warp::MmaTensorOpPolicy<InstructionOf<Config>, cutlass::MatrixShape<1, 1>>>;

template <class Config>
struct WarpMma : TensorOp<Config> {
  using Base = TensorOp<Config>;

  // Widens an fp8 B that meets a 16-bit A. `ldmatrix` gives lane t of a quad elements 4t to 4t + 3 of 16, and
  // the instruction wants 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ __forceinline__ void transform(typename Base::TransformedFragmentA& a,
                                            typename Base::TransformedFragmentB& b,
                                            typename Base::FragmentA const& loaded_a,
                                            typename Base::FragmentB const& loaded_b) const {
    using A = Native<typename Config::A>;
    using B = Native<typename Config::B>;
    a = loaded_a;
    if constexpr (sizeof(A) == sizeof(B)) {
      b = loaded_b;
    } else {
      int const t = threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < Config::kWarpN / 8; ++i) {
        uint32_t const loaded = reinterpret_cast<uint32_t const*>(&loaded_b)[i];
        uint32_t const own = __byte_perm(__shfl_sync(~0u, loaded, t / 2, 4),
                                         __shfl_sync(~0u, loaded, t / 2 + 2, 4), t % 2 ? 0x7632 : 0x5410);
        reinterpret_cast<uint2*>(&b)[i] = {widen_pair<B, A>(own, 0), widen_pair<B, A>(own, 1)};
      }
    }
  }
};

}  // namespace cutjit::sm80_dense
