// The loader warpgroup: fills the ring of stages, running ahead across tiles of the output.
//
// A stage takes four boxes, and each warp issues one. A single warp would need longer for all four than the
// consumers need for a narrow tile. With two sets of weights, their warps issue one for each.
#pragma once

#include "common/memory.cuh"
#include "hopper/gather.cuh"
#include "hopper/traits.cuh"

namespace cutjit::hopper {

template <class Traits>
struct Loader {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Params = typename Traits::Params;
  using Shared = typename Traits::Shared;
  using Stage = typename Traits::Stage;
  static constexpr int kSets = Traits::kWeightSets;
  using Boxes = TmaBox[kSets];

  // A stage is full when each warp's box has come and, if they have any to copy, every thread's bytes too.
  static __device__ __forceinline__ int arrivals(Params const& params) {
    return kWarpgroupWarps + (params.all_by_tma ? 0 : kWarpgroupThreads);
  }

  static __device__ __forceinline__ void run(Params const& params, Shared& shared, int warp) {
    Cursor<Traits::kStages> cursor;
    Cursor<TileQueue::kSlots> queued;
    // If the first tile follows from the parameters alone, it is found before the wait.
    bool const is_in_params = Traits::kGrouping != Grouping::kOffsets && params.calls.is_inline();
    if constexpr (Traits::kGrouping == Grouping::kOffsets) prefetch_offsets_and_maps(params.calls[0], warp);
    // Of what a kernel that was held back reads, only A can be unfinished.
    bool const is_held_back =
        Traits::kGrouping == Grouping::kOffsets && Traits::kHasPrepass && params.is_held_back;
    if (!is_in_params && !is_held_back) wait_for_previous_grid();
    Scheduler<Traits> scheduler(params.calls);
    Tile tile{};
    for (bool is_first = true; scheduler.next(params.calls, tile); is_first = false) {
      if (warp == 0) shared.queue.push(queued, tile);
      Boxes boxes;
#pragma unroll
      for (int set = 0; set < kSets; ++set) boxes[set] = box_of(params, tile, warp, set);
      if (is_in_params && is_first) {
        for (TmaBox const& box : boxes) prefetch(box, tile, warp);
        wait_for_previous_grid();
      }
      if (is_held_back && is_first && !loads_weights(warp)) wait_for_previous_grid();
      if (boxes[0].bytes && !params.calls.is_inline()) boxes[0].acquire_map();
      auto const copy_weights = [&](Stage& stage, int k_tile) {
#pragma unroll
        for (int set = 0; set < kSets; ++set)
          B::copy_the_rest(stage.b + set * B::kBytes, params.b(tile, set), k_tile);
      };
      if constexpr (Traits::kGathers) {
        TokenGather<Traits::kTileM> const gather(params.calls[0].routing, tile);
        fill<true>(params, shared, tile, boxes, warp, cursor, [&](Stage& stage, int k_tile) {
          if (!params.has_weights_by_tma) copy_weights(stage, k_tile);
          gather.copy(stage.a, params.calls[0], k_tile);
          return true;
        });
      } else if constexpr (Traits::kHasOwnCopies) {
        typename Traits::template Copies<Traits> copies(params, tile, loads_weights(warp));
        fill<true>(params, shared, tile, boxes, warp, cursor, [&](Stage& stage, int k_tile) {
          if (B::kHasScales && !params.has_weights_by_tma) copy_weights(stage, k_tile);
          return copies.copy(stage, k_tile) || (B::kHasScales && !params.has_weights_by_tma);
        });
      } else if (params.all_by_tma) {
        fill<false>(params, shared, tile, boxes, warp, cursor, nullptr);
      } else {
        fill<true>(params, shared, tile, boxes, warp, cursor, [&](Stage& stage, int k_tile) {
          copy_weights(stage, k_tile);
          A::copy_the_rest(stage.a, params.a(tile), k_tile);
          return true;
        });
      }
    }
    if (warp == 0) shared.queue.close(queued);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static __device__ __forceinline__ bool loads_weights(int warp) { return warp >= 2; }

  static __device__ __forceinline__ TmaBox box_of(Params const& params, Tile const& tile, int warp, int set) {
    auto const& entry = params.calls[tile.group];
    if (set > 0 && !loads_weights(warp)) return {};
    return loads_weights(warp)
               ? B::tma_box(params.b(tile, set), entry.b_maps[set % Traits::kMatrices],
                            A::kBytes + set * B::kBytes, warp % 2)
               : A::tma_box(params.a(tile), entry.a_maps[entry.height_index(tile)], 0, warp % 2);
  }

  // Starts the first weights on their way from DRAM while the previous kernel ends. L2 is coherent, so this
  // is safe even if that kernel is still writing them. Prefetching more only delays the real loads.
  static __device__ __forceinline__ void prefetch(TmaBox const& box, Tile const& tile, int warp) {
    if (box.bytes && cute::elect_one_sync()) {
      loads_weights(warp) ? box.prefetch_to_l2(tile.k_begin) : cute::prefetch_tma_descriptor(box.map);
    }
  }

  static __device__ __forceinline__ void prefetch_offsets_and_maps(typename Traits::Entry const& entry,
                                                                   int warp) {
    auto const prefetch_map = [&](OperandRoutes routes, OperandMaps const& maps) {
      if (warp % 2 ? routes.scales.by_tma : routes.data.by_tma)
        cute::prefetch_tma_descriptor(warp % 2 ? &maps.scales : &maps.data);
    };
    if (loads_weights(warp)) {
      for (int i = 0; i < Traits::kMatrices; ++i) prefetch_map(entry.b_routes[i], entry.b_maps[i]);
    } else {
      for (int i = 0; i < Traits::kHeights; ++i) prefetch_map(entry.a_routes[i], entry.a_maps[i]);
    }
    prefetch_to_l2(entry.arguments.offsets);
  }

  // `copy(stage, k_tile)` starts this thread's share of what does not go by TMA, and returns whether any of
  // that is still in flight.
  template <bool WithCopies, class Copy>
  static __device__ __forceinline__ void fill(Params const& params, Shared& shared, Tile const& tile,
                                              Boxes const& boxes, int warp, Cursor<Traits::kStages>& cursor,
                                              Copy copy) {
    // Weights pass through the L2 once, and should not push out A or the workspace, which are read again.
    // But a row may start in the line in which the row before it ends, and that is read again much later.
    using Hint = cute::TMA::CacheHintSm90;
    int const first_fleeting = loads_weights(warp) ? params.has_split_lines : INT_MAX;
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile, cursor.advance()) {
      auto& stage = shared.stage(cursor.stage);
      TransactionBarrier& full = shared.loaded.full[cursor.stage];
      Hint const hint = k_tile < first_fleeting ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST;
      shared.loaded.wait_empty(cursor);
      if (cute::elect_one_sync()) {
        full.arrive_and_expect_tx(boxes[0].bytes + (kSets - 1) * boxes[kSets - 1].bytes);
#pragma unroll
        for (int set = 0; set < kSets; ++set) {
          if ((!WithCopies && set == 0) || boxes[set].bytes) boxes[set].load(stage.a, full, k_tile, hint);
        }
      }
      if constexpr (WithCopies) {
        if (copy(stage, k_tile)) {
          cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t const*>(&full));
        } else {
          full.arrive();
        }
      }
    }
  }
};

}  // namespace cutjit::hopper
