// What follows from a kernel's product: its warps, its parameters and its shared memory.
//
// The kernel computes D transposed. B, the weights, is decoded in registers and is wgmma's 64-row operand; A,
// the tokens, is wgmma's shared-memory operand, whose narrow widths suit a small M. Warpgroups have roles:
//
//   loader     finds the block's tiles, and copies both operands, as stored, into the ring of `stages`;
//   expander   if the product has one, turns a stage's A into what wgmma reads, in a second ring;
//   consumers  decode B, multiply, sum with the blocks that share the tile, and run the epilogue.
//
// A product derives from `WeightSets` of a config, and says what depends on the formats:
//
//   A, B                        the operands as they lie in a stage;
//   Mainloop, Prepass           the consumers' work on a tile, and a kernel that may rewrite A first;
//   kHasExpander, kExpandedStages, kHasOwnCopies, Tables
//                               the parts that only some have;
//   kAccumulatorFactor          what the sums must be multiplied by;
//   kConsumerRegisters, kLoaderRegisters.
#pragma once

#include "common/reductions.cuh"
#include "common/round.cuh"
#include "common/routing.cuh"
#include "hopper/handover.cuh"
#include "hopper/operand.cuh"
#include "hopper/tile_queue.cuh"

namespace cutjit::hopper {

// A gated tile has two rows of B for each column of D. Unless they alternate, each kind has its own boxes.
template <class Config>
struct WeightSets : Config {
  static constexpr Gating kGating = Config::Epilogue::kGating;
  static constexpr int kSums = kSumsOf<typename Config::Epilogue>;
  static constexpr int kWeightSets = kGating == Gating::kPair || kGating == Gating::kHalves ? 2 : 1;
  static constexpr int kSetRows = Config::kTileN / kWeightSets, kMatrices = kGating == Gating::kPair ? 2 : 1;

  // A slab is the 16 rows of B that a warp gives to one wgmma.
  static constexpr int kConsumers = Config::kConsumerWarpgroups;
  static constexpr int kSlabs = Config::kTileN / 64 / kConsumers;

  // An indexed A is gathered by whichever reads it first.
  static constexpr bool kGathers = Config::kIsIndexed && !Config::kHasPrepass;
};

// For a product whose consumers look nothing up in shared memory.
struct NoTables {
  __device__ __forceinline__ void fill() {}
};

template <class Product>
struct Traits : Product {
  using Product::kConsumers, Product::kExpandedStages, Product::kGathers, Product::kGrouping,
      Product::kHasExpander, Product::kMatrices, Product::kSlabs, Product::kSplitK, Product::kStages,
      Product::kSums, Product::kTileM, Product::kWeightSets;
  using typename Product::A, typename Product::B;
  using Expanded = WideData<kTileM>;

  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + (1 + kHasExpander) * kWarpgroupThreads;

  // For each slab and chunk of eight tokens, a lane has two columns of D in each of two rows.
  static constexpr int kChunks = kTileM / 8;
  static constexpr int kOwnedChunks = ceil_div(kChunks, kSplitK);

  // A warp reduces its columns of a row, and a chunk's rows of a column.
  using Parts = epilogue::Parts<16 * kSlabs / kSums, 8, 1, kGrouping>;
  using Reductions = epilogue::Reductions<typename Product::Epilogue, Parts, true>;

  // A group's last tile reads on past its rows.
  static constexpr int kSpareRows = Product::kHasPrepass && kGrouping != Grouping::kNone ? kTileM : 0;

  // A's boxes are only as high as a tile. Without groups, the last tile has its own. With offsets, the host
  // cannot know how high a tile will be, and plans a box for each instruction. In a kernel that can narrow,
  // that choice delays the start by more than it saves.
  static constexpr int kHeights = kGrouping == Grouping::kNone ? 2
                                  : kGrouping == Grouping::kOffsets && !Product::kCanNarrow && !kGathers
                                      ? Product::Mmas::kCount
                                      : 1;

  // After a prepass, the call's A is the expanded one. Its rows are whole K tiles. Reading spare rows after
  // it is quicker than having TMA fill a box with zeros.
  struct Entry : RoutedIf<kGathers, CallOf<typename Product::Epilogue>> {
    using Call::problem, Call::arguments;

