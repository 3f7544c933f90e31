// How one row of each format is read, eight elements at a time.
//
//   Row(operand, strides, k, batch, row)   is made by all lanes of a warp together;
//   load(octet)                            starts the loads of elements 8 * octet and on;
//   values(loaded, octet, values)          gives those elements, divided by
//   factor                                 the row's, which the product applies to its float32 sums.
#pragma once

#include "common/layouts.cuh"
#include "common/memory.cuh"
#include "common/widen.cuh"

namespace cutjit::decoding {

using Octet = float[8];

__device__ __forceinline__ char const* row_of(void const* matrices, Strides strides, int batch, int row) {
  return static_cast<char const*>(matrices) + batch * strides.batch + row * strides.row;
}

template <class Layout>
class Fp4Codes {
  static constexpr bool kIsAiter = std::is_same_v<Layout, Aiter>,
                        kIsPrepared = std::is_same_v<Layout, Prepared>;

 public:
  using Loaded = std::conditional_t<kIsPrepared, uint4, uint32_t>;
  // The e8m0 scales under which bfloat16 holds every element. Its least number is 2^-133.
  static constexpr int kLeastScale = 0, kMostScale = 252;

  __device__ __forceinline__ Fp4Codes(void const* data, Strides strides, int k, int batch, int row)
      : row_(kIsAiter ? row_of(data, {k / 2, strides.batch}, batch, row / 16 * 16) + row % 16 * 16
                      : row_of(data, strides, batch, row)) {}

  // Every layout keeps 32 elements in 16 adjacent bytes.
  __device__ __forceinline__ Loaded load(uint32_t octet) const {
    char const* const piece = row_ + size_t{octet / 4} * (kIsAiter ? 256 : 16);
    return reinterpret_cast<Loaded const*>(piece)[kIsPrepared ? 0 : octet % 4];
  }

  static __device__ __forceinline__ void values(Loaded const& loaded, uint32_t octet, Octet& values) {
    __half2 pairs[4];
    if constexpr (kIsPrepared) {
      uint32_t const words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int t = 0; t < 4; ++t) pairs[t] = unpack_one<__half2>(words[t] >> octet % 4 * 4, 0);
    } else {
      unpack(loaded, pairs);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float2 const pair = __half22float2(__hmul2(pairs[j], __float2half2_rn(0x1p14f)));
      values[kIsPrepared ? 2 * j : j] = pair.x;
      values[kIsPrepared ? 2 * j + 1 : j + 4] = pair.y;
    }
  }

 private:
  char const* row_;
};

template <class Fp8>
class Fp8Codes {
 public:
  using Loaded = uint2;
  static constexpr int kLeastScale = 3, kMostScale = 246;  // Of e4m3.

  __device__ __forceinline__ Fp8Codes(void const* data, Strides strides, int k, int batch, int row)
      : row_(row_of(data, strides, batch, row)), k_(k) {}

  __device__ __forceinline__ Loaded load(uint32_t octet) const {
    if (octet < k_ / 8) return reinterpret_cast<Loaded const*>(row_)[octet];
    uint64_t bytes = 0;
#pragma unroll 1
    for (uint32_t i = k_; i > 8 * octet; --i) bytes = bytes << 8 | uint8_t(row_[i - 1]);
    return {uint32_t(bytes), uint32_t(bytes >> 32)};
  }

  static __device__ __forceinline__ void values(Loaded const& loaded, uint32_t, Octet& values) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t const halves = widen_pair<Fp8, __half>(j < 2 ? loaded.x : loaded.y, j % 2);
      float2 const pair = __half22float2(bit_cast<__half2>(halves));
      values[2 * j] = pair.x, values[2 * j + 1] = pair.y;
    }
  }

 private:
  char const* row_;
  uint32_t k_;
};

// The elements alone.
template <class Codes>
struct PlainRow : Codes {
  float factor = 1.0f;

  __device__ __forceinline__ PlainRow(Operand const& operand, OperandStrides const& strides, int k, int batch,
                                      int row)
      : Codes(operand.data, strides.data, k, batch, row) {}
};

// A row of e4m3 elements with one float32 scale.
struct ScaledRow : PlainRow<Fp8Codes<__nv_fp8_e4m3>> {
  __device__ __forceinline__ ScaledRow(Operand const& operand, OperandStrides const& strides, int k,
                                       int batch, int row)
      : PlainRow(operand, strides, k, batch, row) {
    factor = *reinterpret_cast<float const*>(row_of(operand.scales, strides.scales, batch, row));
  }
};

// A row with a one-byte scale for every `Block` elements.
template <class Codes, int Block, class ScaleLayout>
class BlockRow {
 public:
  struct Loaded {
    typename Codes::Loaded codes;
    uint32_t scale;
  };

