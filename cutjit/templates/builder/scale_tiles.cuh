// Block scales for some of a matrix's rows: a group's, or the gate's or up's. The tensor cores want them in
// whole tiles, and the rows begin anywhere.
#pragma once

#include <cute/config.hpp>

#include "common/launch.cuh"

namespace cutjit::builder {

// The 128x4 layout keeps the scales of 128 rows and 4 blocks together.
struct ScaleTiles {
  static constexpr int kRows = 128;
  static constexpr int kWordsPerTile = kRows;  // A word is one row's four scales.

  int64_t across;

  template <class Mainloop>
  CUTE_HOST_DEVICE static ScaleTiles of(int64_t k) {
    return ScaleTiles{ceil_div<int64_t>(k, 4 * Mainloop::Sm1xxBlkScaledConfig::SFVecSize)};
  }

  CUTE_HOST_DEVICE int64_t words(int64_t rows) const {
    return ceil_div<int64_t>(rows, kRows) * across * kWordsPerTile;
  }

  CUTE_HOST_DEVICE int64_t word(int64_t row, int64_t tile) const {
    return (row / kRows * across + tile) * kWordsPerTile + row % 32 * 4 + row % kRows / 32;
  }

  // Where a group's own tiles begin. Each group may end in a partial tile, so each is given one to spare.
  CUTE_HOST_DEVICE int64_t first_word(int64_t first_row, int64_t group) const {
    return word((first_row / kRows + group) * kRows, 0);
  }
};

// Copies the scales of `rows` rows, `step` apart from row `first` on, into tiles of their own, padded with
// zeros. The threads along the grid's x share the work.
CUTE_DEVICE void retile_scales(ScaleTiles tiles, uint32_t const* from, int64_t first, int64_t rows,
                               uint32_t* to, int64_t step = 1) {
  constexpr int kRows = ScaleTiles::kRows;
  int64_t const words = tiles.words(rows);
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    int64_t const tile = i / kRows % tiles.across, row = i / kRows / tiles.across * kRows + i % kRows;
    to[tiles.word(row, tile)] = row < rows ? from[tiles.word(first + step * row, tile)] : 0;
  }
}

}  // namespace cutjit::builder
