// The driver's encoder of tensor maps. It is found through the runtime, so that a library does not link
// against the driver and loads without one.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"

namespace cutjit {

template <class... Arguments>
Error encode_tensor_map(Arguments... arguments) {
  static auto const encode = [] {
    void* found = nullptr;
    to_error(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  if (!encode) return "the CUDA driver has no cuTensorMapEncodeTiled";
  CUresult status = encode(arguments...);
  // A new thread has no context until the runtime gives it one.
  if (int device; status == CUDA_ERROR_INVALID_CONTEXT && !to_error(cudaGetDevice(&device)) &&
                  !to_error(cudaSetDevice(device))) {
    status = encode(arguments...);
  }
  return status == CUDA_SUCCESS ? nullptr : "the driver could not describe an operand to TMA";
}

}  // namespace cutjit
