// The loader warpgroup: fills the ring of stages, running ahead across tiles of the output.
#pragma once

#include "hopper_fp4/traits.cuh"

namespace cutjit::hopper {

template <class Traits>
struct Loader {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Params = typename Traits::Params;
  using Shared = typename Traits::Shared;

  // A stage is full when TMA's bytes have come and, if they have any to copy, every thread's have too.
  static __device__ __forceinline__ int arrivals(Params const& params) {
    return params.all_by_tma() ? 1 : 1 + kWarpgroupThreads;
  }

  // Starts the first weights on their way from DRAM while the previous kernel ends. L2 is coherent, so this
  // is safe even if that kernel is still writing them. By one warp.
  static __device__ __forceinline__ void prefetch(Params const& params) {
    if constexpr (Traits::kGrouping == Grouping::kNone) {
      Tile tile;
      if (Scheduler<Traits>(params.calls).next(tile) && cute::elect_one_sync()) {
        int const end = min(tile.k_end, tile.k_begin + LAB_PREFETCH);
#pragma unroll 1
        for (int k_tile = tile.k_begin; k_tile < end; ++k_tile) B::prefetch_to_l2(params.b(tile), k_tile);
      }
    }
  }

  static __device__ __forceinline__ void run(Params const& params, Shared& shared, int warp) {
    if (params.all_by_tma()) {
      if (warp == 0) fill<false>(params, shared, warp);
    } else {
      fill<true>(params, shared, warp);
      asm volatile("cp.async.wait_all;" ::: "memory");
    }
  }

 private:
  template <bool WithCopies>
  static __device__ __forceinline__ void fill(Params const& params, Shared& shared, int warp) {
    uint32_t const tma_bytes = A::tma_bytes(params.a_maps) + B::tma_bytes(params.b_maps);
    Cursor<Traits::kStages> cursor;
    Tile tile;
    for (Scheduler<Traits> scheduler(params.calls); scheduler.next(tile);) {
#pragma unroll 1
      for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile, cursor.advance()) {
        auto& stage = shared.stage(cursor.stage);
        TransactionBarrier& full = shared.loaded.full[cursor.stage];
        shared.loaded.wait_empty(cursor);
        if (warp == 0 && cute::elect_one_sync()) {
          full.arrive_and_expect_tx(tma_bytes);
          if constexpr (Traits::kGrouping != Grouping::kList) {
            A::load_by_tma(stage.a, full, params.a(tile), k_tile);
            B::load_by_tma(stage.b, full, params.b(tile), k_tile);
          }
        }
        if constexpr (WithCopies) {
          int const thread = threadIdx.x % kWarpgroupThreads;
          A::copy_the_rest(stage.a, params.a(tile), k_tile, thread);
          B::copy_the_rest(stage.b, params.b(tile), k_tile, thread);
          cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t const*>(&full));
        }
      }
    }
  }
};

}  // namespace cutjit::hopper
