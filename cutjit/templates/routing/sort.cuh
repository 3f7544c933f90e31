// Sorts an expert layer's slots, each a token and one of its experts, by expert.
//
// It is a counting sort. It is stable and uses no atomics, so that a routing gives the same rows, and
// therefore the same bits, on every run. Slots with no expert come last, as if they had one more.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/routing.cuh"

namespace cutjit::routing {

inline constexpr int kMostExperts = 2048;
inline constexpr int kLanes = 32, kSortWarps = 16, kSortThreads = kSortWarps * kLanes;
inline constexpr int kMostRounds = 8;  // A warp takes 32 consecutive slots in each.

struct Sort {
  Routing routing;
  int slots, top_k, experts, rounds;
  int32_t* offsets;       // The cumulative count of each expert's rows.
  int32_t* tokens;        // Of each row.
  int32_t* rows;          // Of each slot; -1 if it has no expert.
  int32_t* block_counts;  // [blocks, bins], if there are several blocks.

  __host__ __device__ int bins() const { return experts + 1; }
};

// In shared memory, for each bin: the block's first row, and how many slots each warp has.
class Bins {
 public:
  static constexpr int kBytes = 2 * sizeof(int32_t) + kSortWarps * sizeof(uint16_t);

  __device__ __forceinline__ Bins(void* memory, int count)
      : totals(static_cast<int32_t*>(memory)), starts(totals + count), count_(count) {}

  __device__ __forceinline__ uint16_t& of_warp(int warp, int bin) const {
    return reinterpret_cast<uint16_t*>(starts + count_)[warp * count_ + bin];
  }

  // Makes each warp's count that of the warps before it, and gives the block's.
  __device__ __forceinline__ int accumulate(int bin) const {
    int counts[kSortWarps], sum = 0;
#pragma unroll
    for (int warp = 0; warp < kSortWarps; ++warp) counts[warp] = of_warp(warp, bin);
#pragma unroll
    for (int warp = 0; warp < kSortWarps; sum += counts[warp++]) of_warp(warp, bin) = sum;
    return sum;
  }

  int32_t* const totals;
  int32_t* const starts;

 private:
  int count_;
};

// Adds to each bin's start the totals of the bins before it. By one warp, whose lanes each take a run of
// bins.
__device__ __forceinline__ void lay_end_to_end(Sort const& job, Bins const& bins) {
  int const lane = threadIdx.x, run = ceil_div(job.bins(), kLanes);
  int const first = min(lane * run, job.bins()), last = min(first + run, job.bins());
  int own = 0;
  for (int bin = first; bin < last; ++bin) own += bins.totals[bin];
  int row = own;
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    int const earlier = __shfl_up_sync(~0u, row, step);
    if (lane >= step) row += earlier;
  }
  row -= own;
  for (int bin = first; bin < last; ++bin) {
    bins.starts[bin] += row;
    row += bins.totals[bin];
    if (blockIdx.x == 0 && bin < job.experts) job.offsets[bin] = row;
  }
}

// The lanes with the same bin, by a vote on each bit. `match.any` takes a turn for each distinct value.
__device__ __forceinline__ uint32_t lanes_with(int bin, int bins) {
  uint32_t alike = ~0u;
#pragma unroll
  for (int bit = 1; bit <= kMostExperts; bit *= 2) {
    if (bit % 256 == 0 && bit >= bins) break;
    uint32_t const with_bit = __ballot_sync(~0u, bin & bit);
    alike &= bin & bit ? with_bit : ~with_bit;
  }
  return alike;
}

