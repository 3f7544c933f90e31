// The host side of the kernel: workspace, tensor maps and launches.
#pragma once

#include "hopper/kernel.cuh"

namespace cutjit::hopper {

// The workspace holds the reductions' partial results, the kernel's list of groups, the prepass's, stream-K's
// sums, and each group's expanded A.
template <class Product>
class Gemm {
  using Traits = hopper::Traits<Product>;
  using Entry = typename Traits::Entry;
  using Epilogue = typename Traits::Epilogue;
  using Pass = typename Product::Prepass;
  using Reductions = typename Traits::Reductions;

 public:
  static constexpr int kSmemBytes = sizeof(typename Traits::Shared);
  static_assert(kSmemBytes <= Traits::kSmemBudgetBytes, "the family's legality rule has miscounted");

  static size_t workspace_bytes(Problem const* problems, int count) {
    size_t bytes = tables_bytes(count) + handover_bytes(*problems), spare_bytes = 0;
    for (Problem const* problem = problems; Traits::kHasPrepass && problem != problems + count; ++problem) {
      bytes += Pass::expanded_bytes(*problem);
      spare_bytes = std::max<size_t>(spare_bytes, Traits::kSpareRows * Pass::expanded_strides(*problem).row);
    }
    return Reductions::bytes(problems, count) + bytes + spare_bytes;
  }

  static Error launch(Problem const* problems, void const* arguments, int count, void* workspace,
                      void* stream) {
    if (Error error = multiply(problems, arguments, count, workspace, stream)) return error;
    return Reductions(workspace).finish(problems, arguments, count, stream);
  }

 private:
  static Error multiply(Problem const* problems, void const* arguments, int count, void* workspace,
                        void* stream) {
    int64_t const tiles = Tiling<Traits>::most_tiles(problems, count);
    if (tiles == 0) return nullptr;
    if (tiles > INT_MAX / Traits::kSplitK) return "the problem has more tiles than a grid has blocks";

    Reductions reductions(workspace);
    char* const base = static_cast<char*>(workspace) + Reductions::bytes(problems, count);
    char* const first_expanded = base + tables_bytes(count) + handover_bytes(*problems);
    char* expanded = first_expanded;
    typename Traits::Params params;
    if constexpr (Traits::kStreamK) {
      if (Error error = params.handover.place(base + tables_bytes(count), resident_blocks(*problems)))
        return error;
    }
    params.has_weights_by_tma = true;
    params.all_by_tma = !Traits::kHasOwnCopies;
    params.has_split_lines = problems->b.data.row % 128 != 0;
    params.is_held_back = Traits::kHasPrepass && Pass::holds_back(*problems);
    Error error = params.calls.fill(count, base, stream, [&](int i, Entry& entry) -> Error {
      static_cast<CallOf<Epilogue>&>(entry) = reductions.redirected(problems, arguments, i);
      if constexpr (Traits::kGathers) {
        entry.routing = routing_of<Epilogue>(arguments);
        if (entry.problem.a.data.row >> 32) return "the rows of an indexed A must be less than 4 GiB apart";
      }
      if constexpr (Traits::kHasPrepass) {
        Pass::redirect(entry, expanded);
        expanded += Pass::expanded_bytes(problems[i]);
      }
      return plan(entry, params);
    });
    if constexpr (Traits::kHasPrepass) {
      if (error) return error;
      error = Pass::launch(problems, arguments, count, base + entries_bytes(count), first_expanded, stream);
    }
    if (error) return error;

    int64_t const blocks = grid_blocks(*problems, tiles);
    bool const is_alone = Traits::kBlocksPerSm == 1 || blocks <= problems->sm_count;
    // Launches differ in the shared memory that they ask for, so the most is allowed here.
    if (Error error = allow_smem<multiply_tiles<Traits>>(kAloneSmemBytes, /* most_carveout = */ true))
      return error;
    LaunchShape const shape{dim3(blocks), Traits::kThreads, is_alone ? kAloneSmemBytes : kSmemBytes,
                            Traits::kSplitK, /* overlap = */ true};
    return cutjit::launch<multiply_tiles<Traits>>(shape, params, stream);
  }

  // Blocks that start while the previous grid ends go wherever there is room, two to an SM while others stay
  // idle. Asking for more than half of an SM's shared memory keeps them apart.
  static constexpr int kAloneSmemBytes = std::max(kSmemBytes, 114 * 1024);

  static int64_t grid_blocks(Problem const& problem, int64_t tiles) {
    if (Traits::kSplitK > 1) return tiles * Traits::kSplitK;
    return Traits::kStreamK ? resident_blocks(problem) : std::min(tiles, resident_blocks(problem));
  }

  static int64_t resident_blocks(Problem const& problem) { return problem.sm_count * Traits::kBlocksPerSm; }

  static size_t handover_bytes(Problem const& problem) {
    size_t const bytes = Traits::kStreamK ? Traits::Handover::workspace_bytes(resident_blocks(problem)) : 0;
    return ceil_div<size_t>(bytes, 256) * 256;
  }

  static size_t entries_bytes(int count) {
    return GroupList<Traits::kGrouping, Entry>::workspace_bytes(count);
  }

  static size_t tables_bytes(int count) {
    size_t const jobs_bytes = Traits::kHasPrepass ? Pass::Jobs::workspace_bytes(count) : 0;
    return ceil_div<size_t>(entries_bytes(count) + jobs_bytes, 256) * 256;
  }

  // 0 if no tile needs the box.
  static int box_height(Entry const& entry, int index) {
    if (Traits::kGrouping == Grouping::kOffsets)
      return Traits::kHeights > 1 ? Traits::Mmas::kWidths[index] : Traits::kTileM;
    return index == 0 ? entry.cut.height : (entry.cut.tiles > 1) * entry.problem.m % entry.cut.height;
  }

  static Error plan(Entry& entry, typename Traits::Params& params) {
    using A = typename Traits::A;
    using B = typename Traits::B;
    Problem const& problem = entry.problem;
    entry.cut = Tiling<Traits>::cut(problem);
    std::fill_n(entry.a_routes, Traits::kHeights, OperandRoutes{});
    std::fill_n(entry.b_routes, Traits::kMatrices, OperandRoutes{});
    if (problem.m == 0 || problem.n == 0 || problem.k == 0 || problem.batch == 0) return nullptr;
    for (int i = 0; i < Traits::kHeights && !Traits::kGathers; ++i) {
      int const height = box_height(entry, i);
      if (height == 0) continue;
      if (Error error = A::plan(entry.a_routes[i], entry.a_maps[i], entry.a(0, 0, i), problem.batch, height))
        return error;
    }
    for (int i = 0; i < Traits::kMatrices; ++i) {
      if (Error error = B::plan(entry.b_routes[i], entry.b_maps[i], entry.b(0, 0, i), problem.batch))
        return error;
      params.has_weights_by_tma &= B::all_by_tma(entry.b_routes[i]);
    }
    params.all_by_tma &= params.has_weights_by_tma && A::all_by_tma(entry.a_routes[0]);
    return nullptr;
  }
};

}  // namespace cutjit::hopper
