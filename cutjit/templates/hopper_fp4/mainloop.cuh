// The consumers' mainloop: decodes B into wgmma's register operand while the previous wgmmas run.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "hopper_fp4/traits.cuh"

namespace cutjit::hopper {

// A lane's part of one K tile of B.
template <class Traits>
class WeightFragment {
  using B = typename Traits::B;
  using Decoder = typename Traits::Decoder;
  static constexpr int kSlabs = Traits::kSlabs, kBlock = Traits::Format::kBlock;
  static constexpr bool kPrepared = Traits::kPrepared;

  // Prepared words cut across all the tile's blocks; otherwise a lane's 32 elements are its own blocks.
  static constexpr int kScales = (kPrepared ? kTileK : 32) / kBlock;
  static constexpr int kScalesPerRead = kScales < 4 ? kScales : 4;

 public:
  __device__ __forceinline__ explicit WeightFragment(Source const& source)
      : finder_(B::scale_finder(source)), scale_columns_(source.k / kBlock) {}

  __device__ __forceinline__ void read(uint8_t const* stage, int k_tile) {
    int const lane = threadIdx.x % kWarpThreads, t = lane % 4;
    LaneRows<Traits> const rows(lane / 4), matrix_rows(lane % 8);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t (&words)[kLaneWords] = words_[slab][half];
        uint8_t const* const slab_data = stage + slab * 16 * kTileK / 2;
        if constexpr (kPrepared) {
          auto const* row = slab_data + B::Data::lane_offset(matrix_rows(0, half), lane / 8);
          cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t const*>(row), words[0], words[1],
                                        words[2], words[3]);
        } else {
          uint4 const all =
              *reinterpret_cast<uint4 const*>(slab_data + B::Data::lane_offset(rows(0, half), t));
          words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
        }
#pragma unroll
        for (int i = 0; i < kScales / kScalesPerRead; ++i) {
          int const column = kPrepared ? i * kScalesPerRead : t * kScales;
          scales_[slab][half][i] =
              read_scales<typename B::Scales, kScalesPerRead>(
                  stage + B::kScalesOffset + finder_.row(rows(slab, half)), finder_, k_tile, column) &
              valid_scales_mask(scale_columns_ - k_tile * B::Scales::kColumns - column);
        }
      }
    }
  }

  // The operands of the two k16 steps that a word feeds.
  __device__ __forceinline__ void decode_word(int slab, int word, uint32_t (&steps)[2][4]) const {
    int const low = (kPrepared ? 32 * word : 8 * word) / kBlock;
    int const high = kPrepared ? (32 * word + 16) / kBlock : low;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto const multipliers = Decoder::multipliers(scales_[slab][half][low / 4] >> (low % 4 / 2 * 16));
      uint32_t registers[4];
      decode<Decoder>(words_[slab][half][word], broadcast(multipliers, low % 2),
                      broadcast(multipliers, high % 2), registers);
#pragma unroll
      for (int j = 0; j < 4; ++j) steps[j / 2][j % 2 * 2 + half] = registers[j];
    }
  }

 private:
  typename B::Scales::Finder finder_;
  int scale_columns_;
  uint32_t words_[kSlabs][2][kLaneWords];
  uint32_t scales_[kSlabs][2][kScales / kScalesPerRead];
};

template <class Traits>
class Mainloop {
  using Params = typename Traits::Params;
  using Shared = typename Traits::Shared;
  static constexpr int kSlabs = Traits::kSlabs, kLaneSums = 4 * Traits::kChunks;
  static constexpr bool kHasExpander = Traits::kHasExpander;

  // A unit is one word of one slab: two wgmmas. A batch of units runs while the next is decoded, so that
  // narrow, quick wgmmas go in larger batches.
  static constexpr int kBatchUnits = LAB_UNITS;
  static constexpr int kBatches = kLaneWords * kSlabs / kBatchUnits;
  static_assert(kBatches % 2 == 0, "the two sets of registers alternate across K tiles too");

 public:
  using Accumulators = float[kSlabs][kLaneSums];

  __device__ __forceinline__ void run(Params const& params, Shared& shared, Tile const& tile,
                                      Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < kSlabs * kLaneSums; ++i) sums[i / kLaneSums][i % kLaneSums] = 0.0f;
    if (tile.k_begin == tile.k_end) return;

