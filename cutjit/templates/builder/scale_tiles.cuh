// Block scales for groups that are cut from one matrix. The tensor cores want each group's scales to begin
// at a tile, and a group begins at any row.
#pragma once

#include <cute/config.hpp>

#include "common/launch.cuh"

namespace cutjit::builder {

// The 128x4 layout keeps the scales of 128 rows and 4 blocks together.
struct ScaleTiles {
  static constexpr int kRows = 128;
  static constexpr int kWordsPerTile = kRows;  // A word is one row's four scales.

  int64_t across;

  CUTE_HOST_DEVICE int64_t word(int64_t row, int64_t tile) const {
    return (row / kRows * across + tile) * kWordsPerTile + row % 32 * 4 + row % kRows / 32;
  }

  // Where a group's own tiles begin. Each group may end in a partial tile, so each is given one to spare.
  CUTE_HOST_DEVICE int64_t first_word(int64_t first_row, int64_t group) const {
    return word((first_row / kRows + group) * kRows, 0);
  }
};

// Copies the scales of `rows` rows, from row `first` on, into tiles of their own, padded with zeros. The
// threads along the grid's x share the work.
CUTE_DEVICE void retile_scales(ScaleTiles tiles, uint32_t const* from, int64_t first, int64_t rows,
                               uint32_t* to) {
  constexpr int kRows = ScaleTiles::kRows;
  int64_t const words = ceil_div<int64_t>(rows, kRows) * kRows * tiles.across;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    int64_t const tile = i / kRows % tiles.across, row = i / kRows / tiles.across * kRows + i % kRows;
    to[tiles.word(row, tile)] = row < rows ? from[tiles.word(first + row, tile)] : 0;
  }
}

}  // namespace cutjit::builder
