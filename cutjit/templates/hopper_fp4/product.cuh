// FP4 weights on 16-bit tensor cores: what the kernel is made of for them.
//
// The expander turns A into 16-bit values, in the order of K in which B decodes. While wgmma runs, an SM
// issues only about one other instruction in three cycles, so every instruction saved counts. With more than
// a few tokens it pays to expand A once, in a kernel before this one (prepass.cuh), and have no expander. Nor
// do prepared weights need one: they decode in the natural order of K, and a prepass at most gathers A.
#pragma once

#include "hopper/fp4_reader.cuh"
#include "hopper/gemm.cuh"
#include "hopper_fp4/expander.cuh"
#include "hopper_fp4/gather_prepass.cuh"

// The host's pass would parse CuTe's thousands of wgmma atoms twice, and instantiate the kernel, for nothing.
#ifdef __CUDA_ARCH__
#include "hopper_fp4/mainloop.cuh"
#endif

namespace cutjit::hopper {

template <class Traits>
class Fp4Mainloop;

template <class Config>
struct Fp4Product : WeightSets<Config> {
  static constexpr bool kIsPrepared = std::is_same_v<typename Config::WeightLayout, Prepared>;
  static constexpr bool kHasExpander = !kIsPrepared && !Config::kHasPrepass;
  static constexpr bool kHasOwnCopies = false;
  static_assert(!(kHasExpander && Config::Mmas::kHasChoice), "the expander takes tiles of one height");

  using Decoder = cutjit::Decoder<typename Config::Format, typename Config::Element>;
  using Expansion = TokenTraits<Config, Config::kTileM>;
  using A = std::conditional_t<kHasExpander, typename Expansion::Stored,
                               StagedOperand<WideData<Config::kTileM>, NoScales>>;
  using B = StagedFp4Weights<Config>;
  using Tables = NoTables;
  using Prepass =
      std::conditional_t<kIsPrepared && Config::kHasPrepass, GatherPrepass<Config>, Fp4Prepass<Config>>;
  template <class Traits>
  using Mainloop = Fp4Mainloop<Traits>;

  // It undoes the decoder's factors.
  static constexpr float kAccumulatorFactor =
      Decoder::kFactor * (std::is_same_v<typename Config::Tokens, WideTokens> ? 1.0f : Decoder::kFactor);

  // With fewer beside the sums, ptxas serialises the wgmmas of some tiles.
  static constexpr int kConsumerRegisters =
      WeightSets<Config>::kSlabs * Config::kTileM / 2 +
      (WeightSets<Config>::kSlabs == 2 || Config::kTileM > 128 ? 128 : 96);
  static constexpr int kLoaderRegisters =
      kHasExpander || (Config::kTileM == 256 && !WeightSets<Config>::kGathers) ? 40 : 56;
};

}  // namespace cutjit::hopper
