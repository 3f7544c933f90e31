// Sums a tile over the blocks of a cluster that split K, through distributed shared memory.
//
// Block r owns chunks r, r + kSplitK, ... of the tile's tokens. Every lane sends its sums to the lane in its
// own place in the owner, which adds them to its own in the order of the ranks: no atomics, and the same bits
// every time.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "hopper/traits.cuh"

namespace cutjit::hopper {

template <class Traits>
struct Reduction {
  using Shared = typename Traits::Shared;
  static constexpr int kSplitK = Traits::kSplitK, kSlabs = Traits::kSlabs,
                       kOwnedChunks = Traits::kOwnedChunks;

  // By all threads, once the block's barriers are initialised. Nothing may be sent to a block before it has
  // started, or while its inbox still holds stages: the cluster's barrier marks whichever is the later.
  static __device__ __forceinline__ void start() {
    if constexpr (kSplitK > 1 && Traits::kHasOwnInbox) cute::cluster_arrive_relaxed();
  }

  // By the other roles, as they end. Without an inbox of its own, the barrier takes their exit for arriving.
  static __device__ __forceinline__ void leave() {
    if constexpr (kSplitK > 1 && Traits::kHasOwnInbox) cute::cluster_wait();
  }

  // By all consumers.
  static __device__ __forceinline__ void run(Shared& shared, Tile const& tile,
                                             float const (&sums)[kSlabs][4 * Traits::kChunks],
                                             float (&owned)[kSlabs][4 * kOwnedChunks]) {
    int const chunks = ceil_div(tile.row_end - tile.row, 8);
    if (threadIdx.x == 0) {
      int const owned_chunks = (chunks - rank() + kSplitK - 1) / kSplitK;
      shared.partials_arrived.arrive_and_expect_tx((kSplitK - 1) * owned_chunks * kSlabs *
                                                   Traits::kConsumerThreads * sizeof(float4));
    }
    if constexpr (!Traits::kHasOwnInbox) cute::cluster_arrive_relaxed();
    cute::cluster_wait();
#pragma unroll
    for (int chunk = 0; chunk < Traits::kChunks; ++chunk) {
      int const owner = chunk % kSplitK, sender = rank() - (rank() > owner);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float const* const part = &sums[slab][4 * chunk];
        send(owner != rank() && chunk < chunks, {part[0], part[1], part[2], part[3]},
             slot(shared, sender, chunk / kSplitK, slab), shared.partials_arrived, owner);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (owner == 0 || owner == rank()) owned[slab][chunk / kSplitK * 4 + i] = part[i];
        }
      }
    }
    shared.partials_arrived.wait(0);
#pragma unroll
    for (int i = 0; i < kOwnedChunks * kSlabs; ++i) {
      float* const total = &owned[i % kSlabs][i / kSlabs * 4];
#pragma unroll
      for (int sender = 0; sender < kSplitK - 1; ++sender) {
        float4 const part = slot(shared, sender, i / kSlabs, i % kSlabs);
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
    }
  }

 private:
  static __device__ __forceinline__ int rank() { return blockIdx.x % kSplitK; }

  // `sender` counts the other blocks.
  static __device__ __forceinline__ float4& slot(Shared& shared, int sender, int chunk, int slab) {
    int const index =
        ((sender * kOwnedChunks + chunk) * kSlabs + slab) * Traits::kConsumerThreads + threadIdx.x;
    return reinterpret_cast<float4*>(shared.buffers + Traits::kInboxOffset)[index];
  }

  static __device__ __forceinline__ void send(bool really, float4 part, float4& slot,
                                              TransactionBarrier& arrived, int owner) {
    if (!really) return;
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
