// Global loads that stay where they are written: behind the wait for the previous grid, and well ahead of
// their first use. None is `.nc`, as the previous grid may write the data while this one is already running.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/memory.cuh"

namespace cutjit::warp {

// For data that the block reads once, which would only push the rest out of L1. Memory is asked for the whole
// 256 bytes around it, which other lanes or warps are about to want.
__device__ __forceinline__ uint4 stream_16_bytes(void const* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ uint4 load_16_bytes(void const* address) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ uint2 load_8_bytes(void const* address) {
  uint2 v;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(address));
  return v;
}

// Extends 1, 2 or 4 bytes with zeros.
template <int Bytes>
__device__ __forceinline__ uint32_t load_word(void const* address) {
  uint32_t v;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(v) : "l"(address), "n"(8 * Bytes));
  return v;
}

// How much a grid prefetches before the wait for the previous one: about what memory delivers in the gap
// between the two. More only delays the first loads, which queue behind it. From gemv on an H100.
inline constexpr int kPrefetchBytes = 2 << 20;

}  // namespace cutjit::warp