    WeightFragment<Traits> weights(params.b(tile));
    uint32_t operands[2][kBatchUnits][2][4];
    int previous_stage = 0;
    read_weights(params, shared, weights, tile.k_begin);
    pin(sums);
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile) {
      uint64_t const tokens =
          describe(kHasExpander ? shared.expanded_stage(tokens_.stage) : shared.stage(tokens_.stage).a);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
#pragma unroll
        for (int i = 0; i < kBatchUnits; ++i) {
          int const unit = batch * kBatchUnits + i;
          weights.decode_word(unit % kSlabs, unit / kSlabs, operands[batch % 2][i]);
        }
        pin(operands[batch % 2]);
        if (kHasExpander && batch == 0) shared.expanded.wait_full(expanded_cursor());

        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 2 * kBatchUnits; ++i) {
          int const unit = batch * kBatchUnits + i / 2, step = unit / kSlabs * 2 + i % 2;
          multiply(operands[batch % 2][i / 2][i % 2], tokens + step_offset(step), sums[unit % kSlabs],
                   std::make_index_sequence<kLaneSums>{});
        }
        cute::warpgroup_commit_batch();

        // All words are decoded, so that the next tile's can take their registers.
        if (batch == kBatches - 1 && k_tile + 1 < tile.k_end)
          read_weights(params, shared, weights, k_tile + 1);
        cute::warpgroup_wait<1>();
        if (batch == 0) release_tokens(shared, previous_stage, k_tile > tile.k_begin);
      }
      previous_stage = tokens_.stage;
      tokens_.advance();
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    release_tokens(shared, previous_stage, true);
  }

 private:
  __device__ __forceinline__ void read_weights(Params const& params, Shared& shared,
                                               WeightFragment<Traits>& weights, int k_tile) {
    shared.loaded.wait_full(weights_);
    weights.read(shared.stage(weights_.stage).b, k_tile);
    if constexpr (kHasExpander) {
      shared.loaded.release(weights_.stage);
    } else if (!params.all_by_tma()) {
      cutlass::arch::fence_view_async_shared();  // wgmma is to read what cp.async wrote.
    }
    weights_.advance();
  }

  __device__ __forceinline__ auto expanded_cursor() const {
    return Cursor<kHasExpander ? Traits::kExpandedStages : 1>{tokens_.stage, tokens_.phase};
  }

  static __device__ __forceinline__ void release_tokens(Shared& shared, int stage, bool really) {
    kHasExpander ? shared.expanded.release(stage, really) : shared.loaded.release(stage, really);
  }

  // K-major with the 128-byte swizzle: eight rows take 1024 bytes. Descriptors count in 16 bytes.
  static __device__ __forceinline__ uint64_t describe(uint8_t const* tokens) {
    constexpr uint64_t kLayout =
        uint64_t(cute::SM90::GMMA::LayoutType::B128) << 62 | uint64_t(1024 / 16) << 32 | 1 << 16;
    return kLayout | (cute::cast_smem_ptr_to_uint(tokens) / 16 & 0x3FFF);
  }

  static __device__ constexpr uint32_t step_offset(int step) {
    return (step / 4 * Traits::Expanded::Box::kBytes + step % 4 * 32) / 16;
  }

  template <size_t... I>
  static __device__ __forceinline__ void multiply(uint32_t const (&weights)[4], uint64_t tokens,
                                                  float (&sums)[kLaneSums], std::index_sequence<I...>) {
    Traits::Mma::fma(weights[0], weights[1], weights[2], weights[3], tokens, sums[I]...);
  }

  // Keeps the compiler from moving work on these registers in among the wgmmas, which would serialise them.
  template <class Registers>
  static __device__ __forceinline__ void pin(Registers& registers) {
    if constexpr (std::is_array_v<Registers>) {
#pragma unroll
      for (auto& part : registers) pin(part);
    } else {
      cute::warpgroup_fence_operand(registers);
    }
  }

  Cursor<Traits::kStages> weights_;
  Cursor<kHasExpander ? Traits::kExpandedStages : Traits::kStages> tokens_;
};

}  // namespace cutjit::hopper
