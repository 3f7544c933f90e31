// A batched product behind the C interface: from a `Call` to CUTLASS's arguments.
#pragma once

#include "builder/device.cuh"
#include "builder/empty_product.cuh"
#include "builder/visitors.cuh"
#include "builder/weights.cuh"

namespace cutjit::builder {

template <class Kernel, auto Entry, class GivenEpilogue, class Parts>
class Gemm {
  using Epilogue = AsMultiplied<GivenEpilogue>;
  using Mainloop = typename Kernel::CollectiveMainloop;
  using ElementD = typename Kernel::ElementD;
  using Call = CallOf<Epilogue>;
  using Launcher = Device<Kernel, Entry>;
  using Reductions = epilogue::Reductions<GivenEpilogue, Parts, /*Overlap=*/true>;
  using Weights = builder::Weights<Mainloop, GivenEpilogue>;

  // On sm_100 an MMA's "threads" are thread blocks, and a pair of them may share a tile.
  static constexpr int kBlocksPerMma = cute::size(typename Kernel::TiledMma::AtomThrID{}) == 2 ? 2 : 1;
  static constexpr bool kIsStreamK =
      cute::is_same_v<typename Kernel::TileSchedulerTag, cutlass::gemm::StreamKScheduler>;

 public:
  static size_t workspace_bytes(TileOrder order, Problem const* problem, int) {
    return Reductions::bytes(problem, 1) + Weights::workspace_bytes(*problem) +
           (problem->k == 0 ? 0
                            : Kernel::get_workspace_size(arguments_of(without_operands(*problem), order)));
  }

  static Error launch(TileOrder order, Problem const* problem, void const* operands, int, void* workspace,
                      void* stream) {
    Reductions reductions(workspace);
    auto const given = reductions.redirected(problem, operands);
    advance(workspace, Reductions::bytes(problem, 1));
    if (Error error = Weights::prepare(given, workspace, stream)) return error;
    Call const call = Weights::as_multiplied(given, workspace);
    advance(workspace, Weights::workspace_bytes(*problem));
    Error const error = multiply(order, call, workspace, stream);
    return error ? error : reductions.finish(problem, operands, 1, stream);
  }

  static bool can_implement(TileOrder order, Problem const& problem) {
    return Kernel::can_implement(arguments_of(without_operands(problem), order));
  }

 private:
  static Call without_operands(Problem const& problem) {
    Call call{};
    call.problem = problem;
    return call;
  }

  static Error multiply(TileOrder order, Call const& call, void* workspace, void* stream) {
    Problem const& problem = call.problem;
    if (problem.k == 0) {
      return cutjit::launch<empty_product<Epilogue, ElementD, Parts>>({dim3(4 * problem.sm_count), 256}, call,
                                                                      stream);
    }
    auto arguments = arguments_of(call, order);
    Error error = nullptr;
    for_each_b<Epilogue>(arguments.mainloop, for_mma<Kernel>(call),
                         [&](auto& mainloop, cutjit::Call const& own) {
                           if (!error) error = follow_strides_of_scales(mainloop, own.problem);
                         });
    if (error) return error;
    // A pair of SMs always fits. Stream-K keeps CUTLASS's cautious guess, by which its workspace was sized.
    if (Launcher::kClusterSize > 2 && !kIsStreamK && !Kernel::IsSchedDynamicPersistent) {
      arguments.hw_info.max_active_clusters = Launcher::resident_clusters();
    }
    // Stream-K follows the memset of its own barriers, and is built without the wait for a previous kernel.
    return Launcher::launch(arguments, /*overlap=*/!kIsStreamK, workspace, stream);
  }

  template <class Arguments>
  static Error follow_strides_of_scales(Arguments& mainloop, Problem const& problem) {
    if constexpr (kIsBlockScaled<Mainloop>) {
      if (cute::max(problem.a.scales.batch, problem.b.scales.batch) > INT32_MAX) {
        return "the batches of block scales must be less than 2 GiB apart";
      }
      cute::get<2, 1>(mainloop.layout_SFA.stride()) = problem.a.scales.batch;
      cute::get<2, 1>(mainloop.layout_SFB.stride()) = problem.b.scales.batch;
    }
    return check_blockwise_strides<Mainloop>(problem);
  }

  static typename Kernel::ProblemShape shape_of(Problem const& problem) {
    return {int(problem.m), int(problem.n), int(problem.k), int(problem.batch)};
  }

  // The rows and columns of the grid of clusters.
  static std::pair<int64_t, int64_t> clusters_of(Problem const& problem) {
    typename Kernel::TileShape const tile{};
    typename Kernel::ClusterShape const cluster{};
    return {ceil_div<int64_t>(problem.m, cute::size<0>(tile) * cute::size<0>(cluster) / kBlocksPerMma),
            ceil_div<int64_t>(problem.n, cute::size<1>(tile) * cute::size<1>(cluster))};
  }

