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
//
// Each token's scale lies in another sector, and fetching those for every K tile takes shared memory's time
// from the wgmmas. So where they are aligned, a token's scales for four K tiles come in one read.
template <class Traits>
class ScaleCopy {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using TokenFormat = typename Traits::TokenFormat;
  using Format = typename Traits::Format;
  static constexpr int kThreads = kWarpgroupThreads / 2, kSets = Traits::kWeightSets;
  static constexpr int kOwnTokens = ceil_div(Traits::kTileM, kThreads);
  static constexpr bool kCanReadFours = !TokenFormat::kIsRowwise && Traits::kTileM >= 96;

 public:
  __device__ __forceinline__ ScaleCopy(typename Traits::Params const& params, Tile const& tile,
                                       bool of_weights)
      : last_k_tile_(tile.k_end - 1), of_weights_(of_weights) {
    if (!of_weights) {
      columns_[0] = Column::of(params.a(tile), tile.row_end);
      uint32_t const k_tiles = ceil_div(params.a(tile).k, kTileK);
      reads_fours_ = kCanReadFours && params.has_weights_by_tma && (k_tiles | tile.k_begin) % 4 == 0 &&
                     tile.k_begin < tile.k_end &&
                     (uintptr_t(columns_[0].base) | columns_[0].stride) % sizeof(float4) == 0;
      if (reads_fours_) read_fours(tile.k_begin);
    } else if constexpr (kIsFloatScaled<Format>) {
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        columns_[set] = Column::of(params.b(tile, set), params.b(tile, set).rows);
    }
  }

  // Returns whether it has left copies in flight.
  __device__ __forceinline__ bool copy(typename Traits::Stage& stage, int k_tile) {
    if (!of_weights_) {
      uint8_t* const target = stage.a + A::kScalesOffset + place_of_token_scale(thread()) * sizeof(float);
      if (reads_fours_) return store_from_fours(reinterpret_cast<float*>(target), k_tile), false;
      if (TokenFormat::kIsRowwise && k_tile != last_k_tile_) return false;
      columns_[0].template copy<TokenFormat, Traits::kTileM>(target, k_tile);
    } else if constexpr (kIsFloatScaled<Format>) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        columns_[set].template copy<Format, Traits::kSetRows>(
            stage.b + set * B::kBytes + B::kScalesOffset + thread() * sizeof(float), k_tile);
      }
    }
    return true;
  }

 private:
  static __device__ __forceinline__ int thread() { return threadIdx.x % kThreads; }

  __device__ __forceinline__ void read_fours(int k_tile) {
    Column const& column = columns_[0];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      uint32_t const row = min(column.row + i * kThreads, column.row_end - 1);
      fours_[i] = __ldcg(reinterpret_cast<float4 const*>(column.base + row * column.stride) + k_tile / 4);
    }
  }

  __device__ __forceinline__ void store_from_fours(float* target, int k_tile) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      float4& four = fours_[i];
      if (i * kThreads + thread() < Traits::kTileM) target[i * kThreads] = four.x;
      four = {four.y, four.z, four.w, four.w};
    }
    if (k_tile % 4 == 3 && k_tile != last_k_tile_) read_fours(k_tile + 1);
  }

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
  float4 fours_[kOwnTokens];
  int last_k_tile_;
  bool of_weights_, reads_fours_ = false;
};

}  // namespace cutjit::hopper
