// What all gated mainloops share: one of CUTLASS's, set up once for the gate's weights and once for up's.
//
// Its tile is as wide as the result's, so that the kernel, the tile scheduler and the epilogue are those of a
// plain product.
#pragma once

#include <cute/container/tuple.hpp>
#include <cutlass/cutlass.h>

namespace cutjit::builder {

template <class T>
struct Both {
  T gate, up;
};

template <class T>
CUTLASS_HOST_DEVICE Both<T> both(T const& gate, T const& up) {
  return {gate, up};
}

// Only a grouped mainloop rewrites tensor maps.
template <class Mainloop, class = void>
struct MapsOf {
  struct Storage {};
};

template <class Mainloop>
struct MapsOf<Mainloop, cute::void_t<typename Mainloop::TensorMapStorage>> {
  using Storage = typename Mainloop::TensorMapStorage;
};

// `StageBytes` is what the loads of one stage bring.
template <class Mainloop, uint32_t StageBytes = Mainloop::TmaTransactionBytes>
struct Paired : Mainloop {
  using Mainloop::Mainloop;
  using Arguments = Both<typename Mainloop::Arguments>;
  using TensorMapStorage = Both<typename MapsOf<Mainloop>::Storage>;

  struct Params : Both<typename Mainloop::Params> {
    uint32_t tma_transaction_bytes = StageBytes;
  };

  template <class Shape, class... Rest>
  static Params to_underlying_arguments(Shape const& shape, Arguments const& arguments, Rest const&... rest) {
    return {{Mainloop::to_underlying_arguments(shape, arguments.gate, rest...),
             Mainloop::to_underlying_arguments(shape, arguments.up, rest...)}};
  }

  template <class Shape>
  static bool can_implement(Shape const& shape, Arguments const& arguments) {
    return Mainloop::can_implement(shape, arguments.gate) && Mainloop::can_implement(shape, arguments.up);
  }

  // The workspace has tensor maps for each SM. With twice as many, SM i has those of 2i and of 2i + 1.
  template <class Shape>
  static size_t get_workspace_size(Shape const& shape, Arguments const& arguments, int sm_count) {
    return Mainloop::get_workspace_size(shape, arguments.gate, 2 * sm_count);
  }

  template <class Shape, class... Rest>
  static cutlass::Status initialize_workspace(Shape const& shape, Arguments const& arguments, Rest... rest) {
    return Mainloop::initialize_workspace(shape, arguments.gate, rest...);
  }
};

}  // namespace cutjit::builder
