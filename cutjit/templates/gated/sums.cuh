// Accumulators that hold both sums of an element of a gated product, and the visitor leaves that read them.
//
// CUTLASS's kernels, stream-K and epilogues take their accumulators' type from the MMA, and only pass values
// on. So to them a gated tile is one of the result's width, with elements of eight bytes.
#pragma once

#include <cutlass/functional.h>

#include "builder/visitors.cuh"

namespace cutjit::builder {

struct alignas(8) GateAndUp {
  float gate, up;

  CUTLASS_HOST_DEVICE void operator+=(GateAndUp const& other) { gate += other.gate, up += other.up; }
};

template <class Sums>
CUTLASS_DEVICE auto zip_sums(Sums const& gate, Sums const& up) {
  auto both = cute::make_tensor<GateAndUp>(gate.layout());
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < cute::size(both); ++i) both(i) = {gate(i), up(i)};
  return both;
}

template <class TiledMma>
struct MmaOfPairs;

template <class Atom, class... Tiling>
struct MmaOfPairs<cute::TiledMMA<Atom, Tiling...>> {
  struct PairAtom : Atom {
    using FrgTypeC = GateAndUp;
  };
  using type = cute::TiledMMA<PairAtom, Tiling...>;
};

template <float GateAndUp::* Part>
struct PartOfSums : fusion::EmptyConsumerStoreCallbacks {
  template <int Size>
  CUTLASS_DEVICE auto visit(cutlass::Array<GateAndUp, Size> const& sums, int, int, int) {
    cutlass::Array<float, Size> fragment;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Size; ++i) fragment[i] = sums[i].*Part;
    return fragment;
  }
};

using GateFetch = Stateless<PartOfSums<&GateAndUp::gate>>;
using UpFetch = Stateless<PartOfSums<&GateAndUp::up>>;

}  // namespace cutjit::builder

// With this, the parts of a split tile join their sums.
template <>
struct cutlass::atomic_add<cutjit::builder::GateAndUp> {
  CUTLASS_DEVICE void operator()(cutjit::builder::GateAndUp* total, cutjit::builder::GateAndUp const& part) {
    atomicAdd(reinterpret_cast<float2*>(total), make_float2(part.gate, part.up));
  }
};
