// One team's share of a tile: every token and weight row of it, over the team's slices of K.
//
// Weights go from global memory straight to the registers of the one warp that multiplies them. Tokens are
// used by all the team's warps, so each is converted once and passes through shared memory. The loads for the
// next slice are in flight while this one is multiplied.
#pragma once

#include "common/reductions.cuh"
#include "portable/weights.cuh"
#include "warp/product.cuh"

namespace cutjit::portable {

// A slice is what one quad of lanes covers: a piece for each lane.
inline constexpr int kSlicePieces = 4;
inline constexpr int kSliceElements = kSlicePieces * warp::kPieceElements;
inline constexpr int kSliceOctets = kSliceElements / warp::kOctetElements;

// `Config` names Tokens, Weights, Output and Epilogue, the grouping, and the tile: kTileM tokens and kTileN
// weight rows for each block, kWarpRows of those for each warp, and a team for each slice of kTileK.
template <class Config>
struct Plan {
  using Product = warp::Product<typename Config::Weights, typename Config::Tokens>;
  static constexpr int kSums = kSumsOf<typename Config::Epilogue>, kColumns = Config::kTileN / kSums;
  using Tiling = portable::Tiling<Config::kTileM, kColumns, Config::kGrouping>;
  static constexpr bool kHasIds = Config::kGrouping == Grouping::kIds;
  static constexpr bool kIsRouted = kHasIds || Config::kIsIndexed;
  using Entry = RoutedIf<kIsRouted, CallOf<typename Config::Epilogue>>;

  static constexpr int kTeams = Config::kTileK / kSliceElements;
  static constexpr int kTeamWarps = Config::kTileN / Config::kWarpRows;
  static constexpr int kTeamThreads = 32 * kTeamWarps;
  static constexpr int kThreads = kTeams * kTeamThreads;
  // The teams of the kSplitK blocks that share a tile take its slices in turn.
  static constexpr int kSliceStep = Config::kSplitK * kTeams;
  static __device__ __forceinline__ int rank() { return blockIdx.x % Config::kSplitK; }

  // A thread finishes elements of one column of D, which it shares with others of its block and cluster.
  static constexpr int kColumnThreads = kThreads / kColumns;
  using Parts = epilogue::Parts<(kColumns < 32 ? kColumns : 32), Config::kTileM,
                                Config::kSplitK * kColumnThreads, Config::kGrouping>;
  using Reductions = epilogue::Reductions<typename Config::Epilogue, Parts, Config::kOverlap>;

  static constexpr int kRowTiles = Config::kWarpRows / 16, kTokenTiles = Config::kTileM / 8;

  // Eight lanes write eight consecutive octets, or read the same octet of the four pieces of two tokens. With
  // a gap of two octets in the middle of a token and one at its end, both touch all banks.
  static constexpr int kTokenPitch = kSliceOctets + 3;
  static __device__ constexpr int slot(int octet) { return octet + octet / 8 * 2; }

  // A second stage saves a barrier for each slice, which a lone warp does not have to pay.
  static constexpr int kStages = kTeamWarps == 1 ? 1 : 2;
  using Stage = warp::Octet[Product::kPlanes][Config::kTileM][kTokenPitch];

  using Sums = float[kRowTiles][kTokenTiles][4];
};

template <class Config, bool Aligned>
class Mainloop {
  using Plan = portable::Plan<Config>;
  using Product = typename Plan::Product;
  using Tokens = typename Config::Tokens;
  using Reader = WeightReader<Config, Aligned>;

  // The team converts this many tokens at a time, an octet for each thread.
  static constexpr int kPassTokens = Plan::kTeamThreads / kSliceOctets;
  static constexpr int kPasses = Config::kTileM / kPassTokens;
  static_assert(kPasses > 0);

 public:
  // A thread's share of a slice, as it comes from memory.
  struct Slice {
    typename Tokens::Raw tokens[kPasses];
    typename Reader::Pieces pieces;
  };

