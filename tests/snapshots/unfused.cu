// An epilogue on float32 sums -> bfloat16 on sm_80.
#include "unfused/apply.cuh"

namespace {

using namespace cutjit;

struct Epilogue {
  using Operands = cutjit::epilogue::Operands<cutjit::epilogue::PerColumn, cutjit::epilogue::Matrix<__nv_bfloat16>, cutjit::epilogue::Sum<cutjit::epilogue::kRows>>;
  static constexpr auto kGating = cutjit::Gating::kNone;

  static __device__ __forceinline__ float apply(float acc, float arg_gain, float c, float& arg_squares) {
    float out = acc * arg_gain + c;
    arg_squares = out * out;  // A term of its sum.
    return out;
  }
};

struct Config {
  using Output = __nv_bfloat16;
  using Epilogue = ::Epilogue;
  static constexpr Grouping kGrouping = Grouping::kNone;
  static constexpr bool kOverlap = false;
};

}  // namespace

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const* problems, int count) {
  return unfused::Plan<Config>::Reductions::bytes(problems, count);
}

CUTJIT_EXPORT Error cutjit_launch(Problem const* problems, void const* arguments, int count, void* workspace,
                                  void* stream) {
  return unfused::run<Config>(problems, arguments, count, workspace, stream);
}
