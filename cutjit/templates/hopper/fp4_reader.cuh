// Reads a consumer lane's part of one K tile of FP4 weights from a stage.
#pragma once

#include "hopper/traits.cuh"

namespace cutjit::hopper {

template <class Config, class Sets = WeightSets<Config>>
using StagedFp4Weights =
    StagedOperand<PackedData<typename Config::WeightLayout, Sets::kSetRows>,
                  BlockScales<typename Config::WeightScaleLayout, Config::Format::kBlock, Sets::kSetRows,
                              Sets::kGating == Gating::kHalves ? 1 : Sets::kSetRows>>;

// Lane t of a quad has the scales of elements 32t to 32t + 31. Those are the elements that it decodes, unless
// the data is prepared: then word w of every lane is under lane w's scales.
template <class Traits>
class Fp4Reader {
 protected:
  using B = typename Traits::B;
  static constexpr int kSlabs = Traits::kSlabs, kBlock = Traits::Format::kBlock, kScales = 32 / kBlock;
  static constexpr bool kPrepared = std::is_same_v<typename Traits::WeightLayout, Prepared>;
  static constexpr int kSets = Traits::kWeightSets;

 public:
  __device__ __forceinline__ Fp4Reader(Source const& source, Source const& last_set)
      : finders_{B::scale_finder(source), B::scale_finder(last_set)},
        whole_k_tiles_(source.k / kTileK),
        tail_mask_(kept(mask_of(source.k % kTileK / kBlock - column()))) {
    int const lane = threadIdx.x % kWarpThreads;
    LaneRows<Traits> const rows(lane / 4), matrix_rows(lane % 8);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      data_offsets_[half] = kept(kPrepared ? B::Data::lane_offset(matrix_rows(0, half), lane / 8)
                                           : B::Data::lane_offset(rows(0, half), lane % 4));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        scale_offsets_[slab][half] =
            kept(finder(half).row(rows(slab, half)) + finder(half).column(0, column()));
    }
  }

  // Only starts the reads, so that their latency passes while the caller waits for its wgmmas.
  __device__ __forceinline__ void read(uint8_t const* stage, int k_tile) {
    read_codes(stage, k_tile);
    read_words(stage);
  }

 protected:
  __device__ __forceinline__ void read_codes(uint8_t const* stage, int k_tile) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      int const slab = i / 2, half = i % 2;
      uint8_t const* const scales = set_of(stage, half) + B::kScalesOffset + scale_offsets_[slab][half];
      scales_[slab][half] = read_scales<typename B::Scales, kScales>(scales, finder(half), k_tile, 0);
    }
  }

  __device__ __forceinline__ void read_words(uint8_t const* stage) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t (&words)[kLaneWords] = words_[slab][half];
        uint8_t const* const data =
            set_of(stage, half) + B::Data::lane_offset(slab * 16 / kSets, 0) + data_offsets_[half];
        if constexpr (kPrepared) {
          cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t const*>(data), words[0], words[1],
                                        words[2], words[3]);
        } else {
          uint4 const all = *reinterpret_cast<uint4 const*>(data);
          words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
        }
      }
    }
  }

  // Keeps the scale codes that are within K.
  __device__ __forceinline__ uint32_t scales_mask(int k_tile) const {
    return k_tile < whole_k_tiles_ ? ~0u : tail_mask_;
  }

  // What the lane with the scales of a word has made of them.
  static __device__ __forceinline__ uint32_t of_word(uint32_t own, int word) {
    return kPrepared ? __shfl_sync(~0u, own, word, 4) : own;
  }

  // For each slab, and each of a lane's two rows.
  uint32_t words_[kSlabs][2][kLaneWords];
  uint32_t scales_[kSlabs][2];

 private:
  static __device__ __forceinline__ int column() { return threadIdx.x % 4 * kScales; }

  static __device__ __forceinline__ uint8_t const* set_of(uint8_t const* stage, int half) {
    return stage + half % kSets * B::kBytes;
  }

  // A lone code's mask is a whole word, which serves both of a lane's rows at once.
  static __device__ __forceinline__ uint32_t mask_of(int valid) {
    return kScales == 1 ? -(valid > 0) : valid_scales_mask(valid);
  }

  __device__ __forceinline__ auto const& finder(int half) const { return finders_[half % kSets]; }

  typename B::Scales::Finder finders_[2];
  int whole_k_tiles_;
  uint32_t tail_mask_, data_offsets_[2], scale_offsets_[kSlabs][2];
};

}  // namespace cutjit::hopper
