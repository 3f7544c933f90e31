// Turns a K tile of A, as it is stored, into wgmma's shared-memory operand. By one warpgroup.
//
// It reads A as the consumers read B. Register j of lane t's word w then holds elements 32t + 8w + j and
// 32t + 8w + j + 4, and stmatrix puts the quad's four such registers side by side as chunk 4w + j of the row:
// the very place along K that the same register of B has in its fragment. So B needs no repacking.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "common/memory.cuh"
#include "hopper_fp4/tokens.cuh"

namespace cutjit::hopper {

// Which words of which rows a lane expands. A warp takes eight rows at a time; where the tile has too few to
// go round, warps share them by words.
template <int Rows>
struct ExpanderLane {
  static constexpr int kRowWarps = Rows / 8 < kWarpgroupWarps ? Rows / 8 : kWarpgroupWarps;
  static constexpr int kPassRows = 8 * kRowWarps, kPasses = Rows / kPassRows;
  static constexpr int kWords = kLaneWords * kRowWarps / kWarpgroupWarps;

  int warp_row, row, t, first_word;

  __device__ __forceinline__ explicit ExpanderLane(int warp)
      : warp_row(warp % kRowWarps * 8),
        row(warp_row + threadIdx.x % kWarpThreads / 4),
        t(threadIdx.x % 4),
        first_word(kWords == kLaneWords ? 0 : warp / kRowWarps * kWords) {}
};

// `Traits` are TokenTraits. There is one reader for each kind of A, made once for a tile of the output.
// `read` takes what a pass needs from shared memory, and `expand` makes the four registers of one word from
// that.
template <class Traits, class Tokens = typename Traits::Tokens>
class TokenReader;

template <class Traits, class Layout>
class TokenReader<Traits, PackedTokens<Layout>> {
  using A = typename Traits::Stored;
  using Decoder = typename Traits::Decoder;
  using Lane = ExpanderLane<Traits::kRows>;
  static constexpr int kBlock = Traits::Format::kBlock, kBlockWords = kBlock / 8;

 public:
  struct alignas(4 * Lane::kWords) Words {
    uint32_t at[Lane::kWords];
  };
  struct Pass {
    Words words;
    uint32_t scales;
  };

  __device__ __forceinline__ TokenReader(Source const& source, Lane const& lane)
      : lane_(lane), finder_(A::scale_finder(source)), scale_columns_(source.k / kBlock) {}

  __device__ __forceinline__ Pass read(uint8_t const* stage, int k_tile, int pass) const {
    int const row = lane_.row + pass * Lane::kPassRows;
    int const column = (kLaneWords * lane_.t + lane_.first_word) / kBlockWords;
    uint32_t const codes = read_scales<typename A::Scales, ceil_div(Lane::kWords, kBlockWords)>(
        stage + A::kScalesOffset + finder_.row(row), finder_, k_tile, column);
    return {
        *reinterpret_cast<Words const*>(stage + A::Data::lane_offset(row, lane_.t) + 4 * lane_.first_word),
        codes & valid_scales_mask(scale_columns_ - k_tile * A::Scales::kColumns - column)};
  }

  __device__ __forceinline__ void expand(Pass const& pass, int word, uint32_t (&registers)[4]) const {
    auto const multiplier = broadcast(Decoder::multipliers(pass.scales), word / kBlockWords);
    decode<Decoder>(pass.words.at[word], multiplier, multiplier, registers);
  }

 private:
  Lane lane_;
  typename A::Scales::Finder finder_;
  int scale_columns_;
};

template <class Traits>
class TokenReader<Traits, WideTokens> {
 protected:
  using Lane = ExpanderLane<Traits::kRows>;

 public:
  struct Pass {
    uint4 words[Lane::kWords];
  };

  __device__ __forceinline__ TokenReader(Source const&, Lane const& lane) : lane_(lane) {}

  __device__ __forceinline__ Pass read(uint8_t const* stage, int, int pass) const {
    Pass result;
#pragma unroll
    for (int i = 0; i < Lane::kWords; ++i) result.words[i] = read_word(stage, pass, lane_.first_word + i);
    return result;
  }

  __device__ __forceinline__ void expand(Pass const& pass, int word, uint32_t (&registers)[4]) const {
    constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;
    uint4 const& pairs = pass.words[word];
    registers[0] = __byte_perm(pairs.x, pairs.z, kLowHalves);
    registers[1] = __byte_perm(pairs.x, pairs.z, kHighHalves);
    registers[2] = __byte_perm(pairs.y, pairs.w, kLowHalves);
    registers[3] = __byte_perm(pairs.y, pairs.w, kHighHalves);
  }

 protected:
  __device__ __forceinline__ uint4 read_word(uint8_t const* stage, int pass, int word) const {
    using Data = typename Traits::Stored::Data;
    uint32_t const offset = Data::chunk_offset(lane_.row, kLaneWords * lane_.t + word);
    return *reinterpret_cast<uint4 const*>(stage + offset + pass * Lane::kPassRows * Data::Box::kRowBytes);
  }

