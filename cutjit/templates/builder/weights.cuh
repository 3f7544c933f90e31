// Makes a pair of matrices of a gated product's weights, since the mainloops know no other gating.
//
// Halves and interleaved rows are two views of B. But no view of tiled scales can start within a tile, or
// skip every other row: those are first copied to the workspace.
#pragma once

#include "builder/operands.cuh"
#include "builder/scale_tiles.cuh"
#include "common/groups.cuh"

namespace cutjit::builder {

template <class Epilogue>
struct WithPairOfWeights : Epilogue {
  static constexpr Gating kGating = Gating::kPair;
};

// The epilogue of the call that a mainloop gets.
template <class Epilogue>
using AsMultiplied = cute::conditional_t<kSumsOf<Epilogue> == 2, WithPairOfWeights<Epilogue>, Epilogue>;

// Column c of D has row `step * c` of B as its gate, and as its up the row that is `up_row` further on.
struct RowsOfParts {
  int64_t step, up_row;
};

struct ScaleSplit {
  Call call;
  ScaleTiles tiles;
  RowsOfParts rows;
  int64_t batches, part_words;
  uint32_t* parts;  // For each batch, the gate's scales and up's.
};

// The grid's z counts the two parts, and its y shares the batches.
template <class Split>
__global__ void split_scales(__grid_constant__ Split const split) {
  auto const& [call, tiles, rows, batches, part_words, parts] = split;
  for (int64_t batch = blockIdx.y; batch < batches; batch += gridDim.y) {
    if (call.arguments.offsets && batches > 1) {
      auto const [first, end] = rows_of_group(call, batch);
      if (first == end) continue;
    }
    void const* const from = advance_bytes(call.arguments.b.scales, batch * call.problem.b.scales.batch);
    retile_scales(tiles, static_cast<uint32_t const*>(from), blockIdx.z * rows.up_row, call.problem.n,
                  parts + (2 * batch + blockIdx.z) * part_words, rows.step);
  }
}

template <class Mainloop, class Epilogue>
class Weights {
  static constexpr bool kIsInterleaved = Epilogue::kGating == Gating::kInterleaved;
  static constexpr bool kIsOneMatrix = kIsInterleaved || Epilogue::kGating == Gating::kHalves;
  static constexpr bool kHasTiledScales = kIsOneMatrix && kIsBlockScaled<Mainloop>;

 public:
  static size_t workspace_bytes(Problem const& problem) {
    ScaleSplit const split = split_of({problem, {}}, nullptr);
    return 2 * split.batches * split.part_words * sizeof(uint32_t);
  }

  // Before the product's launch.
  static Error prepare(Call const& call, void* workspace, void* stream) {
    if constexpr (kHasTiledScales) {
      constexpr int64_t kThreads = 256, kMostSide = 65535;
      ScaleSplit const split = split_of(call, workspace);
      if (split.part_words == 0) return nullptr;
      dim3 const grid(std::min(ceil_div(split.part_words, 4 * kThreads), kMostSide),
                      std::min(split.batches, kMostSide), 2);
      return launch<split_scales<ScaleSplit>>({grid, kThreads}, split, stream);
    }
    return nullptr;
  }

  static CallOf<AsMultiplied<Epilogue>> as_multiplied(CallOf<Epilogue> const& given, void* workspace) {
    if constexpr (kIsOneMatrix) {
      CallOf<AsMultiplied<Epilogue>> call{given, {}};
      Operand &gate = call.arguments.b, up = gate;
      OperandStrides& strides = call.problem.b;
      auto const [step, up_row] = rows_of_parts(call.problem);
      advance(up.data, up_row * (kIsColumnMajor ? sizeof(typename Mainloop::ElementB) : strides.data.row));
      advance(up.global_scale.pointer, up_row * strides.global_scale.row);
      strides.data.row *= step, strides.global_scale.row *= step;
      if (ScaleSplit const split = split_of(given, workspace); split.part_words) {
        gate.scales = up.scales = workspace;
        advance(up.scales, split.part_words * sizeof(uint32_t));
        strides.scales.batch = strides.scales.batch ? 2 * split.part_words * sizeof(uint32_t) : 0;
      } else if constexpr (kIsBlockScaled<Mainloop>) {
        advance(up.scales, split.tiles.word(up_row, 0) * sizeof(uint32_t));
      } else if constexpr (kIsBlockwise<Mainloop>) {
        // Interleaved, the parts share their scales, and the mainloop is built for blocks of 64 rows.
        advance(up.scales, up_row / 128 * strides.scales.row);
      }
      call.up = {up, strides};
      return call;
    } else {
      return given;
    }
  }

 private:
  static constexpr bool kIsColumnMajor =
      cute::is_static_v<cute::tuple_element_t<0, cute::remove_pointer_t<typename Mainloop::StrideB>>>;
  static_assert(!(kIsInterleaved && kIsColumnMajor), "TMA cannot skip every other element");

  static RowsOfParts rows_of_parts(Problem const& problem) {
    return kIsInterleaved ? RowsOfParts{2, 1} : RowsOfParts{1, problem.n};
  }

  // It has no words if the scales can be read in place.
  static ScaleSplit split_of(Call const& call, void* workspace) {
    Problem const& problem = call.problem;
    ScaleSplit split{call,
                     {},
                     rows_of_parts(problem),
                     problem.b.scales.batch ? problem.batch : 1,
                     0,
                     static_cast<uint32_t*>(workspace)};
    if constexpr (kHasTiledScales) {
      split.tiles = ScaleTiles::of<Mainloop>(problem.k);
      if (split.rows.up_row % ScaleTiles::kRows) split.part_words = split.tiles.words(problem.n);
    }
    return split;
  }
};

}  // namespace cutjit::builder
