// CUTLASS's own bfloat16 GEMM for sm_80, as its examples and its profiler instantiate it, behind cutjit's C
// interface. `benchmarks.stock_sm80` defines the tile and the stages before this text.
#include <cutlass/gemm/device/gemm.h>

#include "common/abi.h"

namespace {

using Element = cutlass::bfloat16_t;
using cutlass::gemm::GemmShape;
using Gemm =
    cutlass::gemm::device::Gemm<Element, cutlass::layout::RowMajor, Element, cutlass::layout::ColumnMajor,
                                Element, cutlass::layout::RowMajor, float, cutlass::arch::OpClassTensorOp,
                                cutlass::arch::Sm80, GemmShape<kTileM, kTileN, kTileK>,
                                GemmShape<64, 64, kTileK>, GemmShape<16, 8, 16>,
                                cutlass::epilogue::thread::LinearCombination<Element, 8, float, float>,
                                cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, kStages>;

}  // namespace

CUTJIT_EXPORT size_t cutjit_workspace_bytes(cutjit::Problem const*, int) { return 0; }

CUTJIT_EXPORT cutjit::Error cutjit_launch(cutjit::Problem const* problem, void const* given, int, void*,
                                          void* stream) {
  auto const& arguments = *static_cast<cutjit::Arguments const*>(given);
  auto const pitch = [](cutjit::Strides strides) { return strides.row / int64_t{sizeof(Element)}; };
  Gemm::TensorRefD const d{static_cast<Element*>(arguments.d), pitch(problem->d)};
  cutlass::Status const status =
      Gemm{}({{int(problem->m), int(problem->n), int(problem->k)},
              {static_cast<Element const*>(arguments.a.data), pitch(problem->a.data)},
              {static_cast<Element const*>(arguments.b.data), pitch(problem->b.data)},
              d,
              d,
              {1.0f, 0.0f}},
             nullptr, static_cast<cudaStream_t>(stream));
  return status == cutlass::Status::kSuccess ? nullptr : cutlass::cutlassGetStatusString(status);
}
