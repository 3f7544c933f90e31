// Many IEEE divisions by one number: the steps that the compiler takes, with the reciprocal shared.
#pragma once

namespace cutjit::quantize {

// The steps need their remainder to be exact, and so a divisor that is far from both ends of float's range. A
// quotient that is zero may have either sign.
class Quotients {
 public:
  static __device__ __forceinline__ bool takes(float divisor) {
    return divisor >= 0x1p-60f && divisor <= 0x1p60f;
  }

  __device__ __forceinline__ explicit Quotients(float divisor) : divisor_(divisor) {
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(divisor));
    reciprocal_ = __fmaf_rn(__fmaf_rn(-divisor, estimate, 1.0f), estimate, estimate);
  }

  __device__ __forceinline__ float of(float value) const {
    float const quotient = __fmul_rn(value, reciprocal_);
    return __fmaf_rn(__fmaf_rn(-divisor_, quotient, value), reciprocal_, quotient);
  }

 private:
  float divisor_, reciprocal_;
};

}  // namespace cutjit::quantize
