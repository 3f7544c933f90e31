// A grouped product behind the C interface: one small kernel describes the groups, and one persistent
// pointer-array kernel computes them.
#pragma once

#include "builder/group_table.cuh"
#include "builder/visitors.cuh"
#include "builder/weights.cuh"

namespace cutjit::builder {

template <class Kernel, auto Entry, class GivenEpilogue, class Parts, Grouping Kind>
class GroupedGemm {
  using Epilogue = AsMultiplied<GivenEpilogue>;
  using Mainloop = typename Kernel::CollectiveMainloop;
  using Call = CallOf<Epilogue>;
  using Reductions = epilogue::Reductions<GivenEpilogue, Parts, /*Overlap=*/true>;
  using Weights = builder::Weights<Mainloop, GivenEpilogue>;
  static constexpr bool kRetilesScales = Kind == Grouping::kOffsets && kIsBlockScaled<Mainloop>;

  // What lies where in the workspace.
  struct Plan {
    Call* calls;
    GroupTable<Kernel, Epilogue> table{};
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped};
    char *weight_scales, *tensor_maps;
    size_t bytes;

    Plan(TileOrder order, Problem const* problems, int count, void* workspace) {
      int products = 0;
      for (int i = 0; i < count; ++i) products += problems[i].batch;
      Arena arena{workspace, Reductions::bytes(problems, count)};
      arena.take(calls, GroupList<Kind, Call>::workspace_bytes(count) / sizeof(Call));
      arena.take(weight_scales, Weights::workspace_bytes(*problems));
      table.allocate(arena, products);
      if constexpr (kRetilesScales) {
        arena.take(table.a_scale_words,
                   ScaleTiles::of<Mainloop>(problems->k).first_word(problems->m, products));
      }

      arguments.problem_shape = {products, table.shapes, nullptr};
      arguments.mainloop = table.mainloop;
      using Fusion = typename Kernel::CollectiveEpilogue::FusionCallbacks;
      arguments.epilogue = {Binder<Fusion>::bind({nullptr, reinterpret_cast<EpilogueOperand*>(table.sources),
                                                  kFirstOperand + Epilogue::Operands::kCount}),
                            table.epilogue.ptr_C, table.epilogue.dC, table.epilogue.ptr_D, table.epilogue.dD};
      arguments.hw_info.sm_count = problems->sm_count;
      // Heuristic would judge by the grid of blocks, as the shapes are not known here.
      if (order.raster != Raster::Heuristic) arguments.scheduler.raster_order = order.raster;

      arena.take(tensor_maps, Kernel::get_workspace_size(arguments));
      bytes = arena.used_bytes;
    }
  };

 public:
  static size_t workspace_bytes(TileOrder order, Problem const* problems, int count) {
    return Plan(order, problems, count, nullptr).bytes;
  }

  static Error launch(TileOrder order, Problem const* problems, void const* operands, int count,
                      void* workspace, void* stream) {
    Plan const plan(order, problems, count, workspace);
    GroupSetup<Kernel, Epilogue, Kind> setup{{}, plan.table};
    Reductions reductions(workspace);
    auto const describe = [&](int i, CallOf<Epilogue>& call) -> Error {
      auto const given = reductions.redirected(problems, operands, i);
      call = Weights::as_multiplied(given, plan.weight_scales);
      Error error = nullptr;
      for_each_b<Epilogue>(plan.table.mainloop, call, [&](auto const&, cutjit::Call const& own) {
        if (!error) error = check_blockwise_strides<Mainloop>(own.problem);
      });
      return error ? error : Weights::prepare(given, plan.weight_scales, stream);
    };
    if (Error error = setup.calls.fill(count, plan.calls, stream, describe)) return error;

    int64_t const groups = Kind == Grouping::kList ? count : problems->batch;
    bool copies = kRetilesScales;
    for (int i = 0; i < count; ++i) copies |= problems[i].k == 0;
    LaunchShape const shape{dim3(copies ? ceil_div(4 * problems->sm_count, groups) : 1, groups),
                            copies ? 256 : 32};
    if (Error error = cutjit::launch<set_up_groups<Kernel, Epilogue, Parts, Kind>>(shape, setup, stream))
      return error;

    // CUTLASS reads the shapes before it waits for the previous kernel, so the two must not overlap.
    Error const error =
        Device<Kernel, Entry>::launch(plan.arguments, /*overlap=*/false, plan.tensor_maps, stream);
    return error ? error : reductions.finish(problems, operands, count, stream);
  }

  static bool can_implement(TileOrder order, Problem const& problem) {
    Problem const mma = for_mma<Kernel>(cutjit::Call{problem, {}}).problem;
    typename GroupTable<Kernel, Epilogue>::Shape const shape{int(mma.m), int(mma.n), int(mma.k)};
    auto arguments = Plan(order, &problem, 1, nullptr).arguments;
    arguments.problem_shape = {1, nullptr, &shape};
    return Kernel::can_implement(arguments);
  }
};

}  // namespace cutjit::builder
