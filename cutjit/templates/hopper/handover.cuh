// Passes the sums of a tile that stream-K has split to the block that finishes it, through the workspace.
//
// Each warp deals only with the warp in its own place in the other blocks. Sums are added in the order of K:
// no atomics, and the same bits every time.
//
// Clearing the flags would take a launch of its own. Instead a raised flag is 64 random bits, which whatever
// the workspace held before matches only by a chance of 2^-63, and its reader lowers it again for the next
// launch that gets the same memory.
#pragma once

#include <unistd.h>

#include "hopper/scheduler.cuh"

namespace cutjit::hopper {

// A lane has a vector of four sums for each slab and chunk; see traits.cuh.
template <int Slabs, int Chunks, int Threads>
class Handover {
  static constexpr int kWarps = Threads / kWarpThreads, kBlockVectors = Chunks * Slabs * Threads;
  using Sums = float[Slabs][4 * Chunks];

 public:
  static size_t workspace_bytes(int64_t blocks) {
    return blocks * (kBlockVectors * sizeof(float4) + kWarps * sizeof(uint64_t));
  }

  Error place(void* workspace, int64_t blocks) {
    static uint64_t const raised = [] {
      uint64_t bits;
      return getentropy(&bits, sizeof(bits)) == 0 ? bits | 1 : 0;
    }();
    sums_ = static_cast<float4*>(workspace);
    flags_ = reinterpret_cast<uint64_t*>(sums_ + blocks * kBlockVectors);
    raised_ = raised;
    return raised ? nullptr : "stream-K needs random bits, and getentropy gave none";
  }

  __device__ __forceinline__ void give(Tile const tile, Sums const& sums) const {
    int const stretch = own_stretch();
    float4* const target = sums_of(stretch);
#pragma unroll
    for (int i = 0; i < Chunks * Slabs; ++i) {
      float const* const part = &sums[i % Slabs][i / Slabs * 4];
      if (has_rows(tile, i / Slabs)) __stcg(target + i * Threads, {part[0], part[1], part[2], part[3]});
    }
    __syncwarp();
    if (lane() == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag_of(stretch)), "l"(raised_) : "memory");
  }

  __device__ __forceinline__ void take(Tile const tile, Sums& sums) const {
    int const first = own_stretch() + 1, end = first + tile.helpers;
    await(first, end);
    // Several reads are in flight at once: of one helper if the tile is large, else of several.
    constexpr int kInFlight = 16, kVectors = Chunks * Slabs;
    constexpr int kHelpersAtOnce = kVectors < kInFlight ? kInFlight / kVectors : 1;
    constexpr int kVectorsAtOnce = kVectors < kInFlight ? kVectors : kInFlight;
#pragma unroll 1
    for (int helper = first; helper < end; helper += kHelpersAtOnce) {
#pragma unroll
      for (int vector = 0; vector < kVectors; vector += kVectorsAtOnce) {
        float4 parts[kHelpersAtOnce * kVectorsAtOnce];
#pragma unroll
        for (int i = 0; i < kHelpersAtOnce * kVectorsAtOnce; ++i) {
          int const from = helper + i / kVectorsAtOnce, at = vector + i % kVectorsAtOnce;
          bool const exists = at < kVectors && from < end && has_rows(tile, at / Slabs);
          parts[i] = exists ? __ldcg(sums_of(from) + at * Threads) : float4{};
        }
#pragma unroll
        for (int i = 0; i < kHelpersAtOnce * kVectorsAtOnce; ++i) {
          int const at = vector + i % kVectorsAtOnce;
          if (at >= kVectors) continue;
          float* const sum = &sums[at % Slabs][at / Slabs * 4];
          sum[0] += parts[i].x, sum[1] += parts[i].y, sum[2] += parts[i].z, sum[3] += parts[i].w;
        }
      }
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpThreads; }
  static __device__ __forceinline__ bool has_rows(Tile const& tile, int chunk) {
    return 8 * chunk < tile.row_end - tile.row;
  }

  __device__ __forceinline__ float4* sums_of(int stretch) const {
    return sums_ + stretch * kBlockVectors + threadIdx.x;
  }
  __device__ __forceinline__ uint64_t* flag_of(int stretch) const {
    return flags_ + stretch * kWarps + threadIdx.x / kWarpThreads;
  }

  // Each lane watches a flag. The lanes loop together, which keeps the mainloop on uniform registers.
  __device__ __forceinline__ void await(int first, int end) const {
    for (; first < end; first += kWarpThreads) {
      uint64_t* const flag = flag_of(min(first + lane(), end - 1));
      uint64_t seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      } while (__any_sync(~0u, seen != raised_));
      __syncwarp();
      *flag = 0;
    }
  }

  float4* sums_;
  uint64_t* flags_;
  uint64_t raised_;
};

}  // namespace cutjit::hopper
