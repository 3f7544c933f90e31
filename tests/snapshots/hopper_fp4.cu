// gemm: nvfp4 x nvfp4 -> float16 on sm_90a, decoding FP4 in registers into wgmma.
#include "hopper_fp4/product.cuh"

namespace {

using namespace cutjit;

struct Epilogue {
  using Operands = cutjit::epilogue::Operands<>;
  static constexpr auto kGating = cutjit::Gating::kNone;

  static __device__ __forceinline__ float apply(float acc) {
    return acc;
  }
};

struct Config {
  using Format = Nvfp4;
  using Tokens = hopper::PackedTokens<RowMajor>;
  using WeightLayout = RowMajor;
  using WeightScaleLayout = RowMajor;
  using Output = __half;
  using Epilogue = ::Epilogue;
  static constexpr Grouping kGrouping = Grouping::kNone;
  static constexpr bool kIsIndexed = false;

  // The product is computed transposed: the tile's M is the instruction's N.
  using Element = __half;
  using Mmas = hopper::Instructions<128>;
#ifdef __CUDA_ARCH__
  using Major = cute::SM90::GMMA::Major;
  using MmaAtoms = hopper::Atoms<
      cute::SM90::GMMA::MMA_64x128x16_F32F16F16_RS<Major::K, Major::K>>;
#endif
  static constexpr int kTileM = 128, kTileN = 128;
  static constexpr int kSplitK = 1;
  static constexpr bool kStreamK = false;
  static constexpr bool kCanNarrow = false;
  static constexpr bool kHasPrepass = false;
  static constexpr int kConsumerWarpgroups = 2;

  static constexpr int kStages = 5;
  static constexpr bool kHasOwnInbox = false;
  static constexpr int kSmemBudgetBytes = 168448;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kExpandedStages = 2;
};

using Gemm = hopper::Gemm<hopper::Fp4Product<Config>>;

}  // namespace

CUTJIT_EXPORT int const cutjit_dynamic_smem_bytes = Gemm::kSmemBytes;

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const* problems, int count) {
  return Gemm::workspace_bytes(problems, count);
}

CUTJIT_EXPORT Error cutjit_launch(Problem const* problems, void const* arguments, int count, void* workspace,
                                  void* stream) {
  return Gemm::launch(problems, arguments, count, workspace, stream);
}
