// CUTLASS's multistage mainloop, taken one stage at a time so that a stage's sums can be scaled.
#pragma once

#include "sm80_dense/rows.cuh"
#include "sm80_dense/scales.cuh"
#include "sm80_dense/warp_mma.cuh"
// These two rely on the headers of the warp's operator.
#include <cutlass/gemm/threadblock/mma_multistage.h>
#include <cutlass/transform/threadblock/regular_tile_access_iterator_tensor_op.h>

namespace cutjit::sm80_dense {

template <class Config>
struct Collective {
  static constexpr int kM = Config::kTileM, kN = Config::kTileN, kK = Config::kTileK;
  static constexpr auto kPastL1 = cutlass::arch::CacheOperation::Global;
  using Operator = WarpMma<Config>;
  using RowsOfA = RowIterator<typename Config::A, kM, kK, Plan<Config>::kThreads>;
  using RowsOfB = RowIterator<typename Config::B, kN, kK, Plan<Config>::kThreads>;

  template <class Rows, class Extents, class Layout, int AdvanceRank>
  using Staged =
      cutlass::transform::threadblock::RegularTileAccessIterator<Extents, typename Rows::Element, Layout,
                                                                 AdvanceRank, typename Rows::ThreadMap>;
  using NoPadding = cutlass::MatrixShape<0, 0>;

  using Multistage = cutlass::gemm::threadblock::MmaMultistage<
      GemmShape<kM, kN, kK>,                                                                           //
      RowsOfA, Staged<RowsOfA, cutlass::MatrixShape<kM, kK>, typename Operator::LayoutA, 0>, kPastL1,  //
      RowsOfB, Staged<RowsOfB, cutlass::MatrixShape<kK, kN>, typename Operator::LayoutB, 1>, kPastL1,  //
      float, cutlass::layout::RowMajor, cutlass::gemm::threadblock::MmaPolicy<Operator, NoPadding, NoPadding>,
      Config::kStages>;
};

// CUTLASS offers one stage's work as a function, but keeps the type of its first argument private.
template <class Class, class First, class... Rest>
First first_argument(void (Class::*)(First&, Rest...));

template <class Config>
class Mainloop : Collective<Config>::Multistage {
  using Base = typename Collective<Config>::Multistage;
  using Plan = sm80_dense::Plan<Config>;
  using Fragments = decltype(first_argument(&Base::mac_loop_iter));
  using ScalesOfA = WarpScales<typename Config::ScalesA, Config::kWarpM>;
  using ScalesOfB = WarpScales<typename Config::ScalesB, Config::kWarpN>;

 public:
  using Storage = typename Base::SharedStorage;
  using Sums = typename Base::FragmentC;

  // The shuffle tells the compiler that the lanes agree on their warp's number.
  __device__ __forceinline__ explicit Mainloop(Storage& storage)
      : Base(storage, threadIdx.x, __shfl_sync(~0u, threadIdx.x / 32, 0), threadIdx.x % 32),
        storage_(storage) {}

  // Adds the products of stages [first, end) of K to `sums`. There is at least one.
  __device__ __forceinline__ void run(typename Plan::Call const& call, Tile const& tile, int first, int end,
                                      Sums& sums) {
    using RowsOfB = typename Base::IteratorB;
    Problem const& problem = call.problem;
    auto const token_at = [&](int place) { return min(tile.first_token + place, tile.end_token - 1); };
    auto const weight_at = [&](int place) { return Plan::weights_at(call, tile, place).row; };
    WeightRow const copied = Plan::weights_at(call, tile, RowsOfB::first_place());
    typename Base::IteratorA a(call.arguments.a.data, problem.a.data, tile.batch, problem.k, end - 1,
                               token_at);
    RowsOfB b(copied.operand.data, copied.strides.data, tile.batch, problem.k, end - 1, weight_at);

    WeightRow const scaled = Plan::weights_at(call, tile, threadIdx.x % 32);
    ScalesOfA a_scales(call.arguments.a, problem.a, tile.batch,
                       [&](int i) { return token_at(Plan::warp_row() + i); });
    ScalesOfB b_scales(scaled.operand, scaled.strides, tile.batch,
                       [&](int i) { return weight_at(Plan::warp_place() + i); });
    a_scales.advance((end - 1) * Config::kTileK);
    b_scales.advance((end - 1) * Config::kTileK);

    int uncopied = end - first;
    Fragments fragments;
    start(a, b, uncopied, problem.k, fragments);
    CUTLASS_GEMM_LOOP
    while (uncopied > 1 - Config::kStages) {
      if constexpr (Config::kPromotes) {
        int const next = first + max(uncopied + Config::kStages - 3, 0);
        a_scales.advance(next * Config::kTileK);
        b_scales.advance(next * Config::kTileK);
        Sums stage;
        stage.clear();
        this->mac_loop_iter(fragments, stage, a, b, uncopied);
        promote(stage, a_scales, b_scales, sums);
      } else {
        this->mac_loop_iter(fragments, sums, a, b, uncopied);
      }
    }
    cutlass::arch::cp_async_wait<0>();
  }

 private:
  // Fills the pipeline, and reads the first fragments.
  __device__ __forceinline__ void start(typename Base::IteratorA& a, typename Base::IteratorB& b,
                                        int& uncopied, int k, Fragments& fragments) {
    auto const first_a = a;
    auto const first_b = b;
    this->prologue(a, b, uncopied);
    if (k % Base::IteratorB::kAccessElements) {
      cutlass::arch::cp_async_wait<0>();  // The prologue writes zeros in the same places.
      first_a.copy_ends(typename Base::SmemIteratorA(storage_.operand_A_ref(), threadIdx.x));
      first_b.copy_ends(typename Base::SmemIteratorB(storage_.operand_B_ref(), threadIdx.x));
      cutlass::arch::cp_async_fence();
      cutlass::arch::cp_async_wait<0>();
    }
    this->gmem_wait();
    a.clear_mask(uncopied == 0);
    b.clear_mask(uncopied == 0);
    read_first(this->warp_tile_iterator_A_, fragments.warp_loaded_frag_A_[0]);
    read_first(this->warp_tile_iterator_B_, fragments.warp_loaded_frag_B_[0]);
    WarpMma<Config>{}.transform(fragments.warp_transformed_frag_A_[0], fragments.warp_transformed_frag_B_[0],
                                fragments.warp_loaded_frag_A_[0], fragments.warp_loaded_frag_B_[0]);
  }

  template <class Iterator>
  static __device__ __forceinline__ void read_first(Iterator& iterator,
                                                    typename Iterator::Fragment& fragment) {
    iterator.set_kgroup_index(0);
    iterator.load(fragment);
    ++iterator;
  }

  // Tensor cores keep only about 14 bits of a sum of fp8 products, so those are added here in any case.
  static __device__ __forceinline__ void promote(Sums const& stage, ScalesOfA const& a_scales,
                                                 ScalesOfB const& b_scales, Sums& sums) {
    float of_row[Plan::kLaneRows];
#pragma unroll
    for (int row = 0; row < Plan::kLaneRows; ++row) of_row[row] = a_scales(row, threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < 8 * Plan::kLaneRuns; ++i) {
      float const of_column = b_scales(i / 2, threadIdx.x % 4 * 2 + i % 2);
#pragma unroll
      for (int row = 0; row < Plan::kLaneRows; ++row) {
        int const at = Plan::accumulator(row, i / 8, i % 8);
        sums[at] += stage[at] * of_row[row] * of_column;
      }
    }
  }

  Storage& storage_;
};

}  // namespace cutjit::sm80_dense