  __device__ __forceinline__ BlockRow(Operand const& operand, OperandStrides const& strides, int k, int batch,
                                      int row)
      : codes_(operand.data, strides.data, k, batch, row) {
    if constexpr (std::is_same_v<ScaleLayout, RowMajor>) {
      scales_ = row_of(operand.scales, strides.scales, batch, row);
    } else {
      scales_ =
          row_of(operand.scales, strides.scales, batch, 0) + swizzled_row_offset<ScaleLayout>(row, k / Block);
    }
  }

  __device__ __forceinline__ Loaded load(uint32_t octet) const {
    return {codes_.load(octet), scale(octet / (Block / 8))};
  }

 protected:
  __device__ __forceinline__ uint8_t scale(uint32_t block) const {
    if constexpr (std::is_same_v<ScaleLayout, RowMajor>) {
      return scales_[block];
    } else {
      return scales_[atom_row_bytes<ScaleLayout>(block - block % ScaleLayout::kAtomColumns) +
                     ScaleLayout::column_offset(block % ScaleLayout::kAtomColumns)];
    }
  }

  static __device__ __forceinline__ void scaled(Loaded const& loaded, uint32_t octet, float scale,
                                                Octet& values) {
    Codes::values(loaded.codes, octet, values);
#pragma unroll
    for (float& value : values) value *= scale;
  }

  Codes codes_;
  char const* scales_;
};

// e2m1 times e4m3 has six significant bits, which both 16-bit types hold. The factor is the global scale.
template <class Layout, class ScaleLayout>
struct Nvfp4Row : BlockRow<Fp4Codes<Layout>, Nvfp4::kBlock, ScaleLayout> {
  using Base = BlockRow<Fp4Codes<Layout>, Nvfp4::kBlock, ScaleLayout>;
  float factor;

  __device__ __forceinline__ Nvfp4Row(Operand const& operand, OperandStrides const& strides, int k, int batch,
                                      int row)
      : Base(operand, strides, k, batch, row),
        factor(read(operand.global_scale,
                    batch * strides.global_scale.batch + row * strides.global_scale.row)) {}

  __device__ __forceinline__ void values(typename Base::Loaded const& loaded, uint32_t octet,
                                         Octet& values) const {
    Base::scaled(loaded, octet, __low2float(ue4m3_pair(loaded.scale)), values);
  }
};

// The scales span as many octaves as bfloat16, so under the outermost an element can overflow it or lose
// bits. A row that has such a scale is shifted by the few octaves that it needs, and its factor undoes that.
// It is then exact unless it has scales beyond both ends, when the least of its elements are rounded.
template <class Codes, class ScaleLayout>
class MxRow : public BlockRow<Codes, 32, ScaleLayout> {
  using Base = BlockRow<Codes, 32, ScaleLayout>;
  static constexpr int kNan = 255, kBias = 127;

 public:
  float factor;

  __device__ __forceinline__ MxRow(Operand const& operand, OperandStrides const& strides, int k, int batch,
                                   int row)
      : Base(operand, strides, k, batch, row) {
    int needed = 0, room = Codes::kMostScale;
#pragma unroll 4
    for (int block = threadIdx.x % 32; block < k / 32; block += 32) {
      int const scale = this->scale(block);
      if (scale != kNan) room = min(room, Codes::kMostScale - scale);
      // A block of zeros has the least scale, and needs nothing.
      if (scale < Codes::kLeastScale && !is_zero(block)) needed = max(needed, Codes::kLeastScale - scale);
    }
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      needed = max(needed, __shfl_xor_sync(~0u, needed, step));
      room = min(room, __shfl_xor_sync(~0u, room, step));
    }
    multiplier_ = power(kBias + min(needed, room));
    factor = power(kBias - min(needed, room));
  }

  __device__ __forceinline__ void values(typename Base::Loaded const& loaded, uint32_t octet,
                                         Octet& values) const {
    Base::scaled(loaded, octet, power(loaded.scale) * multiplier_, values);
  }

 private:
  // A code is a float's exponent field, but 0 means the subnormal 2^-127, and 255 means NaN.
  static __device__ __forceinline__ float power(uint32_t code) {
    return __uint_as_float(code << 23 | (code == 0 || code == kNan) << 22);
  }

  __device__ __forceinline__ bool is_zero(int block) const {
    bool is_zero = true;
#pragma unroll 1
    for (int octet = 4 * block; octet < 4 * block + 4; ++octet) {
      Octet values;
      Codes::values(this->codes_.load(octet), octet, values);
#pragma unroll
      for (float value : values) is_zero &= value == 0;
    }
    return is_zero;
  }

  float multiplier_;
};

}  // namespace cutjit::decoding
