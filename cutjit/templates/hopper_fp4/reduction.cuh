// Sums a tile over the blocks of a cluster that split K, through distributed shared memory.
//
// Block r owns chunks r, r + kSplitK, ... of the tile's tokens. Every lane sends its sums to the lane in its
// own place in the owner, which adds them in the order of the ranks: no atomics, and the same bits every
// time.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "hopper_fp4/traits.cuh"

namespace cutjit::hopper {

template <class Traits>
struct Reduction {
  using Shared = typename Traits::Shared;
  static constexpr int kSplitK = Traits::kSplitK, kSlabs = Traits::kSlabs,
                       kOwnedChunks = Traits::kOwnedChunks;

  // By all consumers. The other roles have exited or will, which a cluster barrier takes for arriving.
  static __device__ __forceinline__ void run(Shared& shared, float const (&sums)[kSlabs][4 * Traits::kChunks],
                                             float (&owned)[kSlabs][4 * kOwnedChunks]) {
    if (threadIdx.x == 0) {
      int const owned_chunks = (Traits::kChunks - rank() + kSplitK - 1) / kSplitK;
      shared.partials_arrived.arrive_and_expect_tx((kSplitK - 1) * owned_chunks * kSlabs *
                                                   Traits::kConsumerThreads * sizeof(float4));
    }
    // The partial sums take the place of the stages, which every block must have done with.
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
#pragma unroll
    for (int chunk = 0; chunk < Traits::kChunks; ++chunk) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float const* const part = &sums[slab][4 * chunk];
        send({part[0], part[1], part[2], part[3]}, slot(shared, rank(), chunk / kSplitK, slab),
             shared.partials_arrived, chunk % kSplitK);
      }
    }
    shared.partials_arrived.wait(0);
#pragma unroll
    for (int chunk = 0; chunk < kOwnedChunks; ++chunk) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float4 total = slot(shared, 0, chunk, slab);
#pragma unroll
        for (int sender = 1; sender < kSplitK; ++sender) {
          float4 const part = slot(shared, sender, chunk, slab);
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        float* const result = &owned[slab][4 * chunk];
        result[0] = total.x, result[1] = total.y, result[2] = total.z, result[3] = total.w;
      }
    }
  }

  static __device__ __forceinline__ int rank() { return blockIdx.x % kSplitK; }

 private:
  static __device__ __forceinline__ float4& slot(Shared& shared, int sender, int chunk, int slab) {
    int const index =
        ((sender * kOwnedChunks + chunk) * kSlabs + slab) * Traits::kConsumerThreads + threadIdx.x;
    return reinterpret_cast<float4*>(shared.buffers)[index];
  }

  static __device__ __forceinline__ void send(float4 part, float4& slot, TransactionBarrier& arrived,
                                              int owner) {
    if (owner == rank()) {
      slot = part;
      return;
    }
    auto const remote = [owner](void const* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), owner);
    };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::
            "r"(remote(&slot)),
        "r"(remote(&arrived)), "f"(part.x), "f"(part.y), "f"(part.z), "f"(part.w)
        : "memory");
  }
};

}  // namespace cutjit::hopper
