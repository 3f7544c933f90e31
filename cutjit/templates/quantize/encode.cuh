// From a run of floats to its scale and its packed codes, with the bits of tensors/quantize_torch.py.
#pragma once

#include <cuda_fp8.h>

#include "common/scale_rules.cuh"
#include "quantize/quotients.cuh"
#include "quantize/runs.cuh"

namespace cutjit::quantize {

// The e2m1 code of a magnitude below 6.6, in the lowest bits of a word whose bits from 23 up are rubbish.
//
// In binade e = 0, 1, 2 the values lie 2^e / 2 apart, and the code of q is q / (2^e / 2) + 2e. Adding q to a
// float whose last place is worth that much, and whose mantissa is 2e, works this out with one rounding, ties
// to even. The formulas of two binades agree within 1/8 of their border, so floor(0.45 q) will do for e.
__device__ __forceinline__ uint32_t e2m1_code(float q) {
  constexpr uint32_t kTwoTo22 = 0x4A800000, kTwoTo23 = 0x4B000000, kPerBinade = (1 << 23) + 2;
  uint32_t const binade = __float_as_uint(__fmaf_rz(q, 0.45f, 0x1p23f)) - kTwoTo23;
  return __float_as_uint(__fadd_rn(q, __uint_as_float(kTwoTo22 + binade * kPerBinade)));
}

// Packs a run as e2m1 codes, given a function from each value to its magnitude over the scale.
template <class Unscale>
__device__ __forceinline__ uint2 pack_e2m1(Run const& run, Unscale unscale) {
  uint32_t quads[4] = {};  // Four codes each, well below the rubbish.
#pragma unroll
  for (int i = kRunLength - 1; i >= 0; --i) {
    uint32_t const with_sign = __funnelshift_l(__float_as_uint(run[i]), quads[i / 4], 1);
    quads[i / 4] = with_sign * 8 + e2m1_code(unscale(run[i]));
  }
  return {__byte_perm(quads[0], quads[1], 0x5410), __byte_perm(quads[2], quads[3], 0x5410)};
}

// Packs a run as e4m3 codes, given a function from each value to itself over the scale.
template <class Unscale>
__device__ __forceinline__ uint4 pack_e4m3(Run const& run, Unscale unscale) {
  auto const pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({unscale(run[i]), unscale(run[i + 1])}, __NV_SATFINITE, __NV_E4M3);
  };
  auto const word = [&](int i) { return pair(i) | pair(i + 2) << 16; };
  return {word(0), word(4), word(8), word(12)};
}

// Each encoder gives `scale(amax, g)`, the block's scale byte, and `pack(run, amax, scale, g)`, which is used
// unless that byte is kNanScale.
struct Nvfp4Encoder {
  using Packed = uint2;
  static constexpr int kBlock = 16;
  static constexpr uint8_t kNanScale = kE4m3Nan;
  static constexpr bool kHasGlobalScale = true;

  static __device__ __forceinline__ uint8_t scale(float amax, float global_scale) {
    return nvfp4_scale_code(amax, global_scale);
  }

  // An extreme divisor is first brought into range with its numerators. The same rare branch clamps them,
  // which only a subnormal or saturated scale calls for.
  static __device__ __forceinline__ Packed pack(Run& run, float amax, uint8_t scale, float global_scale) {
    float divisor = __fmul_rn(e4m3_value(scale), global_scale);
    if (!(Quotients::takes(divisor) && amax <= 6.5f * divisor)) {
      bool const is_usable = divisor != 0.0f && isfinite(divisor);
      float const factor = is_usable ? copysignf(fabsf(divisor) < 1.0f ? 0x1p64f : 0x1p-64f, divisor) : 0.0f;
      divisor = is_usable ? __fmul_rn(divisor, factor) : 1.0f;
#pragma unroll
      for (float& value : run) value = fmaxf(fminf(value * factor, 6.0f * divisor), -6.0f * divisor);
    }
    Quotients const quotients(divisor);
    return pack_e2m1(run, [=](float value) { return fabsf(quotients.of(value)); });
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

  static __device__ __forceinline__ Packed pack(Run& run, float /* amax */, uint8_t scale,
                                                float /* global_scale */) {
    float const reciprocal = __uint_as_float(uint32_t(254 - scale) << 23);
    auto const unscale = [=](float value) { return __fmul_rn(value, reciprocal); };
    if constexpr (ElementBits == 4) {
      return pack_e2m1(run, [=](float value) { return fminf(fabsf(unscale(value)), 6.0f); });
    } else {
      return pack_e4m3(run, unscale);
    }
  }
};

}  // namespace cutjit::quantize
