// gemm: bfloat16 x nvfp4 -> float32 on sm_80, decoding FP4 in registers into mma.sync.
#include "portable/gemm.cuh"

namespace {

using namespace cutjit;
using namespace cutjit::warp;

struct Epilogue {
  using Operands = cutjit::epilogue::Operands<>;
  static constexpr auto kGating = cutjit::Gating::kNone;

  static __device__ __forceinline__ float apply(float acc) {
    return acc;
  }
};

struct Config {
  using Tokens = Plain<__nv_bfloat16>;
  using Weights = Fp4Matrix<Nvfp4, RowMajor, RowMajor>;
  using Output = float;
  using Epilogue = ::Epilogue;
  static constexpr Grouping kGrouping = Grouping::kNone;
  static constexpr bool kIsIndexed = false;

  // 1 x 4 warps: teams along K, and each team's warps along N.
  static constexpr int kTileM = 64, kTileN = 128, kTileK = 128;
  static constexpr int kWarpRows = 32;
  static constexpr int kSplitK = 1;

  static constexpr int kSmemBytes = 38912;
  static constexpr int kBlocksPerSm = 2;
  static constexpr bool kOverlap = false;
};

}  // namespace

CUTJIT_EXPORT int const cutjit_dynamic_smem_bytes = Config::kSmemBytes;

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const* problems, int count) {
  return portable::workspace_bytes<Config>(problems, count);
}

CUTJIT_EXPORT Error cutjit_launch(Problem const* problems, void const* arguments, int count, void* workspace,
                                  void* stream) {
  return portable::run<Config>(problems, arguments, count, workspace, stream);
}
