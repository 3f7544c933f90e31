// Reads a lane's 32 elements of one row of A straight from global memory, for the prepass.
//
// A fetch is made, and prefetches, before the wait for the previous grid, so that after the wait nothing but
// the loads stands between the prepass and its data. `load` gives what TokenReader's `read` would, with zeros
// past K.
#pragma once

#include "hopper_fp4/expansion.cuh"

namespace cutjit::hopper {

template <class T>
__device__ __forceinline__ T const* row_of(void const* base, Strides strides, int batch, int row) {
  return advance_bytes(static_cast<T const*>(base), batch * strides.batch + row * strides.row);
}

template <class Traits, class Tokens = typename Traits::Tokens>
class TokenFetch {
 public:
  __device__ __forceinline__ TokenFetch(Source const& source, int row, int element)
      : words_(row_of<uint4>(source.operand.data, source.strides.data, source.batch, row) + element / 8),
        remaining_(source.k - element) {
    if (remaining_ > 0) prefetch_to_l2(words_);
  }

  __device__ __forceinline__ auto load() const {
    typename TokenReader<Traits>::Pass pass;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) pass.words[i] = i / 2 * 16 < remaining_ ? words_[i] : uint4{};
    return pass;
  }

 private:
  uint4 const* words_;
  int remaining_;
};

template <class Traits, class Layout>
class TokenFetch<Traits, PackedTokens<Layout>> {
  static constexpr int kBlock = Traits::Format::kBlock;

 public:
  __device__ __forceinline__ TokenFetch(Source const& source, int row, int element)
      : halves_(row_of<uint2>(source.operand.data, source.strides.data, source.batch, row) + element / 16),
        scales_(row_of<uint8_t>(source.operand.scales, source.strides.scales, source.batch, 0) +
                scale_offset(source, row, element / kBlock)),
        remaining_(source.k - element) {
    if (remaining_ > 0) prefetch_to_l2(halves_), prefetch_to_l2(scales_);
  }

  // In halves, as rows of an odd number of NVFP4 blocks are aligned to 8 bytes only.
  __device__ __forceinline__ typename TokenReader<Traits>::Pass load() const {
    bool const has_first = remaining_ > 0, has_second = remaining_ > 16;
    uint2 const first = has_first ? halves_[0] : uint2{}, second = has_second ? halves_[1] : uint2{};
    uint32_t const low = has_first ? scales_[0] : 0;
    uint32_t const high = has_second && kBlock == 16 ? scales_[next_scale()] : 0;
    return {{first.x, first.y, second.x, second.y}, low | high << 8};
  }

 private:
  static __device__ __forceinline__ int64_t scale_offset(Source const& source, uint32_t row,
                                                         uint32_t column) {
    if constexpr (std::is_same_v<Layout, RowMajor>) {
      return row * source.strides.scales.row + column;
    } else {
      return swizzled_row_offset<Layout>(row, source.k / kBlock) + Layout::column_offset(column);
    }
  }

  // From the scale of an even column to that of the next.
  static __device__ constexpr int next_scale() {
    if constexpr (std::is_same_v<Layout, RowMajor>) {
      return 1;
    } else {
      return Layout::column_offset(1);
    }
  }

  uint2 const* halves_;
  uint8_t const* scales_;
  int remaining_;
};

}  // namespace cutjit::hopper
