// Copies a tile's rows of an indexed A into a stage, by cp.async: TMA cannot follow indices before Blackwell.
#pragma once

#include "common/routing.cuh"
#include "hopper/tiling.cuh"

namespace cutjit::hopper {

// For each of the loader's threads. Eight take one row of a box, and a thread's rows are a whole number of
// the swizzle's periods apart. So a row costs it one multiply-add and two copies with constant offsets.
template <int Rows>
class TokenGather {
  using Box = typename WideData<Rows>::Box;
  static constexpr int kChunkBytes = 16, kRowThreads = Box::kRowBytes / kChunkBytes;
  static constexpr int kPassRows = kWarpgroupThreads / kRowThreads, kPasses = ceil_div(Rows, kPassRows);

 public:
  __device__ __forceinline__ TokenGather(Routing const& routing, Tile const& tile) {
    int const first = tile.row + thread() / kRowThreads;
    remaining_rows_ = tile.row_end - first;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows_[pass] = row_of_a(routing, min(first + pass * kPassRows, tile.row_end - 1));
  }

  // Bytes past K are zeroed. Rows past the tile's last are left as they are: their results are never stored.
  __device__ __forceinline__ void copy(uint8_t* stage, Call const& call, int k_tile) const {
    int const byte = thread() % kRowThreads * kChunkBytes, in_row = k_tile * 2 * Box::kRowBytes + byte;
    uint8_t* const target = stage + Box::offset(thread() / kRowThreads, byte);
    char const* const source = static_cast<char const*>(call.arguments.a.data) + in_row;
    uint32_t const row_stride = call.problem.a.data.row;
    if ((k_tile + 1) * kTileK <= int(call.problem.k)) {
      copy_rows(target, source, row_stride, true, true);
    } else {
      int const remaining_bytes = 2 * int(call.problem.k) - in_row;
      copy_rows(target, remaining_bytes > 0 ? source : source - in_row, row_stride, remaining_bytes > 0,
                remaining_bytes > Box::kRowBytes);
    }
  }

 private:
  static __device__ __forceinline__ int thread() { return threadIdx.x % kWarpgroupThreads; }

  __device__ __forceinline__ void copy_rows(uint8_t* target, char const* source, uint32_t row_stride,
                                            bool has_first, bool has_second) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, target += kPassRows * Box::kRowBytes) {
      if (pass * kPassRows >= remaining_rows_) break;
      char const* const row = source + uint64_t{rows_[pass]} * row_stride;
      copy_async<kChunkBytes>(target, row, has_first * kChunkBytes);
      copy_async<kChunkBytes>(target + Box::kBytes, row + has_second * Box::kRowBytes,
                              has_second * kChunkBytes);
    }
  }

  uint32_t rows_[kPasses];
  int remaining_rows_;
};

}  // namespace cutjit::hopper
