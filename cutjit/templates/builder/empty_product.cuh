// Products with K = 0, which TMA cannot describe: the epilogue of a zero accumulator.
#pragma once

#include "builder/operands.cuh"
#include "builder/places.cuh"

namespace cutjit::builder {

template <class Epilogue, class ElementD>
CUTE_DEVICE epilogue::Values<Epilogue> write_empty_element(CallOf<Epilogue> const& call, int m, int n) {
  epilogue::Values<Epilogue> values;
  values.load_all(call, 0, m, n);
  ElementD& result = advance_bytes(static_cast<ElementD*>(call.arguments.d), m * call.problem.d.row)[n];
  if constexpr (kSumsOf<Epilogue> == 2) {
    result = ElementD(values.apply(0, 0));
  } else {
    result = ElementD(values.apply(0));
  }
  values.store_matrices(call, 0, m, n);
  return values;
}

// One warp writes a tile. Its reductions go into the tile's first parts, and the others get the identity.
template <class Epilogue, class ElementD, class Parts>
CUTE_DEVICE void write_empty_tile(CallOf<Epilogue> const& call, int down, int across) {
  constexpr int kPasses = (Parts::kColumns + kWarpLanes - 1) / kWarpLanes;
  int const lane = threadIdx.x % kWarpLanes, top = down * Parts::kBandRows, left = across * Parts::kColumns;
  int const bottom = min(top + Parts::kBandRows, int(call.problem.m));
  int const right = min(left + Parts::kColumns, int(call.problem.n));
  epilogue::Terms<Epilogue, true> of_columns[kPasses];
  for (auto& terms : of_columns) terms.clear(call);
  for (int m = top; m < bottom; ++m) {
    epilogue::Terms<Epilogue, false> of_row;
    of_row.clear(call);
    for (int n = left + lane, pass = 0; n < right; n += kWarpLanes, ++pass) {
      auto const values = write_empty_element<Epilogue, ElementD>(call, m, n);
      of_row.add(call, values, true);
      of_columns[pass].add(call, values, true);
    }
    of_row.template join_lanes<kWarpLanes>(call);
    if (lane > 0) of_row.clear(call);
    if (lane < Parts::kRowParts) of_row.store(call, 0, across * Parts::kRowParts + lane, m);
  }
  for (int n = left + lane, pass = 0; n < right; n += kWarpLanes, ++pass) {
    for (int part = 0; part < Parts::kBandParts; ++part) {
      of_columns[pass].store(call, 0, down * Parts::kBandParts + part, n);
      of_columns[pass].clear(call);
    }
  }
}

// Writes one batch. The threads along the grid's x share the work.
template <class Epilogue, class ElementD, class Parts>
CUTE_DEVICE void write_empty_product(CallOf<Epilogue> const& call) {
  int64_t const thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  int64_t const rows = call.problem.m, columns = call.problem.n;
  if constexpr (Epilogue::Operands::kReducesRows || Epilogue::Operands::kReducesColumns) {
    int64_t const across = ceil_div<int64_t>(columns, Parts::kColumns);
    int64_t const tiles = ceil_div<int64_t>(rows, Parts::kBandRows) * across;
    for (int64_t i = thread / kWarpLanes; i < tiles; i += threads / kWarpLanes)
      write_empty_tile<Epilogue, ElementD, Parts>(call, i / across, i % across);
  } else {
    for (int64_t i = thread; i < rows * columns; i += threads)
      write_empty_element<Epilogue, ElementD>(call, i / columns, i % columns);
  }
}

template <class Epilogue, class ElementD, class Parts>
__global__ void empty_product(__grid_constant__ CallOf<Epilogue> const call) {
  for (int64_t batch = 0; batch < call.problem.batch; ++batch) {
    write_empty_product<Epilogue, ElementD, Parts>(batch_of<Epilogue>(call, batch));
  }
}

}  // namespace cutjit::builder
