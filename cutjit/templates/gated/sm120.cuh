// The gated mainloop of sm_120a: CUTLASS's runs over a tile's K twice, for the gate and then for up.
//
// A stage with both would need two tiles of scales, 256 rows, and leave no room for a second stage of MXFP8.
#pragma once

#include "gated/warp_groups.cuh"

namespace cutjit::builder {

template <class Mainloop>
struct Sm120InTurn : PairedInRegisters<Mainloop> {
  using typename Mainloop::MainloopPipeline;
  using typename Mainloop::PipelineState;
  using typename Mainloop::TensorStorage;
  using typename PairedInRegisters<Mainloop>::Params;

  template <class Inputs, class Place, class KTile>
  CUTLASS_DEVICE void load(Params const& params, MainloopPipeline pipeline, PipelineState state,
                           Inputs const& inputs, Place const& place, KTile k, int k_tiles, int thread,
                           uint32_t rank, TensorStorage& smem) {
    auto const [gate, up] = this->of_weights(inputs);
    Mainloop::load(params.gate, pipeline, stage_of(state), gate, place, k, k_tiles, thread, rank, smem);
    Mainloop::load(params.up, pipeline, stage_of(state, k_tiles), up, place, k, k_tiles, thread, rank, smem);
  }

  template <class Inputs, class Maps, class Place, class KTile>
  CUTLASS_DEVICE void load(Params const& params, MainloopPipeline pipeline, PipelineState state,
                           Inputs const& inputs, Both<Maps> const& maps, Place const& place, KTile k,
                           int k_tiles, int thread, uint32_t rank, TensorStorage& smem) {
    auto const [gate, up] = this->of_weights(inputs);
    Mainloop::load(params.gate, pipeline, stage_of(state), gate, maps.gate, place, k, k_tiles, thread, rank,
                   smem);
    Mainloop::load(params.up, pipeline, stage_of(state, k_tiles), up, maps.up, place, k, k_tiles, thread,
                   rank, smem);
  }

  CUTLASS_DEVICE void load_tail(MainloopPipeline pipeline, PipelineState state) {
    Mainloop::load_tail(pipeline, stage_of(state));
  }

  template <class Accumulators>
  CUTLASS_DEVICE void mma(MainloopPipeline pipeline, PipelineState state, Accumulators& accumulators,
                          int k_tiles, int thread, TensorStorage& smem, Params const& params) {
    auto const pass = [&](PipelineState first, typename Mainloop::Params const& own) {
      auto sums = cute::make_tensor<float>(accumulators.layout());
      Mainloop::mma(pipeline, first, sums, k_tiles, thread, smem, own);
      Mainloop::mma_tail(pipeline, first, k_tiles);
      return sums;
    };
    auto const gate = pass(stage_of(state), params.gate);
    accumulators = zip_sums(gate, pass(stage_of(state, k_tiles), params.up));
  }

  CUTLASS_DEVICE void mma_tail(MainloopPipeline, PipelineState, int) {}

 private:
  // The kernel counts one stage for each K tile so far, where there were two.
  CUTLASS_DEVICE static PipelineState stage_of(PipelineState counted, int further = 0) {
    return counted.advance(counted.count() + further);
  }
};

}  // namespace cutjit::builder
