// fp8 tokens times fp8 or FP4 weights, on fp8 tensor cores: what the kernel in hopper/ is made of for them.
//
// Those cores keep only about 14 bits of a sum. So each K tile is summed from zero, and then promoted: added
// to the float32 sums, times its scales. Weights have a scale for each row and K tile, which costs a lane two
// registers. Tokens have one for each K tile too, or one that is applied at the end.
#pragma once

#include "hopper/gemm.cuh"
#include "hopper_fp8/prepass.cuh"
#include "hopper_fp8/scale_copy.cuh"
#include "hopper_fp8/weights.cuh"

#ifdef __CUDA_ARCH__
#include "hopper_fp8/mainloop.cuh"
#endif

namespace cutjit::hopper {

template <class Traits>
class Fp8Mainloop;

template <class Config, bool = kIsFloatScaled<typename Config::Format>>
struct Fp8Operands : WeightSets<Config> {
  using B = StagedOperand<Fp8Data<WeightSets<Config>::kSetRows>, FloatScales<WeightSets<Config>::kSetRows>>;
  using Tables = NoTables;
  template <class Traits>
  using Weights = Fp8Weights<Traits>;
  static constexpr float kAccumulatorFactor = 1.0f;
};

template <class Config>
struct Fp8Operands<Config, false> : WeightSets<Config> {
  using B = StagedFp4Weights<Config>;
  using Tables = E4m3Tables<typename Config::Format>;
  template <class Traits>
  using Weights = RoundedWeights<Traits>;
  static constexpr float kAccumulatorFactor = 1.0f / kUnitsInLargestScale;
};

template <class Config>
struct Fp8Product : Fp8Operands<Config> {
  using A = StagedOperand<Fp8Data<Config::kTileM>, FloatScales<Config::kTileM>>;
  using Prepass = Fp8Prepass<Config>;
  template <class Traits>
  using Mainloop = Fp8Mainloop<Traits>;
  template <class Traits>
  using Copies = ScaleCopy<Traits>;

  static constexpr bool kHasExpander = false, kHasOwnCopies = true;
  static constexpr int kExpandedStages = 0;

  // A tile with more tokens than this is multiplied in two parts, to leave registers for the float32 sums.
  static constexpr int kPartRows = Config::kConsumerWarpgroups == 3 ? 96 : 128;
  static constexpr bool kHasSpareRegisters = Config::kTileM <= (Config::kConsumerWarpgroups == 3 ? 64 : 192);

  static constexpr int kConsumerRegisters = (Config::kTileM + std::min(Config::kTileM, kPartRows)) / 2 + 80;
  static constexpr int kLoaderRegisters = kHasSpareRegisters ? 56 : 40;
};

}  // namespace cutjit::hopper
