// Passes a block's tiles from the loader to the other roles. Finding a tile takes a few hundred dependent
// instructions, which the loader, running ahead, has time for and the consumers have not.
#pragma once

#include "common/routing.cuh"
#include "hopper/tiling.cuh"

namespace cutjit::hopper {

struct TileQueue {
  static constexpr int kSlots = 4;

  Ring<kSlots> ring;
  Tile tiles[kSlots];

  // By one warp.
  __device__ __forceinline__ void push(Cursor<kSlots>& at, Tile const& tile) {
    ring.wait_empty(at);
    if (threadIdx.x % kWarpThreads == 0) tiles[at.stage] = tile;
    ring.publish(at.stage);
    at.advance();
  }
  __device__ __forceinline__ void close(Cursor<kSlots>& at) { push(at, {kNoGroup}); }

  // Stays as it is until the calling warp releases it, or leaves the ring.
  __device__ __forceinline__ Tile const& first() const {
    ring.wait_full({});
    return tiles[0];
  }

  // Calls `work` with each tile. By all the warps of the other roles.
  template <bool JustOne, class Work>
  __device__ __forceinline__ void for_each(Work work) {
    for (Cursor<kSlots> at;; at.advance()) {
      ring.wait_full(at);
      if (tiles[at.stage].group == kNoGroup) return;
      work(tiles[at.stage]);
      if constexpr (JustOne) return;
      ring.release(at.stage);
    }
  }
};

}  // namespace cutjit::hopper
