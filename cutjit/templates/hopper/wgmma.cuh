// wgmma with the weights in registers and the tokens in shared memory. Only the device's pass includes it.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

namespace cutjit::hopper {

template <class Mma>
constexpr int kMmaWidth = 2 * std::extent_v<typename Mma::CRegisters>;

// Descriptors count in units of 16 bytes, within the block's own shared memory.
__device__ __forceinline__ uint32_t units_of(uint8_t const* tokens) {
  return cute::cast_smem_ptr_to_uint(tokens) / 16 & 0x3FFF;
}

// K-major with the 128-byte swizzle: eight rows take 1024 bytes, and the leading offset is not used.
__device__ __forceinline__ uint64_t describe_tokens(uint32_t units) {
  return uint64_t(cute::SM90::GMMA::LayoutType::B128) << 62 | uint64_t(1024 / 16) << 32 | units;
}

template <class Mma, size_t... I>
__device__ __forceinline__ void multiply_add(uint32_t const (&weights)[4], uint64_t tokens, float* sums,
                                             bool adds, std::index_sequence<I...>) {
  Mma::fma(weights[0], weights[1], weights[2], weights[3], tokens, sums[I]...,
           cute::SM90::GMMA::ScaleOut(adds));
}

// Into as many of the first `sums` as the atom has. Unless it `adds`, it overwrites them.
template <class Mma>
__device__ __forceinline__ void multiply_add(uint32_t const (&weights)[4], uint64_t tokens, float* sums,
                                             bool adds = true) {
  multiply_add<Mma>(weights, tokens, sums, adds, std::make_index_sequence<kMmaWidth<Mma> / 2>{});
}

// Keeps the compiler from moving work on these registers in among the wgmmas, which would serialise them.
template <class Registers>
__device__ __forceinline__ void pin(Registers& registers) {
  if constexpr (std::is_array_v<Registers>) {
#pragma unroll
    for (auto& part : registers) pin(part);
  } else {
    cute::warpgroup_fence_operand(registers);
  }
}

}  // namespace cutjit::hopper
