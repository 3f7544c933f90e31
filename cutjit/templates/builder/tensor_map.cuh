// Stands between CuTe and the driver when tensor maps are encoded. Left alone, CuTe looks the driver's entry
// point up again for every map, and answers a refusal by printing and carrying on.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/cuda_host_adapter.hpp>

#include <utility>

#include "common/tensor_map.cuh"

namespace cutjit::builder {
namespace driver {

inline thread_local Error pending_error = nullptr;

template <class... Args>
CUresult call_cuTensorMapEncodeTiled(Args... args) {
  if (Error error = encode_tensor_map(args...)) pending_error = error;
  return CUDA_SUCCESS;
}

using cutlass::call_cuTensorMapEncodeIm2col;

}  // namespace driver

// Whether any map that this thread encoded since the last call was refused.
inline Error take_tensor_map_error() { return std::exchange(driver::pending_error, nullptr); }

}  // namespace cutjit::builder

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) ::cutjit::builder::driver::call_##function
