// Reading an epilogue's operands, and writing its results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/abi.h"

namespace cutjit {

template <class T>
__device__ __forceinline__ T* advance_bytes(T* pointer, int64_t bytes) {
  return (T*)((char const*)pointer + bytes);
}

__device__ __forceinline__ float read(Factor const& factor, int64_t offset_bytes) {
  return factor.pointer ? *advance_bytes(factor.pointer, offset_bytes) : factor.value;
}

// Rounds and stores two adjacent elements at an address that is aligned to both together.
__device__ __forceinline__ void store_pair(__half* address, float x, float y) {
  *reinterpret_cast<__half2*>(address) = __floats2half2_rn(x, y);
}

__device__ __forceinline__ void store_pair(__nv_bfloat16* address, float x, float y) {
  *reinterpret_cast<__nv_bfloat162*>(address) = __floats2bfloat162_rn(x, y);
}

__device__ __forceinline__ void store_pair(float* address, float x, float y) {
  *reinterpret_cast<float2*>(address) = {x, y};
}

}  // namespace cutjit
