// Global memory: addressing by strides in bytes, prefetching, and reading a factor that may lie there.
#pragma once

#include "common/abi.h"

namespace cutjit {

template <class T>
__device__ __forceinline__ T* advance_bytes(T* pointer, int64_t bytes) {
  return (T*)((char const*)pointer + bytes);
}

// Allowed before the wait for the previous grid: that grid's writes go through the same L2.
__device__ __forceinline__ void prefetch_to_l2(void const* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

__device__ __forceinline__ float read(Factor const& factor, int64_t offset_bytes) {
  return factor.pointer ? *advance_bytes(factor.pointer, offset_bytes) : factor.value;
}

}  // namespace cutjit