  __device__ __forceinline__ explicit Mainloop(Tile const& tile)
      // The shuffle tells the compiler that a warp's branches on its team cannot diverge.
      : team_(Plan::kTeams == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / Plan::kTeamThreads, 0)),
        k_(tile.call->problem.k),
        reader_(tile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      int const row = stored_row(tile, min(tile.first_token + token_of(pass), tile.end_token - 1));
      sources_[pass] = Tokens({tile.call->arguments.a, tile.call->problem.a, tile.batch, row, k_});
    }
  }

  __device__ __forceinline__ int team() const { return team_; }
  __device__ __forceinline__ int first_slice() const { return Plan::rank() * Plan::kTeams + team_; }

  // Starts the loads of a slice, if K reaches it.
  __device__ __forceinline__ Slice load(int index) const {
    Slice slice;
    if (index * kSliceElements < k_) {
      int const octet = index * kSliceOctets + threadIdx.x % kSliceOctets;
      bool const exists = octet * warp::kOctetElements < k_;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        slice.tokens[pass] = sources_[pass].load(octet, exists);
      }
      reader_.load(piece_of(index), slice.pieces);
    }
    return slice;
  }

  // `slice` is the team's first.
  __device__ __forceinline__ void run(Slice slice, typename Plan::Stage* stages,
                                      typename Plan::Sums& sums) const {
#pragma unroll 1
    for (int index = first_slice(), turn = 0; index * kSliceElements < k_;
         index += Plan::kSliceStep, turn ^= 1) {
      auto& stage = stages[turn % Plan::kStages];
      if constexpr (Plan::kStages == 1) sync_team();
      store_tokens(slice, stage);
      Slice const next = load(index + Plan::kSliceStep);
      sync_team();
      multiply(slice.pieces, stage, sums);
      slice = next;
    }
  }

 private:
  static __device__ __forceinline__ int member() { return threadIdx.x % Plan::kTeamThreads; }
  static __device__ __forceinline__ int quad() { return threadIdx.x % 32 / 4; }
  static __device__ __forceinline__ int piece_of(int slice) { return slice * kSlicePieces + threadIdx.x % 4; }
  static __device__ __forceinline__ int token_of(int pass) {
    return pass * kPassTokens + member() / kSliceOctets;
  }

  // The row of A for one of D.
  static __device__ __forceinline__ int stored_row(Tile const& tile, int row) {
    auto const& call = static_cast<typename Plan::Entry const&>(*tile.call);
    if constexpr (Config::kIsIndexed) return row_of_a(call.routing, row);
    if constexpr (Plan::kHasIds)
      return tile.first_token / (uint32_t(call.problem.m) / uint32_t(call.routing.a_height));
    return row;
  }

  __device__ __forceinline__ void sync_team() const {
    if constexpr (Plan::kTeamWarps == 1) {
      __syncwarp();
    } else if constexpr (Plan::kTeams == 1) {
      __syncthreads();
    } else {
      asm volatile("bar.sync %0, %1;" : : "r"(1 + team()), "n"(Plan::kTeamThreads) : "memory");
    }
  }

  __device__ __forceinline__ void store_tokens(Slice const& slice, typename Plan::Stage& stage) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      warp::Octet planes[Product::kPlanes];
      Product::convert(sources_[pass], slice.tokens[pass], planes);
#pragma unroll
      for (int plane = 0; plane < Product::kPlanes; ++plane) {
        stage[plane][token_of(pass)][Plan::slot(threadIdx.x % kSliceOctets)] = planes[plane];
      }
    }
  }

  static __device__ __forceinline__ void multiply(typename Reader::Pieces const& pieces,
                                                  typename Plan::Stage const& stage,
                                                  typename Plan::Sums& sums) {
    int const first_slot = Plan::slot(threadIdx.x % 4 * warp::kOctetsPerPiece);
#pragma unroll
    for (int octet = 0; octet < warp::kOctetsPerPiece; ++octet) {
      warp::Octet weights[2 * Plan::kRowTiles];
#pragma unroll
      for (int i = 0; i < 2 * Plan::kRowTiles; ++i) weights[i] = Product::weights(pieces[i], octet);
#pragma unroll
      for (auto const& plane : stage) {
#pragma unroll
        for (int j = 0; j < Plan::kTokenTiles; ++j) {
          warp::Octet const tokens = plane[8 * j + quad()][first_slot + octet];
#pragma unroll
          for (int i = 0; i < Plan::kRowTiles; ++i) {
            warp::mma<typename Product::Element>(sums[i][j], weights[2 * i], weights[2 * i + 1], tokens);
          }
        }
      }
    }
  }

  int team_, k_;
  Reader reader_;
  Tokens sources_[kPasses];
};

}  // namespace cutjit::portable
