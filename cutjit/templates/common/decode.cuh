// Exact decoding of e2m1 codes and their block scales to pairs of 16-bit floats.
//
// An e2m1 code dropped into the sign bit and the lowest exponent bits of a wider float is that float's
// encoding of the same number times a power of two, subnormals included. So decoding is moving bits, and one
// multiply applies the block scale and makes up for the power. e2m1 times e4m3 has six significant bits,
// which both 16-bit types hold.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

namespace cutjit {

struct Nvfp4 {
  static constexpr int kBlock = 16;
};

struct Mxfp4 {
  static constexpr int kBlock = 32;
};

template <class To, class From>
__device__ __forceinline__ To bit_cast(From const& from) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<To const&>(from);
}

// The bits of `ones` where `mask` is set and of `zeros` elsewhere, in one instruction.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(ones), "r"(zeros), "r"(mask));
  return result;
}

// Pair j gets codes j and j + 4 of `word`, times 2^-14.
//
// A half's high byte must read s000eem0. `even` and `odd` bring the four low and the four high nibbles to
// that form at once, with stray bits where the zeros belong.
__device__ __forceinline__ void unpack(uint32_t word, __half2 (&pairs)[4]) {
  constexpr uint32_t kSigns = 0x80808080, kKept = 0x8E008E00;
  uint32_t const even = select_bits(kSigns, word << 4, word << 1);
  uint32_t const odd = select_bits(kSigns, word, word >> 3);
  pairs[0] = bit_cast<__half2>((even << 8) & kKept);
  pairs[1] = bit_cast<__half2>((odd << 8) & kKept);
  pairs[2] = bit_cast<__half2>(even & kKept);
  pairs[3] = bit_cast<__half2>(odd & kKept);
}

// Pair j gets codes j and j + 4 of `word`, times 2^-126.
//
// A bfloat16 wants the magnitude 6 bits up and the sign 12 bits up. The two shifted copies of a lone nibble
// do not overlap, so one multiply makes both.
__device__ __forceinline__ void unpack(uint32_t word, __nv_bfloat162 (&pairs)[4]) {
  constexpr uint32_t kLow = 0x000F000F, kTwoShifts = (1 << 12) + (1 << 6), kKept = 0x81C081C0;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    uint32_t const nibbles = (word >> (j / 2 * 8)) & (kLow << (j % 2 * 4));
    pairs[j] = bit_cast<__nv_bfloat162>((nibbles * (kTwoShifts >> (j % 2 * 4))) & kKept);
  }
}

// The values of two e4m3 codes.
__device__ __forceinline__ __half2 e4m3_pair(uint16_t codes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  // There is no instruction for it. As with e2m1, the bits make the value times 2^-8. Only the NaN code
  // carries out of its magnitude, which sets the last exponent bit that a NaN needs.
  uint32_t const spread = __byte_perm(codes, 0, 0x4140), magnitudes = (spread & 0x007F007F) << 7;
  uint32_t const bits = magnitudes | ((magnitudes + 0x00800080) & 0x40004000) | (spread & 0x00800080) << 8;
  return __hmul2(bit_cast<__half2>(bits), __float2half2_rn(0x1p8f));
#else
  return __half2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
#endif
}

// Applies block scales to what `unpack` gives.
//
//   multipliers(codes)        turns two scale bytes into a pair of multipliers;
//   scale(pair, multiplier)   gives the pair's true values, divided by kFactor, for a multiplier that
//                             `broadcast` has put in both halves.
template <class Format, class Element>
struct Decoder;

template <>
struct Decoder<Nvfp4, __half> {
  using Pair = __half2;
  // 2^7 is as much of the 2^14 as the largest scale, 448, can carry.
  static constexpr float kFactor = 0x1p7f;

  static __device__ __forceinline__ Pair multipliers(uint16_t codes) {
    return __hmul2(e4m3_pair(codes), __float2half2_rn(0x1p7f));
  }
  static __device__ __forceinline__ uint32_t scale(Pair pair, Pair multiplier) {
    return bit_cast<uint32_t>(__hmul2(pair, multiplier));
  }
};

template <>
struct Decoder<Nvfp4, __nv_bfloat16> {
  using Pair = __nv_bfloat162;
  // 2^119 is as much of the 2^126 as the largest scale can carry.
  static constexpr float kFactor = 0x1p7f;

  static __device__ __forceinline__ Pair multipliers(uint16_t codes) {
    float2 const scales = __half22float2(e4m3_pair(codes));
    return __floats2bfloat162_rn(scales.x * 0x1p119f, scales.y * 0x1p119f);
  }
  static __device__ __forceinline__ uint32_t scale(Pair pair, Pair multiplier) {
    return bit_cast<uint32_t>(__hmul2(pair, multiplier));
  }
};

// There is none for __half, which lacks the range of e8m0.
template <>
struct Decoder<Mxfp4, __nv_bfloat16> {
  using Pair = __nv_bfloat162;
  static constexpr float kFactor = 1.0f;

  // A code is a bfloat16's exponent field, but for two: 0 means the subnormal 2^-127, and 255 means NaN.
  // The maximum mends the first. Adding zero times itself leaves a finite number alone, and turns the
  // infinity that 255 would be into NaN.
  static __device__ __forceinline__ Pair multipliers(uint16_t codes) {
    Pair const powers = bit_cast<Pair>(__byte_perm(codes, 0, 0x4140) << 7);
    Pair const nonzero = __hmax2(powers, bit_cast<Pair>(0x00400040u));
    return __hfma2(nonzero, bit_cast<Pair>(0u), nonzero);
  }
  // No scale has room for the 2^126, which therefore takes a multiply of its own.
  static __device__ __forceinline__ uint32_t scale(Pair pair, Pair multiplier) {
    return bit_cast<uint32_t>(__hmul2(__hmul2(pair, bit_cast<Pair>(0x7E807E80u)), multiplier));
  }
};

// One half of a pair in both halves. It costs nothing: the multiply that follows selects its operand.
__device__ __forceinline__ __half2 broadcast(__half2 pair, int half) {
  return half ? __high2half2(pair) : __low2half2(pair);
}

__device__ __forceinline__ __nv_bfloat162 broadcast(__nv_bfloat162 pair, int half) {
  return half ? __high2bfloat162(pair) : __low2bfloat162(pair);
}

// Decodes a word's eight codes. Register j gets codes j and j + 4, under the multiplier `low` for j < 2 and
// `high` otherwise. They differ only for prepared NVFP4, whose words span two blocks.
template <class Decoder>
__device__ __forceinline__ void decode(uint32_t word, typename Decoder::Pair low, typename Decoder::Pair high,
                                       uint32_t (&registers)[4]) {
  typename Decoder::Pair pairs[4];
  unpack(word, pairs);
#pragma unroll
  for (int j = 0; j < 4; ++j) registers[j] = Decoder::scale(pairs[j], j < 2 ? low : high);
}

}  // namespace cutjit