  Lane lane_;
};

// A lane's 32 elements are whole blocks, so that it finds their amax alone.
template <class Traits, class Wide, ScaleRounding Rounding>
class TokenReader<Traits, QuantizedTokens<Wide, Rounding>> : public TokenReader<Traits, WideTokens> {
  using Base = TokenReader<Traits, WideTokens>;
  using typename Base::Lane;
  static constexpr int kBlockWords = Traits::Format::kBlock / 8;
  static constexpr int kOwnBlockWords = Lane::kWords < kBlockWords ? Lane::kWords : kBlockWords;

 public:
  __device__ __forceinline__ TokenReader(Source const& source, Lane const& lane) : Base(source, lane) {
    Strides const strides = source.strides.global_scale;
#pragma unroll
    for (int pass = 0; pass < Lane::kPasses; ++pass) {
      int const row = min(source.first_row + lane.row + pass * Lane::kPassRows, source.rows - 1);
      global_scales_[pass] =
          cutjit::read(source.operand.global_scale, source.batch * strides.batch + row * strides.row);
    }
  }

  __device__ __forceinline__ typename Base::Pass read(uint8_t const* stage, int k_tile, int pass) const {
    return rounded(Base::read(stage, k_tile, pass), pass, stage);
  }

  // A lane with only part of a block reads the rest from `stage`.
  __device__ __forceinline__ typename Base::Pass rounded(typename Base::Pass result, int pass,
                                                         uint8_t const* stage = nullptr) const {
#pragma unroll
    for (int first = 0; first < Lane::kWords; first += kOwnBlockWords) {
      int const block_word = (this->lane_.first_word + first) / kBlockWords * kBlockWords;
      uint32_t block[4 * kBlockWords];
#pragma unroll
      for (int i = 0; i < kBlockWords; ++i) {
        uint4 const word = kOwnBlockWords == kBlockWords ? result.words[(first + i) % Lane::kWords]
                                                         : this->read_word(stage, pass, block_word + i);
        block[4 * i] = word.x, block[4 * i + 1] = word.y, block[4 * i + 2] = word.z,
                  block[4 * i + 3] = word.w;
      }
      BlockRounder<typename Traits::Format, Wide, Rounding> const round(amax_of<Wide>(block),
                                                                        global_scales_[pass]);
#pragma unroll
      for (int i = first; i < first + kOwnBlockWords; ++i) {
        uint4& word = result.words[i];
        word = {round(word.x), round(word.y), round(word.z), round(word.w)};
      }
    }
    return result;
  }

 private:
  float global_scales_[Lane::kPasses];
};

template <class Traits>
__device__ __forceinline__ void expand_pass(TokenReader<Traits> const& reader,
                                            ExpanderLane<Traits::kRows> const& lane,
                                            typename TokenReader<Traits>::Pass const& values, int pass,
                                            uint8_t* target) {
  using Lane = ExpanderLane<Traits::kRows>;
  using Expanded = typename Traits::Expanded;
  // Each lane gives stmatrix the address of one row of one of its four matrices.
  int const row = lane.warp_row + threadIdx.x % 8, matrix = threadIdx.x % kWarpThreads / 8;
#pragma unroll
  for (int word = 0; word < Lane::kWords; ++word) {
    uint32_t registers[4];
    reader.expand(values, word, registers);
    uint8_t* const chunk = target + Expanded::chunk_offset(row, 4 * (lane.first_word + word) + matrix) +
                           pass * Lane::kPassRows * Expanded::Box::kRowBytes;
    cute::SM90_U32x4_STSM_N::copy(registers[0], registers[1], registers[2], registers[3],
                                  *reinterpret_cast<cute::uint128_t*>(chunk));
  }
}

template <class Traits>
__device__ __forceinline__ void expand(TokenReader<Traits> const& reader,
                                       ExpanderLane<Traits::kRows> const& lane, uint8_t const* source,
                                       int k_tile, uint8_t* target) {
  using Lane = ExpanderLane<Traits::kRows>;
  using Pass = typename TokenReader<Traits>::Pass;
  // Reads run ahead of the stores, which the compiler may not move them across, as far as registers allow.
  constexpr int kLookahead = sizeof(Pass) <= 20 ? Lane::kPasses < 4 ? Lane::kPasses : 4 : 0;
  Pass passes[Lane::kPasses];
#pragma unroll
  for (int ahead = 0; ahead < Lane::kPasses + kLookahead; ++ahead) {
    if (ahead < Lane::kPasses) passes[ahead] = reader.read(source, k_tile, ahead);
    int const pass = ahead - kLookahead;
    if (pass >= 0) expand_pass(reader, lane, passes[pass], pass, target);
  }
}

}  // namespace cutjit::hopper
