// The gated blockwise mainloop of sm_100a. Its warps promote the gate's sums into registers, and then up's.
#pragma once

#include "gated/sm100_loads.cuh"
#include "gated/sums.cuh"

namespace cutjit::builder {

// The loads of A and B, under the names that they have in the other mainloops.
template <class Mainloop>
struct WithUsualNames : Mainloop {
  using Mainloop::Mainloop;

  template <class... Args>
  CUTLASS_DEVICE auto load_init(Args&&... args) const {
    return Mainloop::load_ab_init(args...);
  }

  template <class... Args>
  CUTLASS_DEVICE auto load(Args const&... args) {
    return Mainloop::load_ab(args...);
  }
};

template <class Mainloop>
struct BlockwiseInTurn : Sm100Loads<WithUsualNames<Mainloop>> {
  using Loads = Sm100Loads<WithUsualNames<Mainloop>>;
  using Loads::Loads;
  using typename Loads::Params;
  using typename Mainloop::TensorStorage;

  template <class Shape>
  CUTLASS_DEVICE auto load_ab_init(Shape const& shape, Params const& params, TensorStorage& smem) const {
    return counted(Mainloop::load_ab_init(shape, params.gate, smem),
                   this->up_.load_ab_init(shape, params.up, smem));
  }

  template <class Shape>
  CUTLASS_DEVICE auto load_ab_init(Shape const& shape, Params const& params, TensorStorage& smem,
                                   typename Loads::TensorMapStorage& staged, int sm_count, int sm,
                                   int group) const {
    return Loads::load_init(shape, params, smem, staged, sm_count, sm, group);
  }

  template <class... Args>
  CUTLASS_DEVICE auto load_ab(Args const&... args) {
    return Loads::load(args...);
  }

  template <class Shape>
  CUTLASS_DEVICE auto load_sf_init(Shape const& shape, Params const& params, TensorStorage& smem) const {
    return counted(Mainloop::load_sf_init(shape, params.gate, smem),
                   Mainloop::load_sf_init(shape, params.up, smem));
  }

  template <class Shape>
  CUTLASS_DEVICE auto load_sf_init(Shape const& shape, Params const& params, TensorStorage& smem,
                                   int group) const {
    return load_sf_update(shape, params, smem, group);
  }

  // A grouped kernel takes A's tiles from the first of the inputs.
  template <class Shape>
  CUTLASS_DEVICE auto load_sf_update(Shape const& shape, Params const& params, TensorStorage& smem,
                                     int group) const {
    auto const gate = Mainloop::load_sf_update(shape, params.gate, smem, group);
    return cute::make_tuple(cute::get<0>(gate),
                            both(gate, Mainloop::load_sf_update(shape, params.up, smem, group)));
  }

  template <class Pipeline, class State, class Tiles, class Inputs, class... Rest>
  CUTLASS_DEVICE auto load_sf(Pipeline pipeline, State state, cute::tuple<Tiles, Both<Inputs>> const& inputs,
                              Rest const&... rest) {
    return load_scales(pipeline, state, cute::get<1>(inputs), rest...);
  }

  // In a plain kernel each of a warp's lanes copies a scale of B, unless that lies outside the layout. With
  // two scales to a tile, the others would land in later stages. So the layout must end with the tile.
  template <class Pipeline, class State, class Inputs, class Place, class... Rest>
  CUTLASS_DEVICE auto load_sf(Pipeline pipeline, State state, CountedInputs<Inputs> inputs,
                              Place const& place, Rest const&... rest) {
    auto const end_with_tile = [&](auto& layout) {
      auto& blocks = cute::get<0, 1>(layout.shape());
      blocks = cute::min(blocks, (cute::get<1>(place) + 1) * Mainloop::ScaleNsPerTile);
    };
    end_with_tile(inputs.gate.layout_SFB);
    end_with_tile(inputs.up.layout_SFB);
    return load_scales(pipeline, state, inputs, place, rest...);
  }

  using Mainloop::mma_init;

  template <class... Rest>
  CUTLASS_DEVICE auto mma_init(Params const& params, Rest&&... rest) const {
    return Mainloop::mma_init(params.gate, rest...);
  }

  // Each K tile is multiplied from zero, so the MMA's warp need not know whose it is.
  template <class Pipelines, class States, class Tmem, class Inputs, class Place>
  CUTLASS_DEVICE auto mma(Pipelines pipelines, States states, Tmem& tmem, Inputs const& inputs, Place place,
                          int k_tiles) {
    return Mainloop::mma(pipelines, states, tmem, inputs, place, 2 * k_tiles);
  }

  template <class Pipelines, class States, class... Rest>
  CUTLASS_DEVICE auto accum(Pipelines pipelines, States states, Rest const&... rest) {
    auto const gate = Mainloop::accum(pipelines, states, rest...);
    auto const [up, copy, after] = Mainloop::accum(pipelines, cute::get<2>(gate), rest...);
    return cute::make_tuple(zip_sums(cute::get<0>(gate), up), copy, after);
  }

 private:
  template <class Pipeline, class State, class Inputs, class... Rest>
  CUTLASS_DEVICE auto load_scales(Pipeline pipeline, State state, Both<Inputs> const& inputs,
                                  Rest const&... rest) {
    State const after = cute::get<0>(Mainloop::load_sf(pipeline, state, inputs.gate, rest...));
    return Mainloop::load_sf(pipeline, after, inputs.up, rest...);
  }
};

}  // namespace cutjit::builder