  // Swizzling makes a wave of tiles squarer, so that it reads less. But CUTLASS pads both sides of the grid
  // of clusters to a multiple of the swizzle, and computes the padding: take the widest that needs none.
  static int swizzle_for(Problem const& problem) {
    auto const [rows, columns] = clusters_of(problem);
    int swizzle = 8;
    while (rows % swizzle || columns % swizzle) swizzle /= 2;
    return swizzle;
  }

  static int64_t padded_blocks(Problem const& problem, int64_t swizzle) {
    auto const [rows, columns] = clusters_of(problem);
    return ceil_div(rows, swizzle) * ceil_div(columns, swizzle) * swizzle * swizzle * Launcher::kClusterSize *
           problem.batch;
  }

  template <class Arguments>
  static void describe_operands(Arguments& mainloop, cutjit::Call const& call) {
    auto const& [problem, in] = call;
    mainloop.ptr_A = static_cast<decltype(mainloop.ptr_A)>(in.a.data);
    mainloop.ptr_B = static_cast<decltype(mainloop.ptr_B)>(in.b.data);
    mainloop.dA = element_strides<typename Kernel::ElementA, typename Kernel::StrideA>(problem.a.data);
    mainloop.dB = element_strides<typename Kernel::ElementB, typename Kernel::StrideB>(problem.b.data);
    if constexpr (kIsBlockScaled<Mainloop>) {
      mainloop.ptr_SFA = static_cast<decltype(mainloop.ptr_SFA)>(in.a.scales);
      mainloop.ptr_SFB = static_cast<decltype(mainloop.ptr_SFB)>(in.b.scales);
      mainloop.layout_SFA = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(shape_of(problem));
      mainloop.layout_SFB = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(shape_of(problem));
    } else if constexpr (kIsBlockwise<Mainloop>) {
      mainloop.ptr_SFA = static_cast<float const*>(in.a.scales);
      mainloop.ptr_SFB = static_cast<float const*>(in.b.scales);
      mainloop.layout_SFA =
          with_strides(Mainloop::ScaleConfig::tile_atom_to_shape_SFA(shape_of(problem)), problem.a.scales);
      mainloop.layout_SFB =
          with_strides(Mainloop::ScaleConfig::tile_atom_to_shape_SFB(shape_of(problem)), problem.b.scales);
    }
  }

  static typename Kernel::Arguments arguments_of(Call const& given, TileOrder order) {
    Call const call = for_mma<Kernel>(given);
    auto const& [problem, in] = static_cast<cutjit::Call const&>(call);
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm, shape_of(problem)};

    for_each_b<Epilogue>(arguments.mainloop, call,
                         [](auto& mainloop, cutjit::Call const& own) { describe_operands(mainloop, own); });

    auto& epilogue = arguments.epilogue;
    if constexpr (cute::is_same_v<typename Kernel::EpilogueArguments, Call>) {
      epilogue = given;  // That of direct_epilogue.cuh.
    } else {
      using Fusion = typename Kernel::CollectiveEpilogue::FusionCallbacks;
      EpilogueOperand const c = source_matrix<Epilogue, ElementD>(call);
      epilogue.thread = Binder<Fusion>::bind({sources_of<Epilogue>(call).operands});
      epilogue.ptr_C = static_cast<decltype(epilogue.ptr_C)>(c.pointer);
      epilogue.ptr_D = static_cast<decltype(epilogue.ptr_D)>(in.d);
      epilogue.dC = element_strides<ElementD, typename Kernel::StrideC>(c.strides);
      epilogue.dD = element_strides<ElementD, typename Kernel::StrideD>(problem.d);
    }

    arguments.hw_info.sm_count = problem.sm_count;
    arguments.scheduler.raster_order = order.raster;
    arguments.scheduler.max_swizzle_size = order.swizzle ? order.swizzle : swizzle_for(problem);
    if constexpr (kIsStreamK) {
      // The reduction is CUTLASS's deterministic one: partial sums are added in the order of K.
      using Mode = cutlass::gemm::kernel::detail::DecompositionMode;
      arguments.scheduler.splits = order.split_k;
      arguments.scheduler.decomposition_mode = order.split_k > 1 ? Mode::SplitK : Mode::StreamK;
      int64_t const parts = padded_blocks(problem, arguments.scheduler.max_swizzle_size) * order.split_k;
      if (order.split_k > 1 && parts > kMostBlocksAlongN) arguments.scheduler.raster_order = Raster::AlongM;
    }
    return arguments;
  }
};

}  // namespace cutjit::builder
