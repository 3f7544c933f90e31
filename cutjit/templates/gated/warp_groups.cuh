// What the kernels of sm_90a and sm_120a ask of a gated mainloop, besides loading and multiplying.
#pragma once

#include "gated/pair.cuh"
#include "gated/sums.cuh"

namespace cutjit::builder {

template <class Mainloop, uint32_t StageBytes = Mainloop::TmaTransactionBytes>
struct PairedInRegisters : Paired<Mainloop, StageBytes> {
  using typename Paired<Mainloop, StageBytes>::Params;
  using typename Paired<Mainloop, StageBytes>::TensorMapStorage;
  using ElementAccumulator = GateAndUp;
  using TiledMma = typename MmaOfPairs<typename Mainloop::TiledMma>::type;

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    Mainloop::prefetch_tma_descriptors(params.gate);
    Mainloop::prefetch_tma_descriptors(params.up);
  }

  template <class Shape>
  CUTLASS_DEVICE auto load_init(Shape const& shape, Params const& params) const {
    return for_kernel(Mainloop::load_init(shape, params.gate), Mainloop::load_init(shape, params.up));
  }

  template <class Inputs, class Shape>
  CUTLASS_DEVICE Inputs tensors_perform_update(Inputs const& inputs, Params const& params, Shape shape,
                                               int group) {
    return for_kernel(Mainloop::tensors_perform_update(of_weights(inputs).gate, params.gate, shape, group),
                      Mainloop::tensors_perform_update(of_weights(inputs).up, params.up, shape, group));
  }

  CUTLASS_DEVICE auto tensormaps_init(Params const& params, TensorMapStorage& staged, int sm_count, int sm) {
    return both(Mainloop::tensormaps_init(params.gate, staged.gate, 2 * sm_count, 2 * sm),
                Mainloop::tensormaps_init(params.up, staged.up, 2 * sm_count, 2 * sm + 1));
  }

  template <class Maps, class Shape>
  CUTLASS_DEVICE void tensormaps_perform_update(TensorMapStorage& staged, Params const& params,
                                                Both<Maps> const& maps, Shape shape, int group) {
    Mainloop::tensormaps_perform_update(staged.gate, params.gate, maps.gate, shape, group);
    Mainloop::tensormaps_perform_update(staged.up, params.up, maps.up, shape, group);
  }

  template <class Maps>
  CUTLASS_DEVICE void tensormaps_cp_fence_release(TensorMapStorage& staged, Both<Maps> const& maps) {
    Mainloop::tensormaps_cp_fence_release(staged.gate, maps.gate);
    Mainloop::tensormaps_cp_fence_release(staged.up, maps.up);
  }

  template <class Maps>
  CUTLASS_DEVICE void tensormaps_fence_acquire(Both<Maps> const& maps) {
    Mainloop::tensormaps_fence_acquire(maps.gate);
    Mainloop::tensormaps_fence_acquire(maps.up);
  }

 protected:
  // The kernel counts tiles in the first two of a mainloop's inputs.
  template <class Inputs>
  CUTLASS_DEVICE static auto for_kernel(Inputs const& gate, Inputs const& up) {
    return cute::make_tuple(cute::get<0>(gate), cute::get<1>(gate), both(gate, up));
  }

  template <class Inputs>
  CUTLASS_DEVICE static auto of_weights(Inputs const& inputs) {
    return cute::get<2>(inputs);
  }
};

}  // namespace cutjit::builder
