// A consumer lane's part of one K tile of B, decoded into wgmma's 16-bit register operand.
//
// After `read`, `convert_scales` turns the scale codes into multipliers, and `decode` gives the operands of
// some units. Unit u is word u / kSlabs of slab u % kSlabs, and feeds two k16 steps.
#pragma once

#include "hopper/fp4_reader.cuh"

namespace cutjit::hopper {

using Unit = uint32_t[2][4];

template <class Traits, class Format = typename Traits::Format>
class WeightFragment;

template <class Traits>
class WeightFragment<Traits, Nvfp4> : Fp4Reader<Traits> {
  using Reader = Fp4Reader<Traits>;
  using Decoder = typename Traits::Decoder;
  using Pair = typename Decoder::Pair;
  using Reader::kPrepared, Reader::kSlabs, Reader::of_word, Reader::scales_, Reader::words_;

 public:
  using Reader::Reader, Reader::read;

  __device__ __forceinline__ void convert_scales(int k_tile) {
    uint32_t const mask = this->scales_mask(k_tile);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      uint32_t& scales = scales_[i / 2][i % 2];
      scales = bit_cast<uint32_t>(Decoder::multipliers(scales & mask));
      asm("" : "+r"(scales));  // Or the compiler converts each half apart, where it is used.
    }
  }

  template <int Count>
  __device__ __forceinline__ void decode(int first, Unit (&units)[Count]) const {
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) {
      int const slab = (first + i / 2) % kSlabs, word = (first + i / 2) / kSlabs, half = i % 2;
      int const low = kPrepared ? 0 : word / 2, high = kPrepared ? 1 : low;
      Pair const multipliers = bit_cast<Pair>(of_word(scales_[slab][half], word));
      uint32_t registers[4];
      cutjit::decode<Decoder>(words_[slab][half][word], broadcast(multipliers, low),
                              broadcast(multipliers, high), registers);
#pragma unroll
      for (int j = 0; j < 4; ++j) units[i / 2][j / 2][j % 2 * 2 + half] = registers[j];
    }
  }
};

// `unpack` leaves a factor of 2^-126, which a scale of up to 2 can make up for in its own multiply. Larger
// ones are rare in weights, and a warp that meets one multiplies again. A word has the scales of two rows.
template <class Traits>
class WeightFragment<Traits, Mxfp4> : Fp4Reader<Traits> {
  using Reader = Fp4Reader<Traits>;
  using Pair = __nv_bfloat162;
  using Reader::kSlabs, Reader::of_word, Reader::scales_, Reader::words_;
  static constexpr uint32_t kBoth = 0x10001, kCodeOfTwo = 128, kMantissaBits = 7;

 public:
  using Reader::Reader, Reader::read;

  __device__ __forceinline__ void convert_scales(int k_tile) {
    bool has_large = false;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      codes_[slab] = (scales_[slab][0] + (scales_[slab][1] << 16)) & this->scales_mask(k_tile);
      uint32_t const capped = __vminu2(codes_[slab], kCodeOfTwo * kBoth);
      has_large |= capped != codes_[slab];
      multipliers_[slab] = (capped + 126 * kBoth) << kMantissaBits;
    }
    has_large_ = __any_sync(~0u, has_large);
  }

  template <int Count>
  __device__ __forceinline__ void decode(int first, Unit (&units)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      int const slab = (first + i) % kSlabs, word = (first + i) / kSlabs;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pair pairs[4];
        unpack(words_[slab][half][word], pairs);
#pragma unroll
        for (int j = 0; j < 4; ++j) units[i][j / 2][j % 2 * 2 + half] = bit_cast<uint32_t>(pairs[j]);
      }
      multiply(units[i], bit_cast<Pair>(of_word(multipliers_[slab], word)));
    }
    if (__builtin_expect(!has_large_, true)) return;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      multiply(units[i], excess(of_word(codes_[(first + i) % kSlabs], (first + i) / kSlabs)));
  }

 private:
  static __device__ __forceinline__ void multiply(Unit& unit, Pair of_rows) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      uint32_t& pair = unit[j / 4][j % 4];
      pair = bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(pair), broadcast(of_rows, j % 2)));
    }
  }

  // Each scale over its capped value. Code 255 reads as infinity, which times zero is the NaN that it means.
  static __device__ __forceinline__ Pair excess(uint32_t codes) {
    Pair const scales = bit_cast<Pair>(__vmaxu2(codes, kCodeOfTwo * kBoth) << kMantissaBits);
    return __hfma2(scales, __float2bfloat162_rn(0.5f), __hmul2(scales, bit_cast<Pair>(0u)));
  }

  uint32_t codes_[kSlabs], multipliers_[kSlabs];
  bool has_large_;
};

}  // namespace cutjit::hopper
