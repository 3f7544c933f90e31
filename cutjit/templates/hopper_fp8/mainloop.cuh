// The consumers' mainloop on fp8 tensor cores: multiplies a K tile in parts, and promotes each part's sums.
//
// A warpgroup waits for its own part. Meanwhile the others promote and decode, so that they take turns at the
// tensor cores.
#pragma once

#include "hopper/wgmma.cuh"
#include "hopper_fp8/weights.cuh"

namespace cutjit::hopper {

template <int Width>
__host__ __device__ auto fp8_atom() {
  using namespace cute::SM90::GMMA;
  if constexpr (Width == 8) return MMA_64x8x32_F32E4M3E4M3_RS_TN<>{};
  if constexpr (Width == 16) return MMA_64x16x32_F32E4M3E4M3_RS_TN<>{};
  if constexpr (Width == 32) return MMA_64x32x32_F32E4M3E4M3_RS_TN<>{};
  if constexpr (Width == 64) return MMA_64x64x32_F32E4M3E4M3_RS_TN<>{};
  if constexpr (Width == 96) return MMA_64x96x32_F32E4M3E4M3_RS_TN<>{};
  if constexpr (Width == 128) return MMA_64x128x32_F32E4M3E4M3_RS_TN<>{};
}

template <int Width>
using Fp8Atom = decltype(fp8_atom<Width>());

template <class Traits>
class Fp8Mainloop {
  using Params = typename Traits::Params;
  using Shared = typename Traits::Shared;
  using Weights = typename Traits::template Weights<Traits>;
  static constexpr bool kReadsAhead = Weights::kCanReadAhead && Traits::kHasSpareRegisters;
  static constexpr bool kScalesTokensOnce = Traits::TokenFormat::kIsRowwise;
  static_assert(Traits::kSlabs == 1);

 public:
  using Accumulators = float[1][4 * Traits::kChunks];

  __device__ __forceinline__ void run(Params const& params, Shared& shared, Tile const& tile,
                                      Accumulators& sums) {
#pragma unroll
    for (float& sum : sums[0]) sum = 0.0f;
    if (tile.k_begin < tile.k_end) run_narrowest(typename Traits::Mmas{}, params, shared, tile, sums);
  }

 private:
  template <int Rows, int... More>
  __device__ __forceinline__ void run_narrowest(Instructions<Rows, More...>, Params const& params,
                                                Shared& shared, Tile const& tile, Accumulators& sums) {
    if constexpr (sizeof...(More) > 0) {
      if (tile.row_end - tile.row > Rows)
        return run_narrowest(Instructions<More...>{}, params, shared, tile, sums);
    }
    run_with<Rows>(params, shared, tile, sums);
  }

  template <int Rows>
  __device__ __forceinline__ void run_with(Params const& params, Shared& shared, Tile const& tile,
                                           Accumulators& sums) {
    constexpr int kFirstRows = Rows > Traits::kPartRows ? Rows / 64 * 32 : 0, kLastRows = Rows - kFirstRows;
    Weights weights(params.b(tile, 0), params.b(tile, Traits::kWeightSets - 1));
    int const k_begin = tile.k_begin, k_end = tile.k_end;
    int stage = next_.stage;
    // Past the last K tile these read that one again, which spares them a branch.
    auto const stage_of = [&](int k_tile) { return shared.stage(k_tile < k_end ? next_.stage : stage).b; };
    auto const read_scales = [&](int k_tile) {
      if (k_tile < k_end) shared.loaded.wait_full(next_);
      weights.read_scales(stage_of(k_tile), k_tile);
    };
    auto const read_data = [&](int k_tile) { weights.read_data(stage_of(k_tile), shared.tables); };
    read_scales(k_begin);
    read_data(k_begin);
    cutlass::arch::fence_view_async_shared();  // No read is then in flight as the loop begins.
#pragma unroll 1
    for (int k_tile = k_begin; k_tile < k_end; ++k_tile) {
      // Only here are the previous stage's scales sure to have been used.
      shared.loaded.release(stage, k_tile > k_begin);
      auto const current = next_;
      stage = current.stage;
      next_.advance();
      uint64_t tokens = describe_tokens(units_of(shared.stage(stage).a));
      asm("" : "+l"(tokens));  // Or the compiler builds each step's descriptor from its two halves.
      float const row_scales[] = {weights.scale(0), weights.scale(1)};
      Fp8Fragment fragment;
      weights.decode(fragment);
      pin(fragment);

      // Finding a row's unit takes about as long as a part, and hides behind the first.
      if constexpr (kFirstRows > 0) {
        float part[kFirstRows / 2];
        multiply(fragment, tokens, part);
        read_scales(k_tile + 1);
        cute::warpgroup_wait<0>();
        promote<0>(shared, stage, row_scales, part, sums);
      }
      float part[kLastRows / 2];
      multiply(fragment, tokens + kFirstRows * kTileK / 16, part);
      if constexpr (kFirstRows == 0) read_scales(k_tile + 1);
      if constexpr (kReadsAhead) read_data(k_tile + 1);
      // This passes at once, but its loop keeps ptxas from moving the next wait ahead of the reads.
      if constexpr (Weights::kCanReadAhead) shared.loaded.wait_full(current);
      cute::warpgroup_wait<0>();
      if constexpr (!kReadsAhead) read_data(k_tile + 1);
      promote<kFirstRows / 2>(shared, stage, row_scales, part, sums);
    }
    if constexpr (kScalesTokensOnce) {
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) sums[0][i] *= token_scale(shared, stage, i);
    }
    pin(sums);
    cutlass::arch::fence_view_async_shared();  // Or the release would overtake the last reads.
    shared.loaded.release(stage);
  }

  template <int Count>
  static __device__ __forceinline__ void multiply(Fp8Fragment const& fragment, uint64_t tokens,
                                                  float (&part)[Count]) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kFp8Steps; ++step)
      multiply_add<Fp8Atom<2 * Count>>(fragment[step], tokens + step * 32 / 16, part, /* adds = */ step > 0);
    cute::warpgroup_commit_batch();
  }

  // Into a lane's sums from `First` on.
  template <int First, int Count>
  static __device__ __forceinline__ void promote(Shared& shared, int stage, float const (&row_scales)[2],
                                                 float (&part)[Count], Accumulators& sums) {
    pin(part);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      float const scale =
          row_scales[i % 4 / 2] * (kScalesTokensOnce ? 1.0f : token_scale(shared, stage, First + i));
      sums[0][First + i] = __fmaf_rn(part[i], scale, sums[0][First + i]);
    }
    // Or the compiler may put this off, and keep two parts in registers.
#pragma unroll
    for (int i = 0; i < Count; ++i) pin(sums[0][First + i]);
  }

  // Of the token of a lane's sum. Eight sums share one read.
  static __device__ __forceinline__ float token_scale(Shared& shared, int stage, int sum) {
    auto const* const scales =
        reinterpret_cast<float4 const*>(shared.stage(stage).a + Traits::A::kScalesOffset);
    float4 const four = scales[sum / 8 * 4 + threadIdx.x % 4];
    return sum % 8 < 4 ? (sum % 2 ? four.y : four.x) : (sum % 2 ? four.w : four.z);
  }

  Cursor<Traits::kStages> next_;
};

}  // namespace cutjit::hopper
