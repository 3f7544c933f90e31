// The Hopper FP4 kernel and its launch. traits.cuh describes the design.
#pragma once

#ifndef LAB_PROMOTION
#define LAB_PROMOTION 3
#endif
#ifndef LAB_PREFETCH
#define LAB_PREFETCH Traits::kStages
#endif
#ifndef LAB_UNITS
#define LAB_UNITS (Traits::kTileM >= 96 ? 1 : 2)
#endif

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <climits>

#include "hopper_fp4/epilogue.cuh"
#include "hopper_fp4/expander.cuh"
#include "hopper_fp4/loader.cuh"
#include "hopper_fp4/mainloop.cuh"
#include "hopper_fp4/reduction.cuh"

namespace cutjit::hopper {

template <class Traits>
__device__ __forceinline__ void consume(typename Traits::Params const& params,
                                        typename Traits::Shared& shared) {
  Mainloop<Traits> mainloop;
  Tile tile;
  for (Scheduler<Traits> scheduler(params.calls); scheduler.next(tile);) {
    TileWriter<Traits> const writer(params.calls[tile.group], tile);
    typename Mainloop<Traits>::Accumulators sums;
    mainloop.run(params, shared, tile, sums);
    if constexpr (Traits::kSplitK == 1) {
      writer.write(params.calls[tile.group], tile, sums);
    } else {
      typename TileWriter<Traits>::Sums owned;
      Reduction<Traits>::run(shared, sums, owned);
      writer.write(params.calls[tile.group], tile, owned);
      return;
    }
  }
}

// Where the consumers need more than an equal share of the registers, the other roles give theirs up.
template <class Traits>
struct Registers {
  static constexpr int kWarpgroups = Traits::kThreads / kWarpgroupThreads;
  static constexpr int kAtLaunch = 65536 / (Traits::kThreads * Traits::kBlocksPerSm) / 8 * 8;
  static constexpr int kLoader = 40, kExpander = Traits::kHasExpander ? 56 : 0;
  static constexpr int kConsumer =
      std::min((kAtLaunch * kWarpgroups - kLoader - kExpander) / Traits::kConsumers / 8 * 8, 232);
  static constexpr bool kRebalanced = Traits::kSlabs * Traits::kTileM / 2 + 72 > kAtLaunch;
};

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    fp4_gemm(__grid_constant__ typename Traits::Params const params) {
  using Registers = hopper::Registers<Traits>;
  constexpr int kConsumerWarps = Traits::kConsumers * kWarpgroupWarps;
  constexpr int kLoaderWarp = Traits::kThreads / kWarpThreads - kWarpgroupWarps;
  extern __shared__ __align__(1024) uint8_t smem[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(smem);

  // The shuffle tells the compiler that branches on `warp` do not diverge.
  int const warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0), lane = threadIdx.x % kWarpThreads;
  if (warp == 0) {
    shared.loaded.init(Loader<Traits>::arrivals(params),
                       kConsumerWarps + Traits::kHasExpander * kWarpgroupWarps, lane);
    shared.expanded.init(kWarpgroupWarps, kConsumerWarps, lane);
    if (Traits::kSplitK > 1 && lane == 0) Reduction<Traits>::init(shared);
    cutlass::arch::fence_barrier_init();
  } else if (warp == 1 && lane == 0) {
    Traits::A::prefetch_maps(params.a_maps);
    Traits::B::prefetch_maps(params.b_maps);
  }
  __syncthreads();
  allow_next_grid();

  // Each role keeps to its branch until it exits, or ptxas would ignore setmaxnreg and serialise the wgmmas.
  if (warp >= kLoaderWarp) {
    if constexpr (Registers::kRebalanced) cutlass::arch::warpgroup_reg_dealloc<Registers::kLoader>();
    if (warp == kLoaderWarp + 1) Loader<Traits>::prefetch(params);
    wait_for_previous_grid();
    Loader<Traits>::run(params, shared, warp - kLoaderWarp);
  } else if (warp >= kConsumerWarps) {
    if constexpr (Traits::kHasExpander) {
      if constexpr (Registers::kRebalanced) cutlass::arch::warpgroup_reg_dealloc<Registers::kExpander>();
      wait_for_previous_grid();
      Expander<Traits>::run(params, shared, warp - kConsumerWarps);
    }
  } else {
    if constexpr (Registers::kRebalanced) cutlass::arch::warpgroup_reg_alloc<Registers::kConsumer>();
    wait_for_previous_grid();
    consume<Traits>(params, shared);
  }
}

template <class Config>
struct Fp4Gemm {
  using Traits = hopper::Traits<Config>;
  using Params = typename Traits::Params;
  static constexpr int kSmemBytes = sizeof(typename Traits::Shared);
  static_assert(kSmemBytes <= Config::kSmemBudgetBytes, "the family's legality rule has miscounted");

  static size_t workspace_bytes(int count) { return GroupList<Config::kGrouping>::workspace_bytes(count); }

  static Error launch(Problem const* problems, Arguments const* arguments, int count, void* workspace,
                      void* stream) {
    int64_t const tiles = Scheduler<Traits>::most_tiles(problems, count);
    if (tiles == 0) return nullptr;
    if (tiles > INT_MAX / Config::kSplitK) return "the problem has more tiles than a grid has blocks";

    Params params{};
    if (Error error = params.calls.assign(problems, arguments, count, workspace, stream)) return error;
    // A list has no tensor maps, which would take four for each group.
    if constexpr (Config::kGrouping != Grouping::kList) {
      Call const& call = params.calls.first[0];
      if (Error error = Traits::A::encode(params.a_maps, params.a(call, 0, 0), call.problem.batch))
        return error;
      if (Error error = Traits::B::encode(params.b_maps, params.b(call, 0, 0), call.problem.batch))
        return error;
    }
    int64_t const blocks = Config::kSplitK > 1 ? tiles * Config::kSplitK
                                               : std::min(tiles, problems->sm_count * Config::kBlocksPerSm);
    LaunchShape const shape{dim3(blocks), Traits::kThreads, kSmemBytes, Config::kSplitK,
                            /* overlap = */ true};
    return cutjit::launch<fp4_gemm<Traits>>(shape, params, stream);
  }
};

}  // namespace cutjit::hopper
