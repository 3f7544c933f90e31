// The loader warpgroup: fills the ring of stages, running ahead across tiles of the output.
//
// A stage takes four boxes, and each warp issues one. A single warp would need longer for all four than the
// consumers need for a narrow tile.
#pragma once

#include "hopper_fp4/traits.cuh"

namespace cutjit::hopper {

template <class Traits>
struct Loader {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Params = typename Traits::Params;
  using Shared = typename Traits::Shared;

  // A stage is full when each warp's box has come and, if they have any to copy, every thread's bytes too.
  static __device__ __forceinline__ int arrivals(Params const& params) {
    return kWarpgroupWarps + (params.all_by_tma ? 0 : kWarpgroupThreads);
  }

  static __device__ __forceinline__ void run(Params const& params, Shared& shared, int warp) {
    Cursor<Traits::kStages> cursor;
    Scheduler<Traits> scheduler(params.calls);
    Tile tile;
    bool has_tile = scheduler.first(tile, [&] { prefetch(box_of(params, tile, warp), tile, warp); });
    for (; has_tile; has_tile = scheduler.next(tile)) {
      TmaBox const box = box_of(params, tile, warp);
      if (Traits::kGrouping == Grouping::kList && box.bytes && params.calls.count > params.calls.kInline)
        box.acquire_map();
      if (params.all_by_tma) {
        fill<false>(params, shared, tile, box, cursor);
      } else {
        fill<true>(params, shared, tile, box, cursor);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static __device__ __forceinline__ bool loads_weights(int warp) { return warp >= 2; }

  static __device__ __forceinline__ TmaBox box_of(Params const& params, Tile const& tile, int warp) {
    auto const& entry = params.calls[tile.group];
    return loads_weights(warp) ? B::tma_box(params.b(tile), entry.b_maps, A::kBytes, warp % 2)
                               : A::tma_box(params.a(tile), entry.a_maps, 0, warp % 2);
  }

  // Starts the first weights on their way from DRAM while the previous kernel ends. L2 is coherent, so this
  // is safe even if that kernel is still writing them. Prefetching more only delays the real loads.
  static __device__ __forceinline__ void prefetch(TmaBox const& box, Tile const& tile, int warp) {
    if (box.bytes && cute::elect_one_sync()) {
      loads_weights(warp) ? box.prefetch_to_l2(tile.k_begin) : cute::prefetch_tma_descriptor(box.map);
    }
  }

  template <bool WithCopies>
  static __device__ __forceinline__ void fill(Params const& params, Shared& shared, Tile const& tile,
                                              TmaBox const& box, Cursor<Traits::kStages>& cursor) {
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile, cursor.advance()) {
      auto& stage = shared.stage(cursor.stage);
      TransactionBarrier& full = shared.loaded.full[cursor.stage];
      shared.loaded.wait_empty(cursor);
      if (cute::elect_one_sync()) {
        full.arrive_and_expect_tx(box.bytes);
        if (!WithCopies || box.bytes) box.load(stage.a, full, k_tile);
      }
      if constexpr (WithCopies) {
        B::copy_the_rest(stage.b, params.b(tile), k_tile);
        A::copy_the_rest(stage.a, params.a(tile), k_tile);
        cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t const*>(&full));
      }
    }
  }
};

}  // namespace cutjit::hopper
