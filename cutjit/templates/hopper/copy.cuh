// Copies boxes of bytes from global to shared memory: by TMA where the matrix is aligned for it, otherwise
// by cp.async from all the loader's threads.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/tensor_map.cuh"
#include "hopper/pipeline.cuh"

namespace cutjit::hopper {

// One batch of a matrix of bytes in global memory.
struct ByteMatrix {
  char const* base;
  int64_t row_stride;
  int rows;
  int row_bytes;
};

// The part of a ByteMatrix that one K tile needs, as it lies in shared memory. A swizzled box has rows of
// exactly the swizzle's span.
template <int Rows, int RowBytes, bool Swizzled = false>
struct Box {
  static constexpr int kRows = Rows, kRowBytes = RowBytes, kBytes = Rows * RowBytes;
  static constexpr bool kSwizzled = Swizzled;
  // A TMA box spans at most 256 elements.
  static constexpr int kElementBytes = RowBytes > 256 ? 4 : 1;
  static_assert(Rows <= 256 && (!Swizzled || RowBytes == 64 || RowBytes == 128));

  // TMA's swizzles XOR the index of a 16-byte chunk with that of its 128-byte line.
  static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t byte) {
    uint32_t const plain = row * RowBytes + byte;
    return Swizzled ? plain ^ (plain / 128 * 16 % RowBytes) : plain;
  }
};

// How a matrix reaches shared memory. It is kept apart from the tensor map, to which it belongs, so that all
// that a kernel reads of its parameters lies in few cache lines.
struct Route {
  bool by_tma;
  bool batched;  // False where all batches share one matrix.
  // No more than the matrix has: TMA takes several times as long to fill a row with zeros as to copy one.
  uint16_t box_rows;
};

// Encodes `map` if TMA can address the matrix.
template <class Box>
Error plan_route(Route& route, CUtensorMap& map, ByteMatrix const& matrix, int64_t batch_stride,
                 int64_t batches, int box_rows = Box::kRows) {
  route.batched = batches > 1 && batch_stride != 0;
  uint64_t const row_stride = matrix.rows > 1 ? matrix.row_stride : ceil_div(matrix.row_bytes, 16) * 16;
  uint64_t const strides[] = {row_stride, route.batched ? uint64_t(batch_stride) : row_stride};
  route.by_tma = matrix.rows > 0 && matrix.row_bytes > 0 && row_stride >= uint64_t(matrix.row_bytes) &&
                 (uintptr_t(matrix.base) | strides[0] | strides[1]) % 16 == 0;
  if (!route.by_tma) return nullptr;
  route.box_rows = std::min(box_rows, matrix.rows);

  uint64_t const extents[] = {uint64_t(matrix.row_bytes / Box::kElementBytes), uint64_t(matrix.rows),
                              uint64_t(route.batched ? batches : 1)};
  uint32_t const box[] = {Box::kRowBytes / Box::kElementBytes, route.box_rows, 1}, steps[] = {1, 1, 1};
  auto const type = Box::kElementBytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  auto const swizzle = !Box::kSwizzled        ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : Box::kRowBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                              : CU_TENSOR_MAP_SWIZZLE_128B;
  return encode_tensor_map(&map, type, 3, const_cast<char*>(matrix.base), extents, strides, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// Where the boxes of successive K tiles start in a row: `step` apart, rounded down to a power of two.
struct Stepping {
  int first, step, alignment;

  __device__ __forceinline__ int at(int k_tile) const { return (first + k_tile * step) & -alignment; }
};

// One box of every K tile of a tile, as TMA copies it. Its type is erased, so that a warp can pick one at run
// time and then issue it with a few instructions for each K tile.
struct TmaBox {
  CUtensorMap const* map;
  int bytes;  // 0 if the box does not go by TMA.
  int smem_offset;
  Stepping column;
  int row, batch;

  template <class Box>
  static __device__ __forceinline__ TmaBox of(CUtensorMap const& map, Route route, int smem_offset,
                                              Stepping byte, int row, int batch) {
    constexpr int kSize = Box::kElementBytes, kStartAlignment = 16;
    Stepping const column{byte.first / kSize, byte.step / kSize,
                          max(byte.alignment, kStartAlignment) / kSize};
    return {&map,        route.by_tma ? route.box_rows * Box::kRowBytes : 0,
            smem_offset, column,
            row,         route.batched ? batch : 0};
  }

  __device__ __forceinline__ void load(uint8_t* stage, TransactionBarrier& barrier, int k_tile,
                                       cute::TMA::CacheHintSm90 hint) const {
    cute::SM90_TMA_LOAD_3D::copy(map, reinterpret_cast<uint64_t*>(&barrier), uint64_t(hint),
                                 stage + smem_offset, column.at(k_tile), row, batch);
  }

  __device__ __forceinline__ void prefetch_to_l2(int k_tile) const {
    cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, column.at(k_tile), row, batch);
  }

  // Needed before the use of a map in global memory, whose address may have held another.
  __device__ __forceinline__ void acquire_map() const {
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
  }
};

// Copies the first `valid` of `Bytes` bytes, and zeroes the rest.
template <int Bytes>
__device__ __forceinline__ void copy_async(uint8_t* smem, char const* source, int valid) {
  uint32_t const target = cute::cast_smem_ptr_to_uint(smem);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(Bytes), "r"(valid)
                 : "memory");
  }
}

