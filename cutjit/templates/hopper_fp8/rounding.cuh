// Rounds FP4 weights to e4m3 by table, with the bits of `from_fp4` in tensors/fp8_torch.py.
//
// In each row of a K tile, let 2^p be the power of two at or below the largest scale. The unit is 2^p / 32,
// and an element becomes e4m3(code * scale / unit). For one scale that is a table of eight magnitudes, in
// which prmt looks up four codes at a time. The tables of all scales are in shared memory.
#pragma once

#include "common/decode.cuh"

namespace cutjit::hopper {

// A scale is then at most 60 units, and six times that is within e4m3's range.
constexpr float kUnitsInLargestScale = 32.0f;

// Unlike __byte_perm, it spends no instruction on clearing the top bits of the selector's nibbles.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The e4m3 codes of a word's eight e2m1 codes. An odd code's sign is its byte's top bit, and an even one's is
// there once the word has moved up by a nibble.
__device__ __forceinline__ uint2 look_up(uint32_t word, uint2 table) {
  constexpr uint32_t kSigns = 0x80808080;
  uint32_t const magnitudes = word & 0x77777777, raised = word << 4;
  return {
      select_bits(kSigns, permute_bytes(raised, word, 0x5140), permute_bytes(table.x, table.y, magnitudes)),
      select_bits(kSigns, permute_bytes(raised, word, 0x7362),
                  permute_bytes(table.x, table.y, magnitudes >> 16))};
}

// For a lane's two rows, which ride in the halves of each word.
template <int Blocks>
struct RowScales {
  uint32_t table_offsets[Blocks];  // In bytes.
  float powers[2];                 // 2^p.
};

// Each format gives its tables' scales in units, and finds `RowScales` from the scale codes of a lane's rows.
// A quad has the scales of a K tile between its lanes.
template <class Format>
struct ScaleRanks;

// Table i is for a scale that is i octaves below the largest. The last is all zeros.
template <>
struct ScaleRanks<Mxfp4> {
  static constexpr int kTables = 32;

  static __device__ __forceinline__ float units(int table) {
    return kUnitsInLargestScale * __uint_as_float((127 - table) << 23);
  }

  static __device__ __forceinline__ RowScales<1> of(uint32_t first_row, uint32_t second_row) {
    constexpr uint32_t kBoth = 0x10001;
    uint32_t const codes = first_row | second_row << 16;
    // Code 0 is no normal float, and takes the unit of code 1 without loss.
    uint32_t largest = __vmaxu2(codes, kBoth);
#pragma unroll
    for (int lane = 1; lane < 4; lane *= 2) largest = __vmaxu2(largest, __shfl_xor_sync(~0u, largest, lane));
    // The code of NaN reads as infinity, which times zero is NaN again.
    auto const value = [](uint32_t bits) {
      return __fmaf_rn(__uint_as_float(bits), 0.0f, __uint_as_float(bits));
    };
    return {{__vminu2(largest - codes, (kTables - 1) * kBoth) * uint32_t{sizeof(uint2)}},
            {value(largest << 23), value(largest >> 16 << 23)}};
  }
};

// A scale in units is a half with three bits of mantissa, and its table is numbered by those and its
// exponent. That goes for zero and NaN too.
template <>
struct ScaleRanks<Nvfp4> {
  static constexpr int kTables = 256, kDroppedBits = 7;

  static __device__ __forceinline__ float units(int table) {
    return __half2float(__ushort_as_half(table << kDroppedBits));
  }

  static __device__ __forceinline__ RowScales<2> of(uint32_t first_row, uint32_t second_row) {
    constexpr uint32_t kBoth = 0x10001, kExponents = 0x7C00 * kBoth, kLeastScale = 0x1800 * kBoth;
    uint32_t const codes = permute_bytes(first_row, second_row, 0x5140) & 0x7F7F7F7F;
    __half2 const scales[] = {__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3),
                              __nv_cvt_fp8x2_to_halfraw2(codes >> 16, __NV_E4M3)};
    __half2 largest = __hmax2(__hmax2(scales[0], scales[1]), bit_cast<__half2>(kLeastScale));
#pragma unroll
    for (int lane = 1; lane < 4; lane *= 2) largest = __hmax2(largest, __shfl_xor_sync(~0u, largest, lane));
    uint32_t const power = bit_cast<uint32_t>(largest) & kExponents;
    // 32 / 2^p: the biased exponents of the two add up to 5 + 2 * 15.
    __half2 const per_unit = bit_cast<__half2>((35 << 10) * kBoth - power);
    auto const offsets = [&](__half2 scale) {
      return bit_cast<uint32_t>(__hmul2(scale, per_unit)) >> (kDroppedBits - 3) & (kTables - 1) * 8 * kBoth;
    };
    float2 const powers = __half22float2(bit_cast<__half2>(power));
    return {{offsets(scales[0]), offsets(scales[1])}, {powers.x, powers.y}};
  }
};

template <class Format>
class E4m3Tables {
  using Ranks = ScaleRanks<Format>;

 public:
  // By all threads, of which a block has at least as many as there are tables.
  __device__ __forceinline__ void fill() {
    if (threadIdx.x >= Ranks::kTables) return;
    float const units = Ranks::units(threadIdx.x);
    auto const pair = [=](float low, float high) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({low * units, high * units}, __NV_SATFINITE, __NV_E4M3);
    };
    tables_[threadIdx.x] = {pair(0.0f, 0.5f) | pair(1.0f, 1.5f) << 16, pair(2.0f, 3.0f) | pair(4.0f, 6.0f)
                                                                                              << 16};
  }

  __device__ __forceinline__ uint2 at(uint32_t offset) const {
    return *reinterpret_cast<uint2 const*>(reinterpret_cast<char const*>(tables_) + offset);
  }

 private:
  uint2 tables_[Ranks::kTables];
};

}  // namespace cutjit::hopper
