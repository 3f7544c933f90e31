// Exact conversion of fp8 numbers to 16 bits, on every target.
#pragma once

#include "common/decode.cuh"

namespace cutjit {

// Bytes `2 * half` and `2 * half + 1` of a word, as a pair of `Element`s.
//
// e5m2 is the upper byte of a half. Before sm_89 there is no instruction for e4m3, but as with e2m1, its bits
// make the value times a power of two. Only the NaN code carries out of its magnitude, and that carry is
// spread over the exponent bits that a NaN still needs.
template <class Fp8, class Element>
__device__ __forceinline__ uint32_t widen_pair(uint32_t word, int half) {
  constexpr bool kIsHalf = std::is_same_v<Element, __half>;
  uint32_t const spread = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
  __half2 pair = bit_cast<__half2>(spread);
  if constexpr (std::is_same_v<Fp8, __nv_fp8_e4m3>) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
    constexpr int kGap = kIsHalf ? 1 : 4;
    uint32_t const magnitudes = (spread & 0x7F007F00) >> kGap;
    uint32_t const carries = (magnitudes + (0x01000100 >> kGap)) & 0x80008000 >> kGap;
    uint32_t const bits = (spread & 0x80008000) | (magnitudes + carries * ((1 << kGap) - 1));
    if constexpr (kIsHalf) {
      pair = __hmul2(bit_cast<__half2>(bits), __float2half2_rn(0x1p8f));
    } else {
      return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(bits), __float2bfloat162_rn(0x1p120f)));
    }
#else
    pair = __nv_cvt_fp8x2_to_halfraw2(word >> 16 * half, __NV_E4M3);
#endif
  }
  return kIsHalf ? bit_cast<uint32_t>(pair) : bit_cast<uint32_t>(__float22bfloat162_rn(__half22float2(pair)));
}

}  // namespace cutjit
