// The kernel that writes fp8 tokens to the workspace: rounded if A is plain, and in the order of K in which
// FP4 weights decode if they are that. Each row is padded with zeros to whole K tiles.
#pragma once

#include "common/fp8_formats.cuh"
#include "common/memory.cuh"
#include "common/routing.cuh"
#include "hopper/stored.cuh"
#include "quantize/fp8_block.cuh"

namespace cutjit::hopper {

template <class Config>
struct Fp8Prepass;

template <class Config>
__global__ __launch_bounds__(quantize::Team::kMostThreads) void round_tokens(
    __grid_constant__ typename Fp8Prepass<Config>::Jobs const jobs) {
  Fp8Prepass<Config>::run(jobs);
}

template <class Config>
struct Fp8Prepass {
  using Source = typename Config::Source;
  using Team = quantize::Team;
  static constexpr Grouping kGrouping = Config::kGrouping;
  static constexpr bool kRounds = sizeof(Source) > 1, kReorders = !kIsFloatScaled<typename Config::Format>;
  // A team takes a row if that has one scale to find, and else a K tile of a row.
  static constexpr bool kByRows = kRounds && Config::TokenFormat::kIsRowwise;
  static constexpr int kRun = quantize::kRunLength, kTileRuns = kTileK / kRun, kHeldRuns = kByRows ? 4 : 1;

  struct Job : RoutedIf<Config::kIsIndexed, Call> {
    Operand target;
    quantize::Numbering blocks;
    Team team;
    int runs;  // Of a block.
    bool holds_back;
  };
  using Jobs = GroupList<kGrouping, Job>;

  static Strides expanded_strides(Problem const& problem) {
    return strides(problem, k_tiles(problem) * kTileK);
  }

  static size_t expanded_bytes(Problem const& problem) {
    return scale_bytes(problem) + rows(problem) * expanded_strides(problem).row;
  }

  // Makes the call read what the prepass writes at `expanded`.
  static void redirect(Call& call, char* expanded) {
    Problem const problem = call.problem;
    call.arguments.a.data = expanded + scale_bytes(problem);
    call.problem.a.data = expanded_strides(problem);
    if constexpr (kRounds) {
      call.arguments.a.scales = expanded;
      call.problem.a.scales = strides(problem, blocks_in_row(problem) * sizeof(float));
    }
  }

  // Whether the main kernel starts only once all work before the prepass is complete, so that it can read the
  // offsets and the weights meanwhile. That costs nothing if the prepass has more blocks than there are SMs.
  static bool holds_back(Problem const& problem) {
    return kGrouping == Grouping::kOffsets &&
           problem.m * k_tiles(problem) * kTileRuns > Team::kMostThreads * problem.sm_count;
  }

  // `table` is for the list of jobs.
  static Error launch(Problem const* problems, void const* arguments, int count, void* table, char* expanded,
                      void* stream) {
    constexpr int kMostGroups = 65535;
    if (count > kMostGroups) return "a list may have at most 65535 groups";
    int blocks = 0;
    Jobs jobs;
    Error error = jobs.fill(count, table, stream, [&](int i, Job& job) -> Error {
      Problem const& problem = problems[i];
      Call written = static_cast<Call&>(job) = call_of<typename Config::Epilogue>(problems, arguments, i);
      if constexpr (Config::kIsIndexed) job.routing = routing_of<typename Config::Epilogue>(arguments);
      redirect(written, expanded);
      expanded += expanded_bytes(problem);
      job.target = written.arguments.a;
      job.blocks = {batches(problem), problem.m, blocks_in_row(problem)};
      job.runs = kByRows ? k_tiles(problem) * kTileRuns : kTileRuns;
      job.team = Team::for_blocks(job.blocks.count(), job.runs, kHeldRuns, problem.sm_count);
      job.holds_back = holds_back(problem);
      blocks = std::max(blocks, ceil_div(job.blocks.count(), job.team.count_in_block()));
      return job.blocks.check();
    });
    if (error || blocks == 0) return error;
    if ((error = allow_smem<round_tokens<Config>>(0, /* most_carveout = */ true))) return error;
    LaunchShape const shape{dim3(blocks, count), Team::kMostThreads, 0, 1, /* overlap = */ true};
    return cutjit::launch<round_tokens<Config>>(shape, jobs, stream);
  }

  static __device__ __forceinline__ void run(Jobs const& jobs) {
    bool const holds_back = kGrouping == Grouping::kOffsets && jobs[0].holds_back;
    if (!holds_back) allow_next_grid();
    if constexpr (kGrouping == Grouping::kList) wait_for_previous_grid();
    Job const& job = jobs[blockIdx.y];
    Team const team{kByRows ? job.team.threads : kTileRuns};
    uint32_t const number = team.number();
    bool const has_block = number < job.blocks.count();
    quantize::Position block = job.blocks[has_block ? number : 0];
    if constexpr (kGrouping != Grouping::kList) wait_for_previous_grid();
    if (holds_back) allow_next_grid();
    if constexpr (Config::kIsIndexed) block.row = row_of_a(job.routing, block.row);

    Strides const strides = job.problem.a.data;
    int const first = block.column * kTileK, remaining = job.problem.k - first;
    Source const* const source = advance_bytes(static_cast<Source const*>(job.arguments.a.data),
                                               block.batch * strides.batch + block.row * strides.row) +
                                 first;
    uint4* const target = static_cast<uint4*>(job.target.data) + int64_t{number} * job.runs;
    auto const load = [&](int run) { return load_run(source, run, remaining); };
    if constexpr (kRounds) {
      float const scale = quantize::round_block<kHeldRuns>(
          team, has_block ? job.runs : 0, load, [&](int run, uint4 codes) { target[run] = codes; });
      if (has_block && team.member() == 0) static_cast<float*>(job.target.scales)[number] = scale;
    } else if (has_block) {
      target[team.member()] = bit_cast<uint4>(load(team.member()));
    }
  }

 private:
  // A k32 step takes bytes 4t to 4t + 3 and 16 + 4t to 19 + 4t from lane t, where step j has elements 32t +
  // 8j to 32t + 8j + 7 of FP4 weights. So run r of a K tile is four elements from each of 32t + 4r.
  static __device__ __forceinline__ quantize::StoredRun<Source> load_run(Source const* source, int run,
                                                                         int count) {
    quantize::StoredRun<Source> stored;
    if constexpr (kReorders) {
      int const first = run / kTileRuns * kTileK + run % kTileRuns * 4;
      stored.template load_quarters<32>(source + first, count - first);
    } else {
      stored.load(source + run * kRun, count - run * kRun);
    }
    return stored;
  }

  // An A that all batches or groups share is written once.
  static int64_t batches(Problem const& problem) {
    bool const is_shared = kGrouping == Grouping::kOffsets || problem.a.data.batch == 0;
    return is_shared ? std::min<int64_t>(problem.batch, 1) : problem.batch;
  }
  static int64_t rows(Problem const& problem) { return batches(problem) * problem.m; }
  static int64_t k_tiles(Problem const& problem) { return ceil_div<int64_t>(problem.k, kTileK); }
  static int64_t blocks_in_row(Problem const& problem) { return kByRows ? 1 : k_tiles(problem); }

  static Strides strides(Problem const& problem, int64_t row_bytes) {
    return {row_bytes, batches(problem) > 1 ? problem.m * row_bytes : 0};
  }

  static size_t scale_bytes(Problem const& problem) {
    return kRounds ? ceil_div<size_t>(rows(problem) * blocks_in_row(problem) * sizeof(float), 256) * 256 : 0;
  }
};

}  // namespace cutjit::hopper
