// A consumer lane's part of one K tile of B, as the register operands of four k32 steps.
//
// Both kinds read a stage in two goes, `read_scales` and `read_data`, and later `decode` what they read.
// `scale(half)` is that of a lane's row.
#pragma once

#include "common/fp8_formats.cuh"
#include "hopper/fp4_reader.cuh"
#include "hopper_fp8/rounding.cuh"

namespace cutjit::hopper {

constexpr int kFp8Steps = kTileK / 32;
using Fp8Fragment = uint32_t[kFp8Steps][4];

template <class Traits>
class Fp8Weights {
  using B = typename Traits::B;
  static constexpr int kSets = Traits::kWeightSets;

 public:
  // It reads its data straight into the operands, which no wgmma may then be using.
  static constexpr bool kCanReadAhead = false;
  // A lane's rows are then neighbours in one block.
  static constexpr bool kHasOneScale = Traits::Format::kBlockRows > 1 && kSets == 1;

  __device__ __forceinline__ Fp8Weights(Source const&, Source const&) {
    // Each eight lanes give ldmatrix the rows of one register: of either half of the slab, and of the step.
    int const lane = threadIdx.x % kWarpThreads, half = lane / 8 % 2;
    data_offset_ = kept(half % kSets * B::kBytes +
                        B::Data::Box::offset(LaneRows<Traits>(lane % 8)(0, half), lane / 16 * 16));
    // The first of two neighbours is within B if either is.
    LaneRows<Traits> const rows(lane / 4);
#pragma unroll
    for (int half = 0; half < 2 - kHasOneScale; ++half)
      scale_offsets_[half] = kept((kHasOneScale ? rows.first : rows(0, half)) * sizeof(float));
  }

  __device__ __forceinline__ void read_data(uint8_t const* stage, NoTables const&) {
#pragma unroll
    for (int step = 0; step < kFp8Steps; ++step) {
      uint32_t (&own)[4] = fragment_[step];
      cute::SM75_U32x4_LDSM_N::copy(
          *reinterpret_cast<cute::uint128_t const*>(stage + (data_offset_ ^ 32 * step)), own[0], own[1],
          own[2], own[3]);
    }
  }

  __device__ __forceinline__ void read_scales(uint8_t const* stage, int /* k_tile */) {
#pragma unroll
    for (int half = 0; half < 2 - kHasOneScale; ++half) {
      scales_[half] = *reinterpret_cast<float const*>(stage + half % kSets * B::kBytes + B::kScalesOffset +
                                                      scale_offsets_[half]);
    }
  }

  __device__ __forceinline__ void decode(Fp8Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 4 * kFp8Steps; ++i) fragment[i / 4][i % 4] = fragment_[i / 4][i % 4];
  }

  __device__ __forceinline__ float scale(int half) const { return scales_[kHasOneScale ? 0 : half]; }

 private:
  uint32_t data_offset_, scale_offsets_[2];
  Fp8Fragment fragment_;
  float scales_[2];
};

// Lane t has elements 32t to 32t + 31 of a row, and word j of those feeds step j. The prepass gives the
// tokens the same order of K, so that weights need no repacking, and a lane only one or two tables for a row.
template <class Traits>
class RoundedWeights : Fp4Reader<Traits> {
  using Reader = Fp4Reader<Traits>;
  using Format = typename Traits::Format;
  static constexpr int kBlocks = 32 / Format::kBlock;

 public:
  static constexpr bool kCanReadAhead = true;

  using Reader::Reader;

  __device__ __forceinline__ void read_scales(uint8_t const* stage, int k_tile) {
    this->read_codes(stage, k_tile);
    uint32_t const mask = this->scales_mask(k_tile);
    rows_ = ScaleRanks<Format>::of(this->scales_[0][0] & mask, this->scales_[0][1] & mask);
  }

  __device__ __forceinline__ void read_data(uint8_t const* stage, E4m3Tables<Format> const& tables) {
    this->read_words(stage);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        tables_[half][block] = tables.at(rows_.table_offsets[block] >> 16 * half & 0xFFFF);
    }
  }

  __device__ __forceinline__ void decode(Fp8Fragment& fragment) const {
#pragma unroll
    for (int step = 0; step < kFp8Steps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint2 const codes = look_up(this->words_[0][half][step], tables_[half][step * kBlocks / kFp8Steps]);
        fragment[step][half] = codes.x, fragment[step][2 + half] = codes.y;
      }
    }
  }

  __device__ __forceinline__ float scale(int half) const { return rows_.powers[half]; }

 private:
  uint2 tables_[2][kBlocks];
  RowScales<kBlocks> rows_;
};

}  // namespace cutjit::hopper