// Several blocks run it twice: to count their slots, and then to place them.
template <bool OnlyCounts>
__global__ void __launch_bounds__(kSortThreads) sort_slots(__grid_constant__ Sort const job) {
  extern __shared__ uint4 shared_memory[];
  Bins const bins(shared_memory, job.bins());
  int const warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  int const first_slot = (blockIdx.x * kSortWarps + warp) * job.rounds * kLanes + lane;
  auto const has_slot = [&](int round) {
    return round < job.rounds && first_slot + round * kLanes < job.slots;
  };
  allow_next_grid();
  for (int bin = lane; bin < job.bins(); bin += kLanes) bins.of_warp(warp, bin) = 0;
  wait_for_previous_grid();

  int64_t ids[kMostRounds];
  int own_bins[kMostRounds], ranks[kMostRounds];
#pragma unroll
  for (int round = 0; round < kMostRounds; ++round)
    ids[round] = has_slot(round) ? index_at(job.routing.ids, first_slot + round * kLanes) : -1;
#pragma unroll
  for (int round = 0; round < kMostRounds; ++round) {
    int const expert = group_of_id(job.routing, ids[round], job.experts);
    own_bins[round] = expert == kNoGroup ? job.experts : expert;
  }
  // Lanes past the last slot count as slots with no expert, of which they are the last.
#pragma unroll
  for (int round = 0; round < kMostRounds; ++round) {
    if (round == job.rounds) break;
    uint16_t& count = bins.of_warp(warp, own_bins[round]);
    uint32_t const alike = lanes_with(own_bins[round], job.bins());
    __syncwarp();
    ranks[round] = count + __popc(alike & ((1u << lane) - 1));
    __syncwarp();
    if (alike >> lane == 1) count = ranks[round] + 1;
  }
  __syncthreads();

  for (int bin = threadIdx.x; bin < job.bins(); bin += kSortThreads) {
    int total = bins.accumulate(bin), before = 0;
    if constexpr (OnlyCounts) {
      job.block_counts[blockIdx.x * job.bins() + bin] = total;
    } else if (gridDim.x > 1) {
      total = 0;
#pragma unroll 8
      for (uint32_t block = 0; block < gridDim.x; ++block) {
        if (block == blockIdx.x) before = total;
        total += job.block_counts[block * job.bins() + bin];
      }
    }
    bins.totals[bin] = total, bins.starts[bin] = before;
  }
  if constexpr (!OnlyCounts) {
    __syncthreads();
    if (warp == 0) lay_end_to_end(job, bins);
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kMostRounds; ++round) {
      if (!has_slot(round)) break;
      int const slot = first_slot + round * kLanes, bin = own_bins[round];
      int const row = bins.starts[bin] + bins.of_warp(warp, bin) + ranks[round];
      job.tokens[row] = uint32_t(slot) / job.top_k;
      job.rows[slot] = bin < job.experts ? row : -1;
    }
  }
}

// One block needs one launch, and on an H100 a microsecond for each round. Several take fewer rounds each,
// but must read the counts of all.
inline int sort_blocks(Problem const& problem) {
  constexpr int64_t kMostRoundsAlone = 4, kFewBlocks = 32;
  int64_t const rounds = ceil_div<int64_t>(problem.m * problem.k, kSortThreads);
  if (rounds <= kMostRoundsAlone) return 1;
  return std::max(ceil_div<int64_t>(rounds, kMostRounds), std::min(rounds, kFewBlocks));
}

inline size_t sort_workspace_bytes(Problem const& problem) {
  return sort_blocks(problem) > 1 ? sort_blocks(problem) * (problem.batch + 1) * sizeof(int32_t) : 0;
}

template <auto Kernel>
Error launch_sort(LaunchShape const& shape, Sort const& job, void* stream) {
  if (Error error = allow_smem<Kernel>((kMostExperts + 1) * Bins::kBytes)) return error;
  return launch<Kernel>(shape, job, stream);
}

// `result` gets `Sort`'s offsets, tokens and rows, one after the other.
inline Error sort(Problem const& problem, Routing const& routing, int32_t* result, void* workspace,
                  bool overlap, void* stream) {
  if (problem.batch > kMostExperts) return "a layer may have at most 2048 experts";
  if (problem.m * problem.k > 1 << 30) return "tokens times top_k may be at most 2^30";
  int const slots = problem.m * problem.k, experts = problem.batch, blocks = sort_blocks(problem);
  int const rounds = ceil_div(slots, blocks * kSortThreads);
  int32_t* const tokens = result + experts;
  Sort const job{routing, slots,          int(problem.k),
                 experts, rounds,         result,
                 tokens,  tokens + slots, static_cast<int32_t*>(workspace)};
  LaunchShape const shape{dim3(blocks), kSortThreads, job.bins() * Bins::kBytes, 1, overlap};
  if (Error error = blocks > 1 ? launch_sort<sort_slots<true>>(shape, job, stream) : nullptr) return error;
  return launch_sort<sort_slots<false>>(shape, job, stream);
}

}  // namespace cutjit::routing
