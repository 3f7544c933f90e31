// fp8 operands in a stage, and the copying of their float32 scales.
#pragma once

#include "common/fp8_formats.cuh"
#include "hopper/traits.cuh"

namespace cutjit::hopper {

// The K-major layout with the 128-byte swizzle, which both wgmma and ldmatrix read without bank conflicts.
template <int Rows>
struct Fp8Data : DenseStream<Box<Rows, kTileK, true>> {
  static __host__ __device__ ByteMatrix matrix(char const* base, int64_t row_stride, int rows, int k) {
    return {base, row_stride, rows, k};
  }
};

// One for each row, whatever the format. TMA cannot gather a column of floats, so they have no box.
template <int Rows>
struct FloatScales {
  static constexpr int kParts = 0, kBytes = ceil_div(Rows, 16) * 16 * sizeof(float);
};

// Lane t has tokens 2t and 2t + 1 of every eight. Its four of every sixteen lie together, to be read at once.
__device__ __forceinline__ int place_of_token_scale(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
}

// A loader thread's share of a tile's scales. The warps that load an operand's data copy its scales, since
// those of the weights may start before the tokens are written.
template <class Traits>
class ScaleCopy {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using TokenFormat = typename Traits::TokenFormat;
  using Format = typename Traits::Format;
  static constexpr int kThreads = kWarpgroupThreads / 2, kSets = Traits::kWeightSets;

 public:
  __device__ __forceinline__ ScaleCopy(typename Traits::Params const& params, Tile const& tile,
                                       bool of_weights)
      : last_k_tile_(tile.k_end - 1), of_weights_(of_weights) {
    if (!of_weights) {
      columns_[0] = Column::of(params.a(tile), tile.row_end);
    } else if constexpr (kIsFloatScaled<Format>) {
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        columns_[set] = Column::of(params.b(tile, set), params.b(tile, set).rows);
    }
  }

  __device__ __forceinline__ void copy(typename Traits::Stage& stage, int k_tile) const {
    if (!of_weights_) {
      if (TokenFormat::kIsRowwise && k_tile != last_k_tile_) return;
      columns_[0].template copy<TokenFormat, Traits::kTileM>(
          stage.a + A::kScalesOffset + place_of_token_scale(thread()) * sizeof(float), k_tile);
    } else if constexpr (kIsFloatScaled<Format>) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        columns_[set].template copy<Format, Traits::kSetRows>(
            stage.b + set * B::kBytes + B::kScalesOffset + thread() * sizeof(float), k_tile);
      }
    }
  }

 private:
  static __device__ __forceinline__ int thread() { return threadIdx.x % kThreads; }

  // Rows past the last are left as they are: their results are never stored.
  struct Column {
    char const* base;
    int64_t stride;
    uint32_t row, row_end;

    static __device__ __forceinline__ Column of(Source const& source, uint32_t row_end) {
      Strides const strides = source.strides.scales;
      return {static_cast<char const*>(source.operand.scales) + source.batch * strides.batch, strides.row,
              uint32_t(source.first_row + thread()), row_end};
    }

    template <class Scaled, int Rows>
    __device__ __forceinline__ void copy(uint8_t* target, int k_tile) const {
      char const* const column = base + (Scaled::kIsRowwise ? 0 : k_tile * sizeof(float));
#pragma unroll
      for (int i = 0; i < Rows; i += kThreads) {
        if ((i + kThreads <= Rows || i + thread() < Rows) && row + i < row_end)
          copy_async<4>(target + i * sizeof(float), column + (row + i) / Scaled::kBlockRows * stride, 4);
      }
    }
  };

  Column columns_[kSets];
  int last_k_tile_;
  bool of_weights_;
};

}  // namespace cutjit::hopper
