// An expert layer's routing on sm_80: sorting its slots, and summing their float32 results -> bfloat16.
//
// The problem has m tokens with k slots each, and `batch` experts. n is the results' width, or 0 to sort.
#include "routing/combine.cuh"
#include "routing/sort.cuh"

namespace {

using namespace cutjit;

using Output = __nv_bfloat16;
constexpr bool kOverlap = false;

}  // namespace

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const* problem, int) {
  return problem->n ? 0 : routing::sort_workspace_bytes(*problem);
}

CUTJIT_EXPORT Error cutjit_launch(Problem const* problem, void const* arguments, int, void* workspace,
                                  void* stream) {
  auto const& own = *static_cast<WithRouting<ArgumentsWith<routing::kOperandCount>> const*>(arguments);
  if (problem->n == 0)
    return routing::sort(*problem, own.routing, static_cast<int32_t*>(own.d), workspace, kOverlap, stream);
  routing::Combine const job{ { {*problem, own}, own}, own.routing};
  return routing::combine<Output>(job, kOverlap, stream);
}
