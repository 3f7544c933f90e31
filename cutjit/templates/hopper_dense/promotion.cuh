// The consumer side of the fp8 mainloop.
//
// fp8's wgmma adds with about 14 significant bits, so each stage is summed from zero and then promoted: added
// to the fp32 accumulators by ordinary instructions. CUTLASS does that with a second copy of the whole tile's
// accumulators, which holds the tile to 128 x 192. Promoting one wgmma's 64 rows at a time leaves room for
// 256 x 128, which reads a quarter less from the L2 than 128 x 128 for the same arithmetic.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/cutlass.h>

namespace cutjit::builder {

// `Mainloop` is CUTLASS's, whose loads, pipeline and shared memory are kept.
template <class Mainloop>
struct Promoting : Mainloop {
  using typename Mainloop::MainloopPipeline;
  using typename Mainloop::PipelineState;

  static constexpr int kMostOverlappedSums = 64;

  template <class Accumulators>
  CUTLASS_DEVICE void mma(MainloopPipeline pipeline, PipelineState state, Accumulators& accumulators,
                          int stages, int thread, typename Mainloop::TensorStorage& smem,
                          typename Mainloop::Params const&) {
    using namespace cute;
    constexpr int kWarpGroup = cutlass::NumThreadsPerWarpGroup;
    constexpr int kSlabs = decltype(size<1>(accumulators))::value;
    static_assert(decltype(size<2>(accumulators))::value == 1, "one wgmma spans the tile's columns");

    // The shuffle shows the compiler that the descriptors are the same throughout a warp.
    typename Mainloop::TiledMma tiled_mma;
    auto slice = tiled_mma.get_slice(__shfl_sync(0xffffffff, thread / kWarpGroup, 0) * kWarpGroup);
    Tensor smem_a = make_tensor(make_smem_ptr(smem.smem_A.data()), typename Mainloop::SmemLayoutA{});
    Tensor smem_b = make_tensor(make_smem_ptr(smem.smem_B.data()), typename Mainloop::SmemLayoutB{});
    Tensor a = slice.make_fragment_A(slice.partition_A(smem_a));  // (MMA, MMA_M, MMA_K, PIPE)
    Tensor b = slice.make_fragment_B(slice.partition_B(smem_b));  // (MMA, MMA_N, MMA_K, PIPE)
    Tensor even = make_fragment_like(accumulators(_, 0, 0)), odd = make_fragment_like(even);

    PipelineState next = state;
    auto const start = [&](auto& partial, int slab) {
      if (slab == 0) pipeline.consumer_wait(next);
      warpgroup_fence_operand(partial);
      warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < size<2>(a); ++k) {
        tiled_mma.accumulate_ = k == 0 ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
        tiled_mma.call(a(_, slab, k, next.index()), b(_, 0, k, next.index()), partial);
      }
      warpgroup_commit_batch();
      if (slab == kSlabs - 1) ++next;
    };
    auto const promote = [&](auto& partial, int slab, auto still_running) {
      warpgroup_wait<still_running>();
      warpgroup_fence_operand(partial);
      if (slab == kSlabs - 1) {
        pipeline.consumer_release(state);
        ++state;
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(partial); ++i) accumulators(i, slab, 0) += partial(i);
    };

    clear(accumulators);
    // With registers for a second partial sum, one stage is promoted while the next is multiplied.
    if constexpr (kSlabs == 1 && decltype(size(even))::value <= kMostOverlappedSums) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (; stages >= 4; stages -= 4) {
        start(even, 0);
        start(odd, 0);
        promote(even, 0, _1{});
        start(even, 0);
        promote(odd, 0, _1{});
        start(odd, 0);
        promote(even, 0, _1{});
        promote(odd, 0, _0{});
      }
    }
    // Otherwise, while this warp group waits and adds, the other keeps the tensor cores busy.
    CUTLASS_PRAGMA_NO_UNROLL
    for (; stages > 0; --stages) {
      CUTLASS_PRAGMA_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        start(even, slab);
        promote(even, slab, _0{});
      }
    }
  }

  // `mma` leaves nothing in flight.
  CUTLASS_DEVICE void mma_tail(MainloopPipeline, PipelineState, int) {}
};

}  // namespace cutjit::builder
