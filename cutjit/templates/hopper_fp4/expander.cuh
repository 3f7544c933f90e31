// The expander warpgroup: fills the ring of expanded tokens from the ring of loaded stages.
#pragma once

#include "hopper_fp4/expansion.cuh"

namespace cutjit::hopper {

template <class Traits>
__device__ __forceinline__ void run_expander(typename Traits::Params const& params,
                                             typename Traits::Shared& shared, int warp) {
  ExpanderLane<Traits::kTileM> const lane(warp);
  Cursor<Traits::kStages> loaded;
  Cursor<Traits::kExpandedStages> expanded;
  wait_for_previous_grid();
  shared.queue.template for_each<(Traits::kSplitK > 1)>([&](Tile const tile) {
    TokenReader<typename Traits::Expansion> const reader(params.a(tile), lane);
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile, loaded.advance(), expanded.advance()) {
      shared.loaded.wait_full(loaded);
      shared.expanded.wait_empty(expanded);
      expand(reader, lane, shared.stage(loaded.stage).a, k_tile, shared.expanded_stage(expanded.stage));
      // TMA is to overwrite what was read, and wgmma to read what was written.
      cutlass::arch::fence_view_async_shared();
      shared.loaded.release(loaded.stage);
      shared.expanded.publish(expanded.stage);
    }
  });
}

}  // namespace cutjit::hopper
