// Addressing by strides in bytes, and reading a factor that is a number or lies in memory.
#pragma once

#include "common/abi.h"

namespace cutjit {

template <class T>
__device__ __forceinline__ T* advance_bytes(T* pointer, int64_t bytes) {
  return (T*)((char const*)pointer + bytes);
}

__device__ __forceinline__ float read(Factor const& factor, int64_t offset_bytes) {
  return factor.pointer ? *advance_bytes(factor.pointer, offset_bytes) : factor.value;
}

}  // namespace cutjit
