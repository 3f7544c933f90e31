// The kernel that expands A once, into the workspace, for all the blocks that multiply by it.
//
// It is meant to run beside the main kernels before and after it, in the registers and shared memory that
// they leave, so that neither its launch nor the next prologue takes any time.
#pragma once

#include <algorithm>
#include <climits>

#include "common/routing.cuh"
#include "hopper_fp4/token_fetch.cuh"

namespace cutjit::hopper {

template <class Config>
struct Fp4Prepass {
  static constexpr int kRows = 32, kRegisters = 48;
  static constexpr Grouping kGrouping = Config::kGrouping;
  using Expansion = TokenTraits<Config, kRows>;
  using Expanded = typename Expansion::Expanded;
  static constexpr int kSmemBytes = Expanded::kBytes;
  static constexpr int kTileBytes = kTileK * sizeof(typename Config::Element);

  struct Job : RoutedIf<Config::kIsIndexed, Call> {
    uint4* target;
    int batches, row_tiles, k_tiles;
    bool holds_back;
  };
  using Jobs = GroupList<kGrouping, Job>;

  // An A that all batches or groups share is expanded once.
  static int batches_of(Problem const& problem) {
    OperandStrides const& a = problem.a;
    bool const is_shared =
        kGrouping == Grouping::kOffsets || (a.data.batch | a.scales.batch | a.global_scale.batch) == 0;
    return is_shared ? std::min<int64_t>(problem.batch, 1) : problem.batch;
  }

  static Strides expanded_strides(Problem const& problem) {
    int64_t const row_bytes = ceil_div<int64_t>(problem.k, kTileK) * kTileBytes;
    return {row_bytes, batches_of(problem) > 1 ? problem.m * row_bytes : 0};
  }

  static size_t expanded_bytes(Problem const& problem) {
    return batches_of(problem) * problem.m * expanded_strides(problem).row;
  }

  // Makes the call read what the prepass writes at `expanded`.
  static void redirect(Call& call, char* expanded) {
    call.arguments.a.data = expanded;
    call.problem.a.data = expanded_strides(call.problem);
  }

  // Expands the problems' A one after the other into `expanded`. `table` is for the list of jobs.
  static Error launch(Problem const* problems, void const* arguments, int count, void* table, char* expanded,
                      void* stream);

  // Whether the main kernel may start only once all work before the prepass is complete. It can then read the
  // offsets and the weights while the prepass runs. Holding it back costs nothing if the prepass is too large
  // to start beside an earlier main kernel, of which those with three consumers leave only idle SMs.
  static bool holds_back(Problem const& problem) {
    constexpr int kMostBlocksPerSm = Config::kConsumerWarpgroups == 3 ? 1 : 2;
    int64_t const blocks = ceil_div<int64_t>(problem.m, kRows) * ceil_div<int64_t>(problem.k, kTileK);
    return kGrouping == Grouping::kOffsets && blocks > kMostBlocksPerSm * problem.sm_count;
  }

