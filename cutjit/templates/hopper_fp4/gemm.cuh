// The host side of the Hopper FP4 family: workspace, tensor maps and launches.
#pragma once

#include "hopper_fp4/kernel.cuh"
#include "hopper_fp4/prepass.cuh"

namespace cutjit::hopper {

// The workspace holds the kernel's list of groups, the prepass's, and each group's expanded A.
template <class Config>
class Fp4Gemm {
  using Traits = hopper::Traits<Config>;
  using Entry = typename Traits::Entry;
  using Pass = Prepass<Config>;

 public:
  static constexpr int kSmemBytes = sizeof(typename Traits::Shared);
  static_assert(kSmemBytes <= Config::kSmemBudgetBytes, "the family's legality rule has miscounted");

  static size_t workspace_bytes(Problem const* problems, int count) {
    size_t bytes = tables_bytes(count), spare_bytes = 0;
    for (Problem const* problem = problems; Config::kHasPrepass && problem != problems + count; ++problem) {
      bytes += Pass::expanded_bytes(*problem);
      spare_bytes =
          std::max<size_t>(spare_bytes, Traits::spare_rows(*problem) * Pass::expanded_strides(*problem).row);
    }
    return bytes + spare_bytes;
  }

  static Error launch(Problem const* problems, Arguments const* arguments, int count, void* workspace,
                      void* stream) {
    int64_t const tiles = Scheduler<Traits>::most_tiles(problems, count);
    if (tiles == 0) return nullptr;
    if (tiles > INT_MAX / Config::kSplitK) return "the problem has more tiles than a grid has blocks";

    char* const base = static_cast<char*>(workspace);
    char* expanded = base + tables_bytes(count);
    typename Traits::Params params;
    params.all_by_tma = true;
    Error error = params.calls.fill(count, base, stream, [&](int i, Entry& entry) {
      entry.problem = problems[i];
      entry.arguments = arguments[i];
      if constexpr (Config::kHasPrepass) {
        entry.arguments.a.data = expanded;
        entry.problem.a.data = Pass::expanded_strides(problems[i]);
        expanded += Pass::expanded_bytes(problems[i]);
      }
      return plan(entry, params.all_by_tma);
    });
    if constexpr (Config::kHasPrepass) {
      if (error) return error;
      error = launch_prepass<Config>(problems, arguments, count, base + entries_bytes(count),
                                     base + tables_bytes(count), stream);
    }
    if (error) return error;

    int64_t const blocks = Config::kSplitK > 1 ? tiles * Config::kSplitK
                                               : std::min(tiles, problems->sm_count * Config::kBlocksPerSm);
    LaunchShape const shape{dim3(blocks),    Traits::kThreads,     kSmemBytes,
                            Config::kSplitK, /* overlap = */ true, /* most_smem_carveout = */ true};
    return cutjit::launch<fp4_gemm<Traits>>(shape, params, stream);
  }

 private:
  static size_t entries_bytes(int count) {
    return GroupList<Config::kGrouping, Entry>::workspace_bytes(count);
  }

  static size_t tables_bytes(int count) {
    size_t const jobs_bytes = Config::kHasPrepass ? Pass::Jobs::workspace_bytes(count) : 0;
    return ceil_div<size_t>(entries_bytes(count) + jobs_bytes, 256) * 256;
  }

  static Error plan(Entry& entry, bool& all_by_tma) {
    using A = typename Traits::A;
    using B = typename Traits::B;
    Problem const& problem = entry.problem;
    entry.a_routes = entry.b_routes = {};
    if (problem.m == 0 || problem.n == 0 || problem.k == 0 || problem.batch == 0) return nullptr;
    if (Error error = A::plan(entry.a_routes, entry.a_maps, entry.a(0, 0), problem.batch)) return error;
    if (Error error = B::plan(entry.b_routes, entry.b_maps, entry.b(0, 0), problem.batch)) return error;
    all_by_tma &= A::all_by_tma(entry.a_routes) && B::all_by_tma(entry.b_routes);
    return nullptr;
  }
};

}  // namespace cutjit::hopper