// Copies a box in pieces of `Granule` bytes, to which the matrix is aligned. Bytes past the end of a row are
// zeroed. Rows past the end of the matrix are left as they are, since their results are never stored.
template <class Box, int Granule>
__device__ __forceinline__ void copy_box(uint8_t* smem, ByteMatrix const& matrix, int row, int byte,
                                         int thread) {
  constexpr int kPerRow = Box::kRowBytes / Granule, kRowsPerPass = kWarpgroupThreads / kPerRow;
  static_assert(kWarpgroupThreads % kPerRow == 0);
  int const column = thread % kPerRow * Granule;
  int const valid = min(max(matrix.row_bytes - byte - column, 0), Granule);
  int const rows = min(Box::kRows, matrix.rows - row);
  int r = thread / kPerRow;
  char const* source = matrix.base + (row + r) * matrix.row_stride + (valid ? byte + column : 0);
#pragma unroll 2
  for (; r < rows; r += kRowsPerPass, source += kRowsPerPass * matrix.row_stride) {
    copy_async<Granule>(smem + Box::offset(r, column), source, valid);
  }
}

// Copies `Bytes` bytes of each row of a matrix that has no alignment at all, as the aligned words that
// cover them. In shared memory a row thus starts as far into its first word as it does in global memory.
template <class Box, int Bytes>
__device__ __forceinline__ void copy_covering_words(uint8_t* smem, ByteMatrix const& matrix, int row,
                                                    int byte, int thread) {
  constexpr int kPerRow = Bytes / 2, kRowsPerPass = kWarpgroupThreads / kPerRow;
  static_assert(Bytes == 4 || Bytes == 8);
  int const column = thread % kPerRow * 4;
  int r = thread / kPerRow;
  char const* source = matrix.base + (row + r) * matrix.row_stride + byte;
  int const lead = uintptr_t(source) % 4;  // The same in every pass, which advances by a multiple of 4 rows.
  int const remaining = matrix.row_bytes - byte + lead - column;
  if (remaining <= 0 || column >= Bytes + lead) return;
  // A word that overhangs its row may, in the last rows, overhang the matrix too.
  int const rows = min(Box::kRows, matrix.rows - row);
  int const safe_rows = remaining >= 4 ? rows : matrix.row_stride > 0 ? min(rows, matrix.rows - row - 3) : 0;
  int64_t const pass_stride = kRowsPerPass * matrix.row_stride;
#pragma unroll 1
  for (source += column - lead; r < safe_rows; r += kRowsPerPass, source += pass_stride) {
    copy_async<4>(smem + Box::offset(r, column), source, 4);
  }
#pragma unroll 1
  for (; r < rows; r += kRowsPerPass, source += pass_stride) {
#pragma unroll 1
    for (int i = 0; i < remaining; ++i) smem[Box::offset(r, column) + i] = source[i];
    __threadfence_block();
  }
}

}  // namespace cutjit::hopper