  static __device__ __forceinline__ void run(Jobs const& jobs, uint8_t* smem) {
    bool const holds_back = kGrouping == Grouping::kOffsets && jobs[0].holds_back;
    if (!holds_back) allow_next_grid();
    bool const waits_first = Config::kIsIndexed || !jobs.is_inline();
    if (waits_first) wait_for_previous_grid();
    std::conditional_t<kGrouping == Grouping::kList, Job const, Job const&> job = jobs[blockIdx.y];
    Problem const& problem = job.problem;
    uint32_t const k_tile = blockIdx.x % max(job.k_tiles, 1), slab = blockIdx.x / max(job.k_tiles, 1);
    int const batch = job.batches > 1 ? slab / max(job.row_tiles, 1) : 0;
    int const first_row = (slab - batch * job.row_tiles) * kRows, m = problem.m;
    if (kGrouping == Grouping::kList && (job.k_tiles == 0 || batch >= job.batches || first_row >= m)) return;

    Source source{job.arguments.a, problem.a, {}, m, int(problem.k), batch, first_row};
    ExpanderLane<kRows> const lane(threadIdx.x / kWarpThreads);
    int stored_row = min(first_row + lane.row, m - 1);
    if constexpr (Config::kIsIndexed) stored_row = row_of_a(job.routing, stored_row);
    TokenFetch<Expansion> const fetch(source, stored_row, k_tile * kTileK + 32 * lane.t);
    if (!waits_first) wait_for_previous_grid();
    if (holds_back) allow_next_grid();

    auto values = fetch.load();
    if constexpr (kGrouping == Grouping::kOffsets) {
      if (problem.a.global_scale.batch) source.batch = group_of(job, first_row + lane.row);
    }
    TokenReader<Expansion> const reader(source, lane);
    if constexpr (kIsQuantized<typename Config::Tokens>) values = reader.rounded(values, 0);
    expand_pass(reader, lane, values, 0, smem);

    // Each warp stores the rows that it expanded, 256 bytes of two at a time.
    __syncwarp();
    int const chunk = threadIdx.x % 16, row = lane.warp_row + threadIdx.x % kWarpThreads / 16;
    int64_t const row_chunks = int64_t(job.k_tiles) * 16;
    uint4* const target =
        job.target + (int64_t(batch) * m + first_row + row) * row_chunks + k_tile * 16 + chunk;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      uint4 const piece = *reinterpret_cast<uint4 const*>(smem + Expanded::chunk_offset(row + i, chunk));
      store_if(first_row + row + i < m, target + i * row_chunks, piece);
    }
  }

 private:
  // Predicated by hand: the compiler would branch around each store, its address and its load.
  static __device__ __forceinline__ void store_if(bool really, uint4* address, uint4 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(uint32_t(really))
        : "memory");
  }

  // The last group, for a row past all of them.
  static __device__ __forceinline__ int group_of(Call const& call, int row) {
    int low = 0, high = call.problem.batch - 1;
    while (low < high) {
      int const middle = (low + high) / 2;
      row < call.arguments.offsets[middle] ? high = middle : low = middle + 1;
    }
    return low;
  }
};

template <class Config>
__global__ void __maxnreg__(Fp4Prepass<Config>::kRegisters)
    expand_tokens(__grid_constant__ typename Fp4Prepass<Config>::Jobs const jobs) {
  extern __shared__ __align__(1024) uint8_t smem[];
  Fp4Prepass<Config>::run(jobs, smem);
}

template <class Config>
Error Fp4Prepass<Config>::launch(Problem const* problems, void const* arguments, int count, void* table,
                                 char* expanded, void* stream) {
  constexpr int kMostGroups = 65535;
  if (count > kMostGroups) return "a list may have at most 65535 groups";
  int64_t blocks = 0;
  Jobs jobs;
  Error const error = jobs.fill(count, table, stream, [&](int i, Job& job) -> Error {
    Problem const& problem = problems[i];
    static_cast<Call&>(job) = call_of<typename Config::Epilogue>(problems, arguments, i);
    if constexpr (Config::kIsIndexed) job.routing = routing_of<typename Config::Epilogue>(arguments);
    job.target = reinterpret_cast<uint4*>(expanded);
    job.batches = batches_of(problem);
    job.row_tiles = ceil_div<int>(problem.m, kRows);
    job.k_tiles = ceil_div<int>(problem.k, kTileK);
    job.holds_back = holds_back(problem);
    expanded += expanded_bytes(problem);
    blocks = std::max(blocks, int64_t(job.batches) * job.row_tiles * job.k_tiles);
    return blocks > INT_MAX ? "A has more tiles than a grid has blocks" : nullptr;
  });
  if (error || blocks == 0) return error;
  LaunchShape const shape{dim3(blocks, count),  kWarpgroupThreads,
                          kSmemBytes,           1,
                          /* overlap = */ true, /* most_smem_carveout = */ true};
  return cutjit::launch<expand_tokens<Config>>(shape, jobs, stream);
}

}  // namespace cutjit::hopper
