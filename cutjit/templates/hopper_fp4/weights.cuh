// A consumer lane's part of one K tile of B, decoded into wgmma's 16-bit register operand.
#pragma once

#include "hopper/fp4_reader.cuh"

namespace cutjit::hopper {

template <class Traits>
class WeightFragment : Fp4Reader<Traits> {
  using Reader = Fp4Reader<Traits>;
  using Decoder = typename Traits::Decoder;
  using Pair = typename Decoder::Pair;
  using Reader::kBlock, Reader::kPrepared, Reader::kScales, Reader::kSlabs, Reader::scales_, Reader::words_;

 public:
  using Reader::Reader, Reader::read;

  // Turns the codes that were read into multipliers.
  __device__ __forceinline__ void convert_scales(int k_tile) {
    uint32_t const mask = this->scales_mask(k_tile);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      uint32_t& scales = scales_[i / 2][i % 2];
      scales = bit_cast<uint32_t>(Decoder::multipliers(scales & mask));
      asm("" : "+r"(scales));  // Or the compiler converts each half apart, where it is used.
    }
  }

  // The operands of the two k16 steps that a word feeds.
  __device__ __forceinline__ void decode_word(int slab, int word, uint32_t (&steps)[2][4]) const {
    int const low = kPrepared ? 0 : 8 * word / kBlock, high = kPrepared ? kScales - 1 : low;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t const own = scales_[slab][half];
      Pair const multipliers = bit_cast<Pair>(kPrepared ? __shfl_sync(~0u, own, word, 4) : own);
      uint32_t registers[4];
      decode<Decoder>(words_[slab][half][word], broadcast(multipliers, low), broadcast(multipliers, high),
                      registers);
#pragma unroll
      for (int j = 0; j < 4; ++j) steps[j / 2][j % 2 * 2 + half] = registers[j];
    }
  }
};

}  // namespace cutjit::hopper
