// Products with K = 0, which TMA cannot describe: the epilogue of a zero accumulator.
#pragma once

#include "builder/operands.cuh"
#include "common/inline_epilogue.cuh"

namespace cutjit::builder {

// Writes one batch. The threads along the grid's x share the work.
template <class Epilogue, class ElementD>
CUTE_DEVICE void write_empty_product(Call const& call) {
  Sources const sources = sources_of<ElementD>(call);
  int64_t const columns = call.problem.n, elements = call.problem.m * columns;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < elements; i += gridDim.x * blockDim.x) {
    int64_t const m = i / columns, n = i % columns;
    Arguments const row = rows_of(call, m, 1).arguments;
    float const c = Epilogue::kOperands & kC ? float(static_cast<ElementD const*>(row.c)[n]) : 0;
    static_cast<ElementD*>(row.d)[n] = ElementD(Epilogue::apply(
        {0, sources.alpha.read<float>(0), sources.beta.read<float>(0), sources.bias.read<ElementD>(n), c,
         sources.col_scale.read<float>(n), sources.row_scale.read<float>(m)}));
  }
}

template <class Epilogue, class ElementD>
__global__ void empty_product(__grid_constant__ Call const call) {
  for (int64_t batch = 0; batch < call.problem.batch; ++batch) {
    write_empty_product<Epilogue, ElementD>(batch_of(call, batch));
  }
}

}  // namespace cutjit::builder
