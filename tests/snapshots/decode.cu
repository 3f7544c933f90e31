// Decodes nvfp4 -> bfloat16 on sm_80, exactly.
#include "decode/decoder.cuh"

namespace {

using namespace cutjit;
using namespace cutjit::decoding;

using Row = Nvfp4Row<Prepared, Scales128x4>;
using Output = __nv_bfloat16;
constexpr bool kOverlap = false;

}  // namespace

CUTJIT_EXPORT size_t cutjit_workspace_bytes(Problem const*, int) { return 0; }

CUTJIT_EXPORT Error cutjit_launch(Problem const* problem, void const* arguments, int, void*, void* stream) {
  return decoding::run<Row, Output, kOverlap>(*problem, *static_cast<Arguments const*>(arguments), stream);
}
