// Adds up the sums of the blocks of a cluster that share a tile's K. Targets without clusters do not split K.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace cutjit::portable {

// Block r finishes tokens r, r + Blocks and so on. The others write their sums for those to its inbox.
template <int Blocks, int Tokens, int Columns>
struct Inbox {
  static constexpr int kOwnTokens = (Tokens + Blocks - 1) / Blocks;

  float sums[Blocks][kOwnTokens][Columns];

  // Every thread calls these three in turn. No inbox may be written to before its block has started.
  static __device__ __forceinline__ void announce() { asm volatile("barrier.cluster.arrive.relaxed;"); }
  static __device__ __forceinline__ void wait_for_all() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }
  static __device__ __forceinline__ void deliver() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  __device__ __forceinline__ void send(int sender, int token, int column, float sum) {
    uint32_t address = __cvta_generic_to_shared(&sums[sender][token / Blocks][column]);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(token % Blocks));
    asm volatile("st.shared::cluster.f32 [%0], %1;" : : "r"(address), "f"(sum) : "memory");
  }
};

}  // namespace cutjit::portable
