// Launching a kernel, and both sides of programmatic dependent launch.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "common/abi.h"

namespace cutjit {

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// Blocks until the stream's earlier work is complete and visible. A kernel launched with `overlap` may
// prefetch into L2 before this, but must not read or write global memory. The exception is a kernel whose
// predecessor waits before it calls `allow_next_grid`: it may read what that predecessor does not write.
__device__ __forceinline__ void wait_for_previous_grid() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel start its prologue, if it was launched with `overlap`.
__device__ __forceinline__ void allow_next_grid() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Also clears CUDA's last error, which would otherwise surface in the caller's next, unrelated call.
inline Error to_error(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();
  return cudaGetErrorString(status);
}

struct LaunchShape {
  dim3 grid;
  int threads;
  int smem_bytes = 0;    // No more than at the kernel's first launch or `allow_smem`.
  int cluster = 1;       // Blocks along x; sm_90 and later.
  bool overlap = false;  // Programmatic dependent launch; sm_90 and later.
  // An SM changes its split of L1 and shared memory only when idle. A kernel that is to run beside one that
  // takes all the shared memory must ask for the same split.
  bool most_smem_carveout = false;
};

// Sets a kernel's attributes for shared memory, once for each device.
template <auto Kernel>
Error allow_smem(int smem_bytes, bool most_carveout = false) {
  static std::atomic<uint64_t> allowed_devices{0};
  int device;
  if (Error error = to_error(cudaGetDevice(&device))) return error;
  uint64_t const bit = device < 64 ? uint64_t{1} << device : 0;
  if (allowed_devices.load() & bit) return nullptr;
  Error error =
      to_error(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_bytes));
  if (!error && most_carveout) {
    error = to_error(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                          cudaSharedmemCarveoutMaxShared));
  }
  if (!error) allowed_devices |= bit;
  return error;
}

template <auto Kernel, class Params>
Error launch(LaunchShape const& shape, Params const& params, void* stream) {
  if (shape.smem_bytes > 0) {
    if (Error error = allow_smem<Kernel>(shape.smem_bytes, shape.most_smem_carveout)) return error;
  }
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{shape.grid,
                            dim3(shape.threads),
                            size_t(shape.smem_bytes),
                            static_cast<cudaStream_t>(stream),
                            attributes,
                            0};
  if (shape.overlap) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  void* arguments[] = {const_cast<Params*>(&params)};
  return to_error(cudaLaunchKernelExC(&config, reinterpret_cast<void const*>(Kernel), arguments));
}

}  // namespace cutjit
