// How operands are stored: for each layout, which box of bytes a K tile needs and where a lane finds its
// part.
//
// Lanes work in quads, as wgmma's register operand has them. Of a row's 128 elements in a K tile, lane t of a
// quad takes four words of eight: elements 32t to 32t + 31, or, for prepared data, word t of every 32.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <numeric>

#include "common/decode.cuh"
#include "common/layouts.cuh"
#include "hopper/copy.cuh"

namespace cutjit::hopper {

constexpr int kTileK = 128;
constexpr int kLaneWords = 4;

// A stream is an operand's data or its scales. Each has:
//
//   Box, kParts      what a K tile takes: kParts boxes, one after the other in shared memory;
//   matrix(...)      the operand as a ByteMatrix;
//   box_row(row)     the row of that matrix at which a tile's boxes start;
//   box_bytes(part)  the bytes at which they do;
//   copy(...)        its way without TMA.

template <class Box_, int RowsPerBoxRow = 1, int Parts = 1>
struct DenseStream {
  using Box = Box_;
  static constexpr int kParts = Parts, kBytes = Parts * Box::kBytes;

  static __device__ __forceinline__ int box_row(int row) { return row / RowsPerBoxRow; }
  static __device__ __forceinline__ Stepping box_bytes(int part) {
    return {part * Box::kRowBytes, Parts * Box::kRowBytes, 1};
  }

  static __device__ __forceinline__ void copy(uint8_t* smem, ByteMatrix const& matrix, int row, int byte,
                                              int thread) {
    copy_box<Box, 16>(smem, matrix, row, byte, thread);
  }
};

template <class Layout, int Rows>
struct PackedData;

template <int Rows, bool Swizzled>
struct PackedRows : DenseStream<Box<Rows, kTileK / 2, Swizzled>> {
  static __host__ __device__ ByteMatrix matrix(char const* base, int64_t row_stride, int rows, int k) {
    return {base, row_stride, rows, k / 2};
  }
};

template <int Rows>
struct PackedData<RowMajor, Rows> : PackedRows<Rows, false> {
  using Box = typename PackedRows<Rows, false>::Box;

  // Rows of an odd number of NVFP4 blocks are aligned to 8 bytes only.
  static __device__ __forceinline__ void copy(uint8_t* smem, ByteMatrix const& matrix, int row, int byte,
                                              int thread) {
    if ((uintptr_t(matrix.base) | matrix.row_stride | matrix.row_bytes) % 16 == 0) {
      copy_box<Box, 16>(smem, matrix, row, byte, thread);
    } else {
      copy_box<Box, 8>(smem, matrix, row, byte, thread);
    }
  }
  static __device__ __forceinline__ uint32_t lane_offset(int row, int t) { return Box::offset(row, 16 * t); }
};

// Read by ldmatrix, which gives lane t word t of each 16 bytes.
template <int Rows>
struct PackedData<Prepared, Rows> : PackedRows<Rows, true> {
  static __device__ __forceinline__ uint32_t lane_offset(int row, int word) {
    return PackedRows<Rows, true>::Box::offset(row, 16 * word);
  }
};

// Sixteen rows are interleaved in pieces of 16 bytes, and make one row of the box.
template <int Rows>
struct PackedData<Aiter, Rows> : DenseStream<Box<Rows / 16, 16 * kTileK / 2>, 16> {
  static __host__ __device__ ByteMatrix matrix(char const* base, int64_t, int rows, int k) {
    return {base, 8 * int64_t(k), rows / 16, 8 * k};
  }
  static __device__ __forceinline__ uint32_t lane_offset(int row, int t) {
    return row / 16 * 1024 + t * 256 + row % 16 * 16;
  }
};

// Two boxes of 64 elements: the K-major layout with the 128-byte swizzle that wgmma reads.
template <int Rows>
struct WideData : DenseStream<Box<Rows, 128, true>, 1, 2> {
  using Box = hopper::Box<Rows, 128, true>;

  static __host__ __device__ ByteMatrix matrix(char const* base, int64_t row_stride, int rows, int k) {
    return {base, row_stride, rows, 2 * k};
  }
  // Of a row's sixteen chunks of eight elements.
  static __device__ __forceinline__ uint32_t chunk_offset(int row, int chunk) {
    return chunk / 8 * Box::kBytes + Box::offset(row, chunk % 8 * 16);
  }
};

// Scales also have a `Finder`, made once for a tile of the output. A scale lies at the sum of its `row` and
// `column` offsets, both counted from the tile's start.
//
// Tiles start at multiples of RowStep rows, and so may straddle atoms.
template <class Layout, int Block, int Rows, int RowStep>
struct BlockScales {
  static constexpr int kColumns = kTileK / Block, kRun = Layout::kRun, kParts = 1;
  static constexpr int kBoxColumns = kColumns > Layout::kAtomColumns ? kColumns : Layout::kAtomColumns;
  static constexpr int kLead = Layout::kAtomRows - std::gcd(RowStep, Layout::kAtomRows);
  using Box = hopper::Box<ceil_div(Rows + kLead, Layout::kAtomRows), kBoxColumns * Layout::kAtomRows>;
  static constexpr int kBytes = Box::kBytes;

