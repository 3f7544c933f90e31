// A ring of shared-memory stages between the warps that fill them and the warps that read them.
#pragma once

#include <cutlass/arch/barrier.h>

namespace cutjit::hopper {

constexpr int kWarpThreads = 32, kWarpgroupWarps = 4, kWarpgroupThreads = kWarpThreads * kWarpgroupWarps;

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

// A thread's place in a ring. Every role steps through the same sequence.
template <int Stages>
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

template <int Stages>
struct Ring {
  TransactionBarrier full[Stages];
  Barrier empty[Stages];

  // By the lanes of one warp.
  __device__ __forceinline__ void init(int fillers, int reading_warps, int lane) {
    static_assert(Stages <= kWarpThreads);
    if (lane < Stages) {
      full[lane].init(fillers);
      empty[lane].init(reading_warps);
    }
  }

  // Passes at once on the first lap: a new barrier counts its phase before the first as complete.
  __device__ __forceinline__ void wait_empty(Cursor<Stages> at) const { empty[at.stage].wait(at.phase ^ 1); }
  __device__ __forceinline__ void wait_full(Cursor<Stages> at) const { full[at.stage].wait(at.phase); }

  // Both by whole warps. An arrival does not wait for the warp's earlier loads, and TMA's writes can overtake
  // those: release a stage only after every value loaded from it has been used.
  __device__ __forceinline__ void publish(int stage) const { arrive_as_warp(full[stage], true); }
  __device__ __forceinline__ void release(int stage, bool really = true) const {
    arrive_as_warp(empty[stage], really);
  }

  // For a reading warp that will read no stage at all. The others then release each stage without it.
  __device__ __forceinline__ void leave() const {
    int const lane = threadIdx.x % kWarpThreads;
    __syncwarp();
    if (lane < Stages) {
      asm volatile(
          "mbarrier.arrive_drop.shared::cta.b64 _, [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&empty[lane]))
          : "memory");
    }
  }

 private:
  // Predicated by hand: a branch here, among wgmmas in flight, makes ptxas serialise them.
  static __device__ __forceinline__ void arrive_as_warp(Barrier const& barrier, bool really) {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     cute::cast_smem_ptr_to_uint(&barrier)),
                 "r"(uint32_t(really && threadIdx.x % kWarpThreads == 0))
                 : "memory");
  }
};

}  // namespace cutjit::hopper
