// From a run of floats to its scale and its packed codes, with the bits of cutjit/runtime/quantize_torch.py.
#pragma once

#include <cuda_fp8.h>

#include "common/scale_rules.cuh"
#include "quantize/runs.cuh"

namespace cutjit::quantize {

// Packs a run as e2m1 codes, given a function from each magnitude to that magnitude over its scale.
//
// As a function of the magnitude q, the code is the least of 2q, q + 2, q/2 + 4 and 7, rounded to the nearest
// even. Rounding is monotonic, so each line can be rounded alone, and adding 2^23 does that within its one
// FMA, leaving the code in the float's lowest bits. The bits of 2^23 are shifted along with the codes, and
// their known sum is taken off at the end. A NaN, which only an overflow makes, loses every minimum to 7.
template <class Unscale>
__device__ __forceinline__ uint2 pack_e2m1(Run const& run, Unscale unscale) {
  constexpr float kShifter = 0x1p23f;
  constexpr uint32_t kShifterBits = 0x4B000000;
  uint32_t words[2] = {};
#pragma unroll
  for (int i = kRunLength - 1; i >= 0; --i) {
    float const q = unscale(fabsf(run[i]));
    float const code = fminf(fminf(__fmaf_rn(q, 2.0f, kShifter), __fadd_rn(q, kShifter + 2)),
                             fminf(__fmaf_rn(q, 0.5f, kShifter + 4), kShifter + 7));
    uint32_t const with_sign = __funnelshift_l(__float_as_uint(run[i]), words[i / 8], 1);
    words[i / 8] = with_sign * 8 + __float_as_uint(code);
  }
  return {words[0] - kShifterBits * 0x11111111, words[1] - kShifterBits * 0x11111111};
}

// Each encoder gives `scale(amax, g)`, the block's scale byte, and `pack(run, scale, g)`, which is used
// unless that byte is kNanScale.
struct Nvfp4Encoder {
  using Packed = uint2;
  static constexpr int kBlock = 16;
  static constexpr uint8_t kNanScale = kE4m3Nan;
  static constexpr bool kHasGlobalScale = true;

  static __device__ __forceinline__ uint8_t scale(float amax, float global_scale) {
    return nvfp4_scale_code(amax, global_scale);
  }

  // These are the steps of the compiler's IEEE division, with the reciprocal shared by the whole block. They
  // need the remainder to be exact, so an extreme divisor is first brought into range with its numerators.
  static __device__ __forceinline__ Packed pack(Run& run, uint8_t scale, float global_scale) {
    float divisor = __fmul_rn(e4m3_value(scale), global_scale);
    if (!(divisor >= 0x1p-60f && divisor <= 0x1p60f)) {
      bool const is_usable = divisor > 0.0f && isfinite(divisor);
      float const factor = !is_usable ? 0.0f : divisor < 1.0f ? 0x1p64f : 0x1p-64f;
      divisor = is_usable ? __fmul_rn(divisor, factor) : 1.0f;
#pragma unroll
      for (float& value : run) value = __fmul_rn(value, factor);
    }
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(divisor));
    float const reciprocal = __fmaf_rn(__fmaf_rn(-divisor, estimate, 1.0f), estimate, estimate);
    return pack_e2m1(run, [=](float magnitude) {
      float const quotient = __fmul_rn(magnitude, reciprocal);
      return __fmaf_rn(__fmaf_rn(-divisor, quotient, magnitude), reciprocal, quotient);
    });
  }
};

template <int ElementBits, ScaleRounding Rounding>
struct MxEncoder {
  using Packed = std::conditional_t<ElementBits == 4, uint2, uint4>;
  static constexpr int kBlock = 32;
  static constexpr uint8_t kNanScale = kE8m0Nan;
  static constexpr bool kHasGlobalScale = false;

  static __device__ __forceinline__ uint8_t scale(float amax, float /* global_scale */) {
    return mx_scale_code<ElementBits, Rounding>(amax);
  }

  static __device__ __forceinline__ Packed pack(Run& run, uint8_t scale, float /* global_scale */) {
    float const reciprocal = __uint_as_float(uint32_t(254 - scale) << 23);
    auto const unscale = [=](float value) { return __fmul_rn(value, reciprocal); };
    if constexpr (ElementBits == 4) {
      return pack_e2m1(run, unscale);
    } else {
      auto const pair = [&](int i) -> uint32_t {
        return __nv_cvt_float2_to_fp8x2({unscale(run[i]), unscale(run[i + 1])}, __NV_SATFINITE, __NV_E4M3);
      };
      auto const word = [&](int i) { return pair(i) | pair(i + 2) << 16; };
      return {word(0), word(4), word(8), word(12)};
    }
  }
};

}  // namespace cutjit::quantize
