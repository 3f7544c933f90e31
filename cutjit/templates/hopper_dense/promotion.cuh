// The consumer side of the fp8 mainloop.
//
// fp8's wgmma adds with about 14 significant bits, so each stage is summed from zero and then promoted: added
// to the fp32 accumulators by ordinary instructions. CUTLASS does that with a second copy of the whole tile's
// accumulators, and waits for each stage. Here a stage is multiplied in pieces of one wgmma's size. That
// leaves room for larger tiles, and for two pieces, of which one is promoted while the next is multiplied.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/cutlass.h>

namespace cutjit::builder {

// `Mainloop` is CUTLASS's, whose loads, pipeline and shared memory are kept. A piece is 64 rows by `Columns`.
template <class Mainloop, int Columns, bool Overlaps>
struct Promoting : Mainloop {
  using typename Mainloop::MainloopPipeline;
  using typename Mainloop::PipelineState;

  using PieceMma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<typename Mainloop::ElementA, typename Mainloop::ElementB, float,
                                 cute::Shape<cute::_64, cute::Int<Columns>, cute::_32>>(),
      cute::make_layout(cute::take<1, 4>(typename Mainloop::TiledMma::ThrLayoutVMNK{}.shape()))));

  template <class Accumulators>
  CUTLASS_DEVICE void mma(MainloopPipeline pipeline, PipelineState state, Accumulators& accumulators,
                          int stages, int thread, typename Mainloop::TensorStorage& smem,
                          typename Mainloop::Params const&) {
    using namespace cute;
    constexpr int kWarpGroup = cutlass::NumThreadsPerWarpGroup;
    static_assert(decltype(size<2>(accumulators))::value == 1, "CUTLASS's wgmma spans the tile's columns");

    // The shuffle shows the compiler that the descriptors are the same throughout a warp.
    PieceMma piece_mma;
    auto slice = piece_mma.get_slice(__shfl_sync(0xffffffff, thread / kWarpGroup, 0) * kWarpGroup);
    Tensor smem_a = make_tensor(make_smem_ptr(smem.smem_A.data()), typename Mainloop::SmemLayoutA{});
    Tensor smem_b = make_tensor(make_smem_ptr(smem.smem_B.data()), typename Mainloop::SmemLayoutB{});
    Tensor a = slice.make_fragment_A(slice.partition_A(smem_a));  // (MMA, MMA_M, MMA_K, PIPE)
    Tensor b = slice.make_fragment_B(slice.partition_B(smem_b));  // (MMA, MMA_N, MMA_K, PIPE)
    constexpr int kAcross = decltype(size<1>(b))::value, kPieces = decltype(size<1>(a))::value * kAcross;
    Tensor partials = make_tensor<float>(Shape<Int<Columns / 2>, Int<1 + Overlaps>>{});

    // Pieces are numbered through a run of stages.
    PipelineState next = state;
    auto const start = [&](int number) {
      int const piece = number % kPieces;
      Tensor partial = partials(_, number % size<1>(partials));
      if (piece == 0) pipeline.consumer_wait(next);
      warpgroup_fence_operand(partial);
      warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < size<2>(a); ++k) {
        piece_mma.accumulate_ = k == 0 ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
        piece_mma.call(a(_, piece / kAcross, k, next.index()), b(_, piece % kAcross, k, next.index()),
                       partial);
      }
      warpgroup_commit_batch();
      if (piece == kPieces - 1) ++next;
    };
    auto const promote = [&](int number, bool next_has_started) {
      int const piece = number % kPieces;
      Tensor partial = partials(_, number % size<1>(partials));
      next_has_started ? warpgroup_wait<1>() : warpgroup_wait<0>();
      warpgroup_fence_operand(partial);
      if (piece == kPieces - 1) {
        pipeline.consumer_release(state);
        ++state;
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(partial); ++i)
        accumulators(piece % kAcross * size(partial) + i, piece / kAcross, 0) += partial(i);
    };
    // Without overlap, while this warp group waits and adds, the other keeps the tensor cores busy.
    auto const run = [&](auto run_stages) {
      constexpr int kCount = run_stages * kPieces;
      CUTLASS_PRAGMA_NO_UNROLL
      for (; stages >= run_stages; stages -= run_stages) {
        if (Overlaps) start(0);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kCount; ++i) {
          if (i + Overlaps < kCount) start(i + Overlaps);
          promote(i, Overlaps && i + 1 < kCount);
        }
      }
    };

    clear(accumulators);
    // ptxas serialises wgmmas that are in flight at a loop's end, so the overlap starts afresh with each run.
    if constexpr (Overlaps) run(Int<(kPieces > 2 ? 4 : 8)>{});
    run(_1{});
  }

  // `mma` leaves nothing in flight.
  CUTLASS_DEVICE void mma_tail(MainloopPipeline, PipelineState, int) {}
};

}  // namespace cutjit::builder
