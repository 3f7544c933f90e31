// Gated products that keep their sums in tensor memory, where a tile's up lies right behind its gate.
#pragma once

#include <cutlass/detail/sm100_tmem_helper.hpp>

#include "builder/visitors.cuh"
#include "gated/sm100_loads.cuh"

namespace cutjit::builder {

// `gate` is (MMA, MMA_M, MMA_N), with a block's rows and columns in its first mode.
template <class Engine, class Layout>
CUTLASS_DEVICE auto behind(cute::Tensor<Engine, Layout> gate) {
  gate.data() = gate.data().get() + cute::size<0, 1>(Layout{});
  return gate;
}

template <class Tensor>
CUTLASS_DEVICE auto behind(cute::tuple<Tensor> const& gate) {
  return cute::make_tuple(behind(cute::get<0>(gate)));
}

template <class Schedule, int Stages>
struct WithAccumulatorStages;

template <template <int, int> class Schedule, int SchedulerStages, int Was, int Stages>
struct WithAccumulatorStages<Schedule<SchedulerStages, Was>, Stages> {
  using type = Schedule<SchedulerStages, Stages>;
};

template <class Mainloop>
struct Sm100InTurn : Sm100Loads<Mainloop> {
  using Sm100Loads<Mainloop>::Sm100Loads;

  static constexpr int kTmemColumns = 512, kColumns = cute::size<1>(typename Mainloop::TileShape{});
  static_assert(cute::size<0>(typename Mainloop::CtaShape_MNK{}) == 128,
                "a block's rows must be the lanes of tensor memory");

  // There are two tiles' sums, so that an epilogue runs beside the next mainloop. Where they leave no room
  // for scales they overlap by a subtile, which the epilogue takes first, as in CUTLASS's tiles of 256.
  struct DispatchPolicy : Mainloop::DispatchPolicy {
    static constexpr bool IsOverlappingAccum = kIsBlockScaled<Mainloop> && 4 * kColumns == kTmemColumns;
    using Schedule = typename WithAccumulatorStages<typename Mainloop::DispatchPolicy::Schedule,
                                                    IsOverlappingAccum ? 1 : 2>::type;
  };

  // The last mode of the accumulators is (gate or up, stage).
  template <class EpilogueTile, bool Overlaps>
  CUTLASS_DEVICE static auto init_tmem_tensors(EpilogueTile subtile) {
    using namespace cute;
    using cutlass::detail::find_tmem_tensor_col_offset;
    auto const own = Mainloop::template init_tmem_tensors<EpilogueTile, false>(subtile);
    constexpr int kStageColumns = 2 * kColumns - Overlaps * size<1>(EpilogueTile{});
    using Stages = Layout<Shape<_2, _2>, Stride<Int<kColumns>, Int<kStageColumns>>>;
    using Sums =
        decltype(make_tensor(own.accumulators.data(), replace<3>(own.accumulators.layout(), Stages{})));
    static_assert(decltype(stride<0, 1>(Sums{}))::value == 1);
    if constexpr (kIsBlockScaled<Mainloop>) {
      static_assert(find_tmem_tensor_col_offset(Sums{}) +
                        find_tmem_tensor_col_offset(decltype(own.tCtSFA){}) +
                        find_tmem_tensor_col_offset(decltype(own.tCtSFB){}) <=
                    kTmemColumns);
      return typename Mainloop::template TmemStorage<Sums, decltype(own.tCtSFA), decltype(own.tCtSFB)>{};
    } else {
      static_assert(find_tmem_tensor_col_offset(Sums{}) <= kTmemColumns);
      return typename Mainloop::template TmemStorage<Sums>{};
    }
  }

  // The gate's.
  template <class Tmem>
  CUTLASS_DEVICE static auto slice_accumulator(Tmem tmem, int stage) {
    return Mainloop::slice_accumulator(tmem, 2 * stage);
  }

  // Both passes wait for the same stage of sums to be free, and the kernel commits it after the second.
  template <class Pipelines, class States, class Sums, class... Rest>
  CUTLASS_DEVICE auto mma(Pipelines pipelines, States states, Sums gate, Rest const&... rest) {
    Sums up = behind(gate);
    cute::get<0>(states) = Mainloop::mma(pipelines, states, gate, rest...);
    return Mainloop::mma(pipelines, states, up, rest...);
  }
};

// Of what a kernel gives its epilogue, only the MMA reaches the visitors as it is. So up's sums go with it.
template <class TiledMma, class Sums, class Pipeline, class State>
struct MmaWithUp : TiledMma {
  Sums up;
  Pipeline pipeline;
  State state;
};

template <class Collective>
struct Sm100GatedEpilogue : Collective {
  using Collective::Collective;

  template <bool Overlaps, class Pipeline, class State, class Shape, class BlockTile, class Place,
            class MmaTile, class TiledMma, class Sums, class... Rest>
  CUTLASS_DEVICE auto store(typename Collective::LoadPipeline loads,
                            typename Collective::LoadPipelineState loaded,
                            typename Collective::StorePipeline stores,
                            typename Collective::StorePipelineState stored, Pipeline pipeline, State state,
                            Shape shape, BlockTile block_tile, Place place, MmaTile mma_tile, TiledMma mma,
                            Sums gate, Rest&&... rest) {
    MmaWithUp<TiledMma, Sums, Pipeline, State> const with_up{mma, behind(gate), pipeline, state};
    return Collective::template store<Overlaps>(loads, loaded, stores, stored, pipeline, state, shape,
                                                block_tile, place, mma_tile, with_up, gate, rest...);
  }
};

// Loads each subtile of up just before CUTLASS loads the gate's. So CUTLASS's wait for loads, after which it
// releases the sums, covers both.
struct TmemUpFetch : fusion::Sm90VisitorImpl<> {
  using Sm90VisitorImpl::Sm90VisitorImpl;

  template <class Mma, class Copy, class Partition, class Registers>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    Mma mma;
    Copy copy;
    Partition partition;  // (T2R, T2R_M, T2R_N, EPI_M, EPI_N)
    Registers registers;
    bool has_waited = false;

    CUTLASS_DEVICE void previsit(int epi_m, int epi_n, int, bool) {
      using cute::_;
      if (!has_waited) mma.pipeline.consumer_wait(mma.state);
      has_waited = true;
      cute::copy(copy, partition(_, _, _, epi_m, epi_n), registers);
    }

    template <int Size>
    CUTLASS_DEVICE auto visit(cutlass::Array<float, Size> const&, int epi_v, int, int) {
      return cute::recast<cutlass::Array<float, Size>>(cute::coalesce(registers))(epi_v);
    }
  };

  template <bool ReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    using namespace cute;
    Tensor subtiles = flat_divide(args.tiled_mma.up(make_coord(_, _), _0{}, _0{}), args.epi_tile);
    Tensor partition = args.tiled_copy.get_slice(args.thread_idx).partition_S(subtiles);
    using Registers = decltype(make_tensor<float>(shape(args.tCrC)));
    return Callbacks<decltype(args.tiled_mma), decltype(args.tiled_copy), decltype(partition), Registers>{
        {}, args.tiled_mma, args.tiled_copy, partition};
  }
};

}  // namespace cutjit::builder
