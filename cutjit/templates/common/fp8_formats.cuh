// The formats of e4m3 elements under float32 scales. The last block of a row or a column may be short.
#pragma once

namespace cutjit {

template <int BlockRows, int Block>
struct FloatScaled {
  static constexpr int kBlockRows = BlockRows, kBlock = Block;
  static constexpr bool kIsRowwise = Block == 0;
};

using Fp8Rowwise = FloatScaled<1, 0>;
using Fp8By1x128 = FloatScaled<1, 128>;
using Fp8By128x128 = FloatScaled<128, 128>;

template <class Format>
constexpr bool kIsFloatScaled = false;
template <int BlockRows, int Block>
constexpr bool kIsFloatScaled<FloatScaled<BlockRows, Block>> = true;

}  // namespace cutjit
