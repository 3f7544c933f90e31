// Stands between CuTe and the driver when tensor maps are encoded. Left alone, CuTe looks the driver's entry
// point up again for every map, and answers a refusal by printing and carrying on.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/cuda_host_adapter.hpp>

#include <utility>

#include "common/launch.cuh"

namespace cutjit::builder {
namespace driver {

using Encoder = decltype(&cuTensorMapEncodeTiled);

inline thread_local Error pending_error = nullptr;

inline Encoder find_encoder() {
  void* function = nullptr;
  to_error(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Encoder>(function);
}

template <class... Args>
CUresult call_cuTensorMapEncodeTiled(Args... args) {
  static auto const encode = find_encoder();
  CUresult result = encode ? encode(args...) : CUDA_ERROR_NOT_FOUND;
  // A new thread has no context until the runtime gives it one.
  if (int device; result == CUDA_ERROR_INVALID_CONTEXT && !to_error(cudaGetDevice(&device)) &&
                  !to_error(cudaSetDevice(device))) {
    result = encode(args...);
  }
  if (result != CUDA_SUCCESS) pending_error = "the driver could not describe an operand to TMA";
  return CUDA_SUCCESS;
}

using cutlass::call_cuTensorMapEncodeIm2col;

}  // namespace driver

// Whether any map that this thread encoded since the last call was refused.
inline Error take_tensor_map_error() { return std::exchange(driver::pending_error, nullptr); }

}  // namespace cutjit::builder

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) ::cutjit::builder::driver::call_##function
