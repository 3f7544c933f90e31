// The iterator through which CUTLASS's mainloop reads an operand.
//
// Unlike CUTLASS's own, it takes any rows in any order. It walks K backwards, so that only the first tile can
// be ragged, and the mainloop needs a single predicate.
#pragma once

#include <cutlass/array.h>
#include <cutlass/matrix_coord.h>
#include <cutlass/transform/pitch_linear_thread_map.h>

#include "common/memory.cuh"

namespace cutjit::sm80_dense {

template <class Element_, int Rows, int TileK, int Threads>
class RowIterator {
 public:
  using Element = Element_;
  static constexpr int kAccessElements = 16 / sizeof(Element), kAccessesPerVector = 1;
  static constexpr int kRowLanes = TileK / kAccessElements;
  using AccessType = cutlass::AlignedArray<Element, kAccessElements>;
  using ThreadMap =
      cutlass::transform::PitchLinearWarpRakedThreadMap<cutlass::PitchLinearShape<TileK, Rows>, Threads,
                                                        cutlass::PitchLinearShape<kRowLanes, 32 / kRowLanes>,
                                                        kAccessElements>;
  static constexpr int kAccesses = ThreadMap::Iterations::kCount;
  static_assert(ThreadMap::Iterations::kContiguous == 1);

  // The first of the tile's rows that this thread reads. The others lie an even number further on.
  static __device__ __forceinline__ int first_place() {
    return ThreadMap::initial_offset(threadIdx.x).strided();
  }

  // `row_at(place)` is the matrix's row at a place in the tile.
  template <class RowAt>
  __device__ __forceinline__ RowIterator(void const* data, Strides strides, int batch, int k, int k_tile,
                                         RowAt row_at)
      : row_bytes_(strides.row) {
    int const column = k_tile * TileK + ThreadMap::initial_offset(threadIdx.x).contiguous();
    column_ = advance_bytes(static_cast<Element const*>(data), batch * strides.batch) + column;
    elements_left_ = k - column;
    is_inside_ = elements_left_ >= kAccessElements;
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) rows_[i] = row_at(first_place() + i * ThreadMap::Delta::kStrided);
  }

  // CUTLASS copies 16 bytes or none. This copies those of the first tile's accesses in which K ends.
  template <class SmemIterator>
  __device__ __forceinline__ void copy_ends(SmemIterator target) const {
    if (elements_left_ <= 0 || elements_left_ >= kAccessElements) return;
#pragma unroll
    for (int i = 0; i < kAccesses; ++i, ++target) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :
                   : "r"(uint32_t(__cvta_generic_to_shared(target.get()))), "l"(at(i)),
                     "r"(elements_left_ * int(sizeof(Element))));
    }
  }

  // The rest is CUTLASS's concept of a masked tile iterator, as far as its mainloop uses it.
  __device__ __forceinline__ AccessType const* get() const { return at(index_); }
  __device__ __forceinline__ bool valid() const { return is_inside_ && !is_cleared_; }
  __device__ __forceinline__ void clear_mask(bool clears) { is_cleared_ |= clears; }
  __device__ __forceinline__ void set_iteration_index(int index) { index_ = index; }
  __device__ __forceinline__ void operator++() { ++index_; }
  __device__ __forceinline__ void add_tile_offset(cutlass::MatrixCoord) {
    column_ -= TileK;
    is_inside_ = true;
  }

 private:
  __device__ __forceinline__ AccessType const* at(int index) const {
    AccessType const* address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(rows_[index]), "r"(row_bytes_), "l"(column_));
    return address;
  }

  Element const* column_;
  uint32_t rows_[kAccesses], row_bytes_;
  int elements_left_, index_ = 0;
  bool is_inside_, is_cleared_ = false;
};

}  // namespace cutjit::sm80_dense
