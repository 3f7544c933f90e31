// The loads of the gated mainloops of sm_100a: CUTLASS's run over a tile's K for the gate, and then for up.
//
// So the loads and the MMAs stay CUTLASS's own, whatever the format. One MMA for both would need loads of
// half tiles, which the 128x4 layout of block scales does not have.
#pragma once

#include "gated/pair.cuh"

namespace cutjit::builder {

// The kernel loads a tile in two calls, between which it lets the epilogue's loads start. It takes this from
// the first to the second, in place of the next K tile.
template <class KTile>
struct AfterPrologue {
  KTile first, next;
  int loaded;
  bool has_new_maps;
};

// `gate` and `up` take a pipeline's state, the first K tile, a count, and whether their tensor maps are new.
template <class Gate, class Up, class State, class KTile>
CUTLASS_DEVICE auto load_in_turn(Gate gate, Up, State state, KTile k, int k_tiles, bool has_new_maps) {
  auto const [after, next] = gate(state, k, k_tiles, has_new_maps);
  return cute::make_tuple(after, AfterPrologue<KTile>{k, next, k_tiles, has_new_maps});
}

template <class Gate, class Up, class State, class KTile>
CUTLASS_DEVICE auto load_in_turn(Gate gate, Up up, State state, AfterPrologue<KTile> k, int k_tiles, bool) {
  State const after = cute::get<0>(gate(state, k.next, k_tiles, false));
  return up(after, k.first, k.loaded + k_tiles, k.has_new_maps);
}

// A plain kernel takes the count of K tiles from its mainloop's inputs.
template <class Inputs>
struct CountedInputs : Both<Inputs> {
  decltype(Inputs::k_tiles) k_tiles;
};

template <class Inputs>
CUTLASS_DEVICE CountedInputs<Inputs> counted(Inputs const& gate, Inputs const& up) {
  return {{gate, up}, gate.k_tiles};
}

// These mainloops keep the addresses of their tensor maps, so the base is the gate's and `up_` is another.
template <class Mainloop>
struct Sm100Loads : Paired<Mainloop> {
  using typename Mainloop::TensorStorage;
  using typename Paired<Mainloop>::Params;
  using typename Paired<Mainloop>::TensorMapStorage;

  template <class Cluster>
  CUTLASS_DEVICE Sm100Loads(Params const& params, Cluster cluster, uint32_t rank)
      : Paired<Mainloop>(params.gate, cluster, rank), up_(params.up, cluster, rank) {}

  CUTLASS_DEVICE void prefetch_tma_descriptors() {
    Mainloop::prefetch_tma_descriptors();
    up_.prefetch_tma_descriptors();
  }

  template <class Shape>
  CUTLASS_DEVICE auto load_init(Shape const& shape, TensorStorage& smem) const {
    return counted(Mainloop::load_init(shape, smem), up_.load_init(shape, smem));
  }

  template <class Pipeline, class State, class Inputs, class Place, class KTile>
  CUTLASS_DEVICE auto load(Pipeline pipeline, State state, Inputs const& inputs, Place const& place, KTile k,
                           int k_tiles) {
    auto const loader = [&](Mainloop& mainloop, auto const& own) {
      return [&](State at, auto from, int count, bool) {
        return mainloop.load(pipeline, at, own, place, from, count);
      };
    };
    return load_in_turn(loader(*this, inputs.gate), loader(up_, inputs.up), state, k, k_tiles, false);
  }

  // A grouped kernel takes A's tiles from the first of the inputs, and the tensor maps from the last.
  template <class Shape>
  CUTLASS_DEVICE auto load_init(Shape const& shape, Params const& params, TensorStorage& smem,
                                TensorMapStorage& staged, int sm_count, int sm, int group) const {
    auto const gate = Mainloop::load_init(shape, params.gate, smem, staged.gate, 2 * sm_count, 2 * sm, group);
    auto const up = up_.load_init(shape, params.up, smem, staged.up, 2 * sm_count, 2 * sm + 1, group);
    constexpr int kMaps = cute::tuple_size_v<decltype(gate)> - 1;
    return cute::make_tuple(cute::get<0>(gate), both(gate, up),
                            both(cute::get<kMaps>(gate), cute::get<kMaps>(up)));
  }

  template <class Maps, class Shapes>
  CUTLASS_DEVICE void tensormaps_perform_update(TensorMapStorage& staged, Params const& params,
                                                Both<Maps> const& maps, Shapes shapes, int group) {
    Mainloop::tensormaps_perform_update(staged.gate, params.gate, maps.gate, shapes, group);
    up_.tensormaps_perform_update(staged.up, params.up, maps.up, shapes, group);
  }

  template <class Pipeline, class State, class Inputs, class Place, class KTile>
  CUTLASS_DEVICE auto load(Params const& params, Pipeline pipeline, State state, Inputs const& inputs,
                           Place const& place, KTile k, int k_tiles, bool has_new_maps) {
    auto const loader = [&](Mainloop& mainloop, typename Mainloop::Params const& its, auto const& own) {
      return [&](State at, auto from, int count, bool are_new) {
        return mainloop.load(its, pipeline, at, own, place, from, count, are_new);
      };
    };
    auto const& [gate, up] = cute::get<1>(inputs);
    return load_in_turn(loader(*this, params.gate, gate), loader(up_, params.up, up), state, k, k_tiles,
                        has_new_maps);
  }

 protected:
  Mainloop up_;
};

}  // namespace cutjit::builder
