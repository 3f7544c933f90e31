// Hopper's gated mainloop. A stage holds A, the gate's weights and up's, and one wgmma multiplies by both.
#pragma once

#include "gated/warp_groups.cuh"

namespace cutjit::builder {

// `Half` is CUTLASS's mainloop for the result's tile, which gives the TMA copies. `Whole` is that for twice
// the width, which gives the shared memory and multiplies.
template <class Half, class Whole>
struct SideBySide : PairedInRegisters<Half, Whole::TmaTransactionBytes> {
  using typename Half::MainloopPipeline;
  using typename Half::PipelineState;
  using typename PairedInRegisters<Half, Whole::TmaTransactionBytes>::Params;
  using TensorStorage = typename Whole::TensorStorage;

  static_assert(cute::is_same_v<typename Half::SmemLayoutAtomB, typename Whole::SmemLayoutAtomB>);

  template <class Inputs, class Place, class KTile>
  CUTLASS_DEVICE void load(Params const& params, MainloopPipeline pipeline, PipelineState state,
                           Inputs const& inputs, Place const& place, KTile k, int k_tiles, int thread,
                           uint32_t rank, TensorStorage& smem) {
    auto const maps_in = [](typename Half::Params const& own) {
      return cute::make_tuple(own.tma_load_a.get_tma_descriptor(), own.tma_load_b.get_tma_descriptor());
    };
    load(params, pipeline, state, inputs, both(maps_in(params.gate), maps_in(params.up)), place, k, k_tiles,
         thread, rank, smem);
  }

  template <class Inputs, class Maps, class Place, class KTile>
  CUTLASS_DEVICE void load(Params const& params, MainloopPipeline pipeline, PipelineState state,
                           Inputs const& inputs, Both<Maps> const& maps, Place const& place, KTile k,
                           int k_tiles, int, uint32_t rank, TensorStorage& smem) {
    using namespace cute;
    if (!elect_one_sync()) return;
    Layout<typename Half::DispatchPolicy::ClusterShape> const cluster{};
    auto const in_cluster = cluster.get_flat_coord(rank);
    uint16_t const a_sharers = create_tma_multicast_mask<1>(cluster, in_cluster);
    uint16_t const b_sharers = create_tma_multicast_mask<0>(cluster, in_cluster);

    // The gate's tile and up's have the same coordinates, in tensor maps of their own.
    auto const& copy_a = params.gate.tma_load_a;
    auto const& copy_b = params.gate.tma_load_b;
    auto const slice_a = copy_a.get_slice(get<1>(in_cluster));
    auto const slice_b = copy_b.get_slice(get<0>(in_cluster));
    Tensor from_a = slice_a.partition_S(get<0>(inputs)(_, _, get<0>(place), _, get<3>(place)));
    Tensor from_b = slice_b.partition_S(get<1>(inputs)(_, _, get<1>(place), _, get<3>(place)));

    Tensor smem_a = make_tensor(make_smem_ptr(smem.smem_A.data()), typename Whole::SmemLayoutA{});
    Tensor smem_b = make_tensor(make_smem_ptr(smem.smem_B.data()), typename Whole::SmemLayoutB{});
    Tensor to_a = slice_a.partition_D(smem_a);  // (TMA, TMA_M, TMA_K, PIPE)
    Tensor halves = flat_divide(smem_b, make_tile(size<1>(typename Half::TileShape{})));  // (N, 2, K, PIPE)
    Tensor to_gate = slice_b.partition_D(halves(_, _0{}, _, _));
    Tensor to_up = slice_b.partition_D(halves(_, _1{}, _, _));

    CUTLASS_PRAGMA_NO_UNROLL
    for (; k_tiles > 0; --k_tiles, ++k, ++state) {
      pipeline.producer_acquire(state);
      auto& barrier = *pipeline.producer_get_barrier(state);
      int const stage = state.index();
      copy(copy_a.with(get<0>(maps.gate), barrier, a_sharers), from_a(_, _, _, *k), to_a(_, _, _, stage));
      copy(copy_b.with(get<1>(maps.gate), barrier, b_sharers), from_b(_, _, _, *k), to_gate(_, _, _, stage));
      copy(copy_b.with(get<1>(maps.up), barrier, b_sharers), from_b(_, _, _, *k), to_up(_, _, _, stage));
    }
  }

  template <class Accumulators>
  CUTLASS_DEVICE void mma(MainloopPipeline pipeline, PipelineState state, Accumulators& accumulators,
                          int k_tiles, int thread, TensorStorage& smem, Params const&) {
    using namespace cute;
    // A thread's values of a wgmma go along N, so the gate's all come before up's.
    auto const pairs = accumulators.layout();
    auto const gates =
        make_layout(pairs.shape(), transform_leaf(pairs.stride(), [](auto s) { return s * _2{}; }));
    Tensor sums = make_tensor(&accumulators.data()->gate,
                              replace<0>(gates, make_layout(layout<0>(gates), Layout<_2, _1>{})));
    Whole{}.mma(pipeline, state, sums, k_tiles, thread, smem, typename Whole::Params{});
  }

  CUTLASS_DEVICE void mma_tail(MainloopPipeline pipeline, PipelineState state, int k_tiles) {
    Whole{}.mma_tail(pipeline, state, k_tiles);
  }
};

}  // namespace cutjit::builder
