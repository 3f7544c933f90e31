// gemm: bfloat16 x bfloat16 -> bfloat16 on sm_80, on CUTLASS's multistage mainloop.
#include "sm80_dense/gemm.cuh"

namespace {

using namespace cutjit;
using namespace cutjit::sm80_dense;

struct Epilogue {
  using Operands = cutjit::epilogue::Operands<>;
  static constexpr auto kGating = cutjit::Gating::kNone;

  static __device__ __forceinline__ float apply(float acc) {
    return acc;
  }
};

struct Config {
  using A = cutlass::bfloat16_t;
  using B = cutlass::bfloat16_t;
  using ScalesA = NoScales;
  using ScalesB = NoScales;
  using Output = __nv_bfloat16;
  using Epilogue = ::Epilogue;
  static constexpr Grouping kGrouping = Grouping::kNone;

  static constexpr int kTileM = 128, kTileN = 128, kTileK = 64;
  static constexpr int kWarpM = 64, kWarpN = 64;
  static constexpr int kStages = 3;
  static constexpr int kSplitK = 1;
  static constexpr bool kPromotes = false;  // Whether each stage is summed apart.

  static constexpr int kSmemBytes = 98304;
  static constexpr int kBlocksPerSm = 1;
  static constexpr bool kHasFp8Mma = false;
  static constexpr bool kOverlap = false;
};

}  // namespace

CUTJIT_EXPORT int const cutjit_dynamic_smem_bytes = Config::kSmemBytes;

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const* problems, int count) {
  return Workspace<Config>(problems, count).bytes;
}

CUTJIT_EXPORT Error cutjit_launch(Problem const* problems, void const* arguments, int count, void* workspace,
                                  void* stream) {
  return sm80_dense::run<Config>(problems, arguments, count, workspace, stream);
}