    RowCut cut;
    OperandRoutes a_routes[kHeights], b_routes[kMatrices];
    OperandMaps a_maps[kHeights], b_maps[kMatrices];

    __device__ __forceinline__ int height_index(Tile const& tile) const {
      int const rows = tile.row_end - tile.row;
      if constexpr (kGrouping == Grouping::kNone) return tile.row > 0 && rows < cut.height;
      return kHeights > 1 ? Product::Mmas::index_for(rows) : 0;
    }

    __host__ __device__ Source a(int batch, int first_row, int height_index) const {
      int const k = Product::kHasPrepass ? ceil_div<int>(problem.k, kTileK) * kTileK : problem.k;
      int const m = problem.m + kSpareRows;
      return {arguments.a, problem.a, a_routes[height_index], m, k, batch, first_row};
    }
    __host__ __device__ Source b(int batch, int column, int set) const {
      WeightRow const first = weights_of<typename Product::Epilogue>(*this, column, set);
      return {first.operand, first.strides, b_routes[set % kMatrices], first.rows, int(problem.k),
              batch,         first.row};
    }
  };

  using Handover = hopper::Handover<kSlabs, kChunks, kConsumerThreads>;

  struct Params {
    bool all_by_tma, has_weights_by_tma;
    bool has_split_lines;  // Whether rows of B start within the L2's lines.
    bool is_held_back;     // See a prepass's `holds_back`.
    Handover handover;
    GroupList<kGrouping, Entry> calls;

    __device__ __forceinline__ Source a(Tile const& tile) const {
      return calls[tile.group].a(tile.batch, tile.row, calls[tile.group].height_index(tile));
    }
    __device__ __forceinline__ Source b(Tile const& tile, int set) const {
      return calls[tile.group].b(tile.batch, tile.column, set);
    }
  };

  struct Stage {
    uint8_t a[A::kBytes];
    uint8_t b[kWeightSets * B::kBytes];
  };

  static constexpr int kPipelineBytes = kStages * sizeof(Stage) + kExpandedStages * Expanded::kBytes;
  // Where the cluster's other blocks put their sums: after the rings if there is room, else in their place.
  static constexpr int kInboxBytes = (kSplitK - 1) * kOwnedChunks * kSlabs * kConsumerThreads * 16;
  static constexpr int kInboxOffset = Product::kHasOwnInbox ? kPipelineBytes : 0;

  struct Shared {
    uint8_t buffers[std::max(kPipelineBytes, kInboxOffset + kInboxBytes)];
    Ring<kStages> loaded;
    Ring<kHasExpander ? kExpandedStages : 1> expanded;
    TransactionBarrier partials_arrived;
    TileQueue queue;
    typename Product::Tables tables;

    __device__ __forceinline__ Stage& stage(int index) { return reinterpret_cast<Stage*>(buffers)[index]; }
    __device__ __forceinline__ uint8_t* expanded_stage(int index) {
      return buffers + kStages * sizeof(Stage) + index * Expanded::kBytes;
    }
  };
};

// A shuffle from a lane to itself makes ptxas keep the value, where it would compute it for every K tile.
__device__ __forceinline__ uint32_t kept(uint32_t value) { return __shfl_xor_sync(~0u, value, 0); }

// Which rows of B a consumer lane has. Any assignment suits wgmma. This one gives a lane two adjacent rows:
// columns of D to store together, or a gate and its up. It swaps them in half of the quads, which frees its
// reads of bank conflicts. From two sets of weights, a lane has the same row of each.
template <class Traits>
struct LaneRows {
  static constexpr int kSets = Traits::kWeightSets, kSlabRows = 16 / kSets;
  int first;
  bool swapped;

  __device__ __forceinline__ explicit LaneRows(int quad)
      : first(threadIdx.x / kWarpThreads * Traits::kSlabs * kSlabRows + 2 / kSets * quad),
        swapped(kSets == 1 && (quad ^ quad >> 2) & 1) {}

  // `half` is 0 for what wgmma takes for row `quad` of the slab, and 1 for row `quad + 8`.
  __device__ __forceinline__ int operator()(int slab, int half) const {
    return first + (kSets == 1 ? half ^ swapped : 0) + kSlabRows * slab;
  }
};

}  // namespace cutjit::hopper
