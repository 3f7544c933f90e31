// The kernel: its prologue, and the division of its warps into roles. traits.cuh describes the design.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "hopper/epilogue.cuh"
#include "hopper/loader.cuh"
#include "hopper/reduction.cuh"

namespace cutjit::hopper {

// A product with an expander defines it.
template <class Traits>
__device__ __forceinline__ void run_expander(typename Traits::Params const&, typename Traits::Shared&,
                                             int warp);

#ifdef __CUDA_ARCH__
template <class Traits>
__device__ __forceinline__ void run_consumer(typename Traits::Params const& params,
                                             typename Traits::Shared& shared, int warpgroup) {
  if (Traits::kCanNarrow && warpgroup == Traits::kConsumers - 1 && shared.queue.first().is_narrow) {
    shared.loaded.leave();
    shared.queue.ring.leave();
    return;
  }
  typename Traits::template Mainloop<Traits> mainloop;
  wait_for_previous_grid();
  shared.queue.template for_each<(Traits::kSplitK > 1)>([&](Tile const& tile) {
    TileWriter<Traits> const writer(params.calls[tile.group], tile);
    typename decltype(mainloop)::Accumulators sums;
    mainloop.run(params, shared, tile, sums);
    if constexpr (Traits::kStreamK) {
      if (tile.hands_over) return params.handover.give(tile, sums);
      params.handover.take(tile, sums);
    }
    if constexpr (Traits::kSplitK == 1) {
      writer.write(params.calls[tile.group], tile, sums);
    } else {
      typename TileWriter<Traits>::Sums owned;
      Reduction<Traits>::run(shared, tile, sums, owned);
      writer.write(params.calls[tile.group], tile, owned);
    }
  });
}
#endif

// Registers for each thread. All roles start equal, and then the others hand theirs to the consumers. A block
// takes no more than it can use, which leaves the rest of the SM to the kernels before and after it.
template <class Traits>
struct Registers {
  static constexpr int kWarpgroups = Traits::kThreads / kWarpgroupThreads, kConsumers = Traits::kConsumers;
  static constexpr int kLoader = Traits::kLoaderRegisters, kExpander = Traits::kHasExpander ? 56 : 0;
  static constexpr int kWantedByAll = kConsumers * Traits::kConsumerRegisters + kLoader + kExpander;
  // ptxas checks the operands of one wgmma against the count at launch.
  static constexpr int kLeast = std::max(Traits::kTileM / 2 + 32, ceil_div(kWantedByAll, kWarpgroups));
  static constexpr int kAvailable = 65536 / (Traits::kThreads * Traits::kBlocksPerSm) / 8 * 8;
  static constexpr int kAtLaunch = std::min(ceil_div(kLeast, 8) * 8, kAvailable);
  static constexpr int kConsumer =
      std::min((kAtLaunch * kWarpgroups - kLoader - kExpander) / kConsumers / 8 * 8, 240);
};

template <class Traits>
__global__ void __maxnreg__(Registers<Traits>::kAtLaunch)
    multiply_tiles(__grid_constant__ typename Traits::Params const params) {
#ifdef __CUDA_ARCH__
  using Registers = hopper::Registers<Traits>;
  constexpr int kConsumerWarps = Traits::kConsumers * kWarpgroupWarps;
  constexpr int kLoaderWarp = Traits::kThreads / kWarpThreads - kWarpgroupWarps;
  extern __shared__ __align__(1024) uint8_t smem[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(smem);

  // The shuffle tells the compiler that branches on `warp` do not diverge.
  int const warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0), lane = threadIdx.x % kWarpThreads;
  allow_next_grid();
  if (warp == 0) {
    constexpr int kReadingWarps = kLoaderWarp;
    shared.loaded.init(Loader<Traits>::arrivals(params), kReadingWarps, lane);
    shared.queue.ring.init(1, kReadingWarps, lane);
    if constexpr (Traits::kHasExpander) shared.expanded.init(kWarpgroupWarps, kConsumerWarps, lane);
    if (Traits::kSplitK > 1 && lane == 0) shared.partials_arrived.init(1);
    cutlass::arch::fence_barrier_init();
  }
  shared.tables.fill();
  __syncthreads();
  Reduction<Traits>::start();

  // Each role keeps to its branch until it exits, or ptxas would ignore setmaxnreg and serialise the wgmmas.
  if (warp >= kLoaderWarp) {
    cutlass::arch::warpgroup_reg_dealloc<Registers::kLoader>();
    Loader<Traits>::run(params, shared, warp - kLoaderWarp);
    Reduction<Traits>::leave();
  } else if (warp >= kConsumerWarps) {
    if constexpr (Traits::kHasExpander) {
      cutlass::arch::warpgroup_reg_dealloc<Registers::kExpander>();
      run_expander<Traits>(params, shared, warp - kConsumerWarps);
      Reduction<Traits>::leave();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Registers::kConsumer>();
    run_consumer<Traits>(params, shared, warp / kWarpgroupWarps);
  }
#endif
}

}  // namespace cutjit::hopper
