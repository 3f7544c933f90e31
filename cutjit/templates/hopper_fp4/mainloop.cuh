// The consumers' mainloop: decodes B into wgmma's register operand while the previous wgmmas run.
#pragma once

#include "hopper/wgmma.cuh"
#include "hopper_fp4/weights.cuh"

namespace cutjit::hopper {

// CuTe's wgmma atoms, one for each width of the kernel's `Instructions`.
template <class... Mmas>
struct Atoms {};

template <class Traits>
class Fp4Mainloop {
  using Params = typename Traits::Params;
  using Shared = typename Traits::Shared;
  static constexpr int kSlabs = Traits::kSlabs, kLaneSums = 4 * Traits::kChunks;
  static constexpr bool kHasExpander = Traits::kHasExpander;

 public:
  using Accumulators = float[kSlabs][kLaneSums];

  __device__ __forceinline__ void run(Params const& params, Shared& shared, Tile const& tile,
                                      Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < kSlabs * kLaneSums; ++i) sums[i / kLaneSums][i % kLaneSums] = 0.0f;
    if (tile.k_begin < tile.k_end) run_narrowest(typename Traits::MmaAtoms{}, params, shared, tile, sums);
  }

 private:
  // A tile takes the first instruction that is wide enough for it.
  template <class Mma, class... Wider>
  __device__ __forceinline__ void run_narrowest(Atoms<Mma, Wider...>, Params const& params, Shared& shared,
                                                Tile const& tile, Accumulators& sums) {
    if constexpr (sizeof...(Wider) > 0) {
      if (tile.row_end - tile.row > kMmaWidth<Mma>)
        return run_narrowest(Atoms<Wider...>{}, params, shared, tile, sums);
    }
    run_with<Mma>(params, shared, tile, sums);
  }

  template <class Mma>
  __device__ __forceinline__ void run_with(Params const& params, Shared& shared, Tile const& tile,
                                           Accumulators& sums) {
    // A batch of units runs while the next is decoded, so that narrow, quick wgmmas go in larger batches.
    constexpr int kBatchUnits = Traits::kTileM >= 96 ? 1 : 2, kBatches = kLaneWords * kSlabs / kBatchUnits;
    static_assert(kBatches % 2 == 0, "the two sets of registers alternate across K tiles too");

    WeightFragment<Traits> weights(params.b(tile, 0), params.b(tile, Traits::kWeightSets - 1));
    Unit operands[2][kBatchUnits];
    int previous_stage = 0;
    int const k_begin = tile.k_begin, k_end = tile.k_end;
    bool const has_copies = !kHasExpander && !params.all_by_tma;
    read_weights(shared, weights, k_begin, has_copies);
    uint32_t const first_tokens = units_of(kHasExpander ? shared.expanded_stage(0) : shared.stage(0).a);
    pin(sums);
#pragma unroll 1
    for (int k_tile = k_begin; k_tile < k_end; ++k_tile) {
      weights.convert_scales(k_tile);
      uint64_t tokens = describe_tokens(first_tokens + tokens_.stage * kTokenStageUnits);
      asm("" : "+l"(tokens));  // Or the compiler builds each step's descriptor from its two halves.
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        weights.decode(batch * kBatchUnits, operands[batch % 2]);
        pin(operands[batch % 2]);
        if constexpr (kHasExpander) {
          if (batch == 0) shared.expanded.wait_full(tokens_);
        }
        // All words are decoded, so their loads are complete and the next K tile's can take their registers.
        if (batch == kBatches - 1) {
          if constexpr (kHasExpander) shared.loaded.release(weights_.stage);
          weights_.advance();
          if (k_tile + 1 < k_end) read_weights(shared, weights, k_tile + 1, has_copies);
        }

        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 2 * kBatchUnits; ++i) {
          int const unit = batch * kBatchUnits + i / 2, step = unit / kSlabs * 2 + i % 2;
          multiply_add<Mma>(operands[batch % 2][i / 2][i % 2], tokens + step_offset(step),
                            sums[unit % kSlabs]);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (batch == 0) release_tokens(shared, previous_stage, k_tile > k_begin);
      }
      previous_stage = tokens_.stage;
      tokens_.advance();
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    release_tokens(shared, previous_stage, true);
  }

  __device__ __forceinline__ void read_weights(Shared& shared, WeightFragment<Traits>& weights, int k_tile,
                                               bool has_copies) {
    shared.loaded.wait_full(weights_);
    weights.read(shared.stage(weights_.stage).b, k_tile);
    if (has_copies) cutlass::arch::fence_view_async_shared();  // wgmma is to read what cp.async wrote.
  }

  static __device__ __forceinline__ void release_tokens(Shared& shared, int stage, bool really) {
    kHasExpander ? shared.expanded.release(stage, really) : shared.loaded.release(stage, really);
  }

  static constexpr uint32_t kTokenStageUnits =
      (kHasExpander ? Traits::Expanded::kBytes : sizeof(typename Traits::Stage)) / 16;

  static __device__ constexpr uint32_t step_offset(int step) {
    return (step / 4 * Traits::Expanded::Box::kBytes + step % 4 * 32) / 16;
  }

  Cursor<Traits::kStages> weights_;
  Cursor<kHasExpander ? Traits::kExpandedStages : Traits::kStages> tokens_;
};

}  // namespace cutjit::hopper
