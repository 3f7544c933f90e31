// Quantising and decoding in one step: 16-bit values go to the FP4 values nearest them without ever being
// packed. The results are those of the quantisation kernel followed by `Decoder`, but for the sign of zero.
#pragma once

#include <type_traits>

#include "common/decode.cuh"
#include "common/scale_rules.cuh"

namespace cutjit {

template <class Element>
using PairOf = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;

__device__ __forceinline__ float2 widen(__half2 pair) { return __half22float2(pair); }
__device__ __forceinline__ float2 widen(__nv_bfloat162 pair) { return __bfloat1622float2(pair); }

// The largest magnitude among pairs of `Source` values; NaN if there is one.
template <class Source, int Count>
__device__ __forceinline__ float amax_of(uint32_t const (&pairs)[Count]) {
  using Pair = PairOf<Source>;
  Pair largest = __habs2(bit_cast<Pair>(pairs[0]));
#pragma unroll
  for (int i = 1; i < Count; ++i) largest = __hmax2_nan(largest, __habs2(bit_cast<Pair>(pairs[i])));
  return widen(__hmax2_nan(largest, __lowhigh2highlow(largest))).x;
}

// The nearest e2m1 value, saturating, with ties to the even code.
//
// With `unit` the power of two at or below |x|, and at least 1, e2m1 values lie unit / 2 apart. Adding a
// number whose last place is worth that much makes the hardware do the rounding.
__device__ __forceinline__ float nearest_e2m1(float x) {
  constexpr float kShifter = 0x1.8p22f;
  x = fminf(fmaxf(x, -6.0f), 6.0f);
  float const unit = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7F800000), 1.0f);
  return __fmaf_rn(unit, -kShifter, __fmaf_rn(unit, kShifter, x));
}

__device__ __forceinline__ __nv_bfloat162 nearest_e2m1(__nv_bfloat162 x) {
  using Pair = __nv_bfloat162;
  auto const both = [](float value) { return __float2bfloat162_rn(value); };
  constexpr float kShifter = 0x1.8p6f;
  x = __hmin2(__hmax2(x, both(-6.0f)), both(6.0f));
  Pair const unit = __hmax2(bit_cast<Pair>(bit_cast<uint32_t>(x) & 0x7F807F80), both(1.0f));
  return __hfma2(unit, both(-kShifter), __hfma2(unit, both(kShifter), x));
}

// Rounds the pairs of one block, given its amax and its row's global scale. The results have type `Element`,
// and are divided by Decoder<Format, Element>::kFactor. A block that holds NaN or infinity becomes all NaN.
template <class Format, class Source, ScaleRounding Rounding>
class BlockRounder;

template <class Source, ScaleRounding Rounding>
class BlockRounder<Nvfp4, Source, Rounding> {
 public:
  using Element = __half;

  __device__ __forceinline__ BlockRounder(float amax, float global_scale) {
    float const scale = e4m3_value(nvfp4_scale_code(amax, global_scale));
    divisor_ = __fmul_rn(scale, global_scale);
    multiplier_ = divisor_ == 0.0f ? 0.0f : scale / Decoder<Nvfp4, Element>::kFactor;
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t pair) const {
    float2 const x = widen(bit_cast<PairOf<Source>>(pair));
    return bit_cast<uint32_t>(__floats2half2_rn(nearest_e2m1(__fdiv_rn(x.x, divisor_)) * multiplier_,
                                                nearest_e2m1(__fdiv_rn(x.y, divisor_)) * multiplier_));
  }

 private:
  float divisor_, multiplier_;
};

template <class Source, ScaleRounding Rounding>
class BlockRounder<Mxfp4, Source, Rounding> {
 public:
  using Element = __nv_bfloat16;

  __device__ __forceinline__ BlockRounder(float amax, float /* global_scale */) {
    uint8_t const code = mx_scale_code<4, Rounding>(amax);
    inverse_ = bit_cast<Pair>(uint32_t(254 - code) * 0x00800080);
    scale_ = broadcast(Decoder<Mxfp4, Element>::multipliers(code), 0);
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t pair) const {
    Pair rounded;
    if constexpr (std::is_same_v<Source, Element>) {
      rounded = nearest_e2m1(__hmul2(bit_cast<Pair>(pair), inverse_));
    } else {
      float2 const x = widen(bit_cast<PairOf<Source>>(pair));
      float const inverse = __low2float(inverse_);
      rounded = __floats2bfloat162_rn(nearest_e2m1(x.x * inverse), nearest_e2m1(x.y * inverse));
    }
    return bit_cast<uint32_t>(__hmul2(rounded, scale_));
  }

 private:
  using Pair = __nv_bfloat162;
  Pair inverse_, scale_;
};

}  // namespace cutjit