  static __host__ __device__ ByteMatrix matrix(char const* base, int64_t, int rows, int k) {
    int const row_bytes = atom_row_bytes<Layout>(k / Block);
    return {base, row_bytes, (rows - 1) / Layout::kAtomRows + 1, row_bytes};
  }
  static __device__ __forceinline__ int box_row(int row) { return row / Layout::kAtomRows; }
  static __device__ __forceinline__ Stepping box_bytes(int) {
    return {0, kColumns * Layout::kAtomRows, Box::kRowBytes};
  }
  static __device__ __forceinline__ void copy(uint8_t* smem, ByteMatrix const& matrix, int row, int byte,
                                              int thread) {
    copy_box<Box, 16>(smem, matrix, row, byte, thread);
  }

  struct Finder {
    uint32_t lead;

    __device__ __forceinline__ Finder(ByteMatrix const&, int first_row, bool)
        : lead(kLead ? first_row % Layout::kAtomRows : 0) {}
    __device__ __forceinline__ uint32_t row(uint32_t row) const {
      return (lead + row) / Layout::kAtomRows * Box::kRowBytes +
             Layout::row_offset((lead + row) % Layout::kAtomRows);
    }
    __device__ __forceinline__ uint32_t column(uint32_t k_tile, uint32_t column) const {
      return Layout::column_offset(k_tile * kColumns % kBoxColumns + column);
    }
  };
};

// TMA brings the aligned 16 bytes that hold a K tile's scales. Rows that it cannot address, such as those of
// K = 2880, arrive as the words that cover them.
template <int Block, int Rows, int RowStep>
struct BlockScales<RowMajor, Block, Rows, RowStep> {
  static constexpr int kColumns = kTileK / Block, kRun = 1, kParts = 1;
  using Box = hopper::Box<Rows, 16>;
  static constexpr int kBytes = Box::kBytes;

  static __host__ __device__ ByteMatrix matrix(char const* base, int64_t row_stride, int rows, int k) {
    return {base, row_stride, rows, k / Block};
  }
  static __device__ __forceinline__ int box_row(int row) { return row; }
  static __device__ __forceinline__ Stepping box_bytes(int) { return {0, kColumns, 1}; }
  static __device__ __forceinline__ void copy(uint8_t* smem, ByteMatrix const& matrix, int row, int byte,
                                              int thread) {
    copy_covering_words<Box, kColumns>(smem, matrix, row, byte, thread);
  }

  struct Finder {
    uint32_t first_address, row_stride, window_mask;

    __device__ __forceinline__ Finder(ByteMatrix const& matrix, int first_row, bool by_tma)
        : first_address(by_tma ? 0 : uintptr_t(matrix.base + first_row * matrix.row_stride)),
          row_stride(by_tma ? 0 : matrix.row_stride),
          window_mask(by_tma ? 15 : 0) {}
    __device__ __forceinline__ uint32_t row(uint32_t row) const {
      return row * Box::kRowBytes + (first_address + row % 4 * row_stride) % 4;
    }
    __device__ __forceinline__ uint32_t column(uint32_t k_tile, uint32_t column) const {
      return (k_tile * kColumns & window_mask) + column;
    }
  };
};

// For operands without block scales.
struct NoScales {
  static constexpr int kParts = 0, kBytes = 0;
};

// Reads one scale code, or the two from an even column on, into the low bytes of a word.
template <class Scales, int Count>
__device__ __forceinline__ uint32_t read_scales(uint8_t const* row, typename Scales::Finder const& finder,
                                                int k_tile, int column) {
  static_assert(Count == 1 || Count == 2);
  uint8_t const* const first = row + finder.column(k_tile, column);
  if constexpr (Count == 1) return *first;
  if constexpr (Scales::kRun >= 2) return *reinterpret_cast<uint16_t const*>(first);
  return first[0] | first[finder.column(0, 1)] << 8;
}

// Keeps the first `valid` codes of a word. Past K the data is zero, but a scale may be NaN.
__device__ __forceinline__ uint32_t valid_scales_mask(int valid) {
  return __funnelshift_lc(~0u, 0, 8 * max(valid, 0));
}

}  // namespace cutjit::hopper
