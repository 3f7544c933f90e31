// gemm: fp8_1x128 x fp8_128x128 -> bfloat16 on sm_90a, on fp8 tensor cores.
#include "hopper_fp8/product.cuh"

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
  using Source = __nv_fp8_e4m3;
  using TokenFormat = Fp8By1x128;
  using Format = Fp8By128x128;
  using Output = __nv_bfloat16;
  using Epilogue = ::Epilogue;
  static constexpr Grouping kGrouping = Grouping::kNone;
  static constexpr bool kIsIndexed = false;

  // The product is computed transposed: the tile's M is the instructions' N.
  using Mmas = hopper::Instructions<64, 96, 128>;
  static constexpr int kTileM = 128, kTileN = 128;
  static constexpr int kSplitK = 1;
  static constexpr bool kStreamK = false;
  static constexpr bool kCanNarrow = false;
  static constexpr bool kHasPrepass = false;
  static constexpr int kConsumerWarpgroups = 2;

  static constexpr int kStages = 6;
  static constexpr bool kHasOwnInbox = false;
  static constexpr int kSmemBudgetBytes = 209408;
  static constexpr int kBlocksPerSm = 1;
};

using Gemm = hopper::Gemm<hopper::Fp8Product<Config>>;

}  // namespace

CUTJIT_EXPORT int const cutjit_dynamic_smem_bytes = Gemm::kSmemBytes;

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const* problems, int count) {
  return Gemm::workspace_bytes(problems, count);
}

CUTJIT_EXPORT Error cutjit_launch(Problem const* problems, void const* arguments, int count, void* workspace,
                                  void* stream) {
  return Gemm::launch(problems, arguments, count, workspace, stream);
}
