// An operand's way from global memory into shared memory.
#pragma once

#include "hopper/stored.cuh"

namespace cutjit::hopper {

template <class T>
struct DataAndScales {
  T data, scales;
};

using OperandRoutes = DataAndScales<Route>;
using OperandMaps = DataAndScales<CUtensorMap>;

// Where an operand's rows for one tile come from.
struct Source {
  Operand const& operand;
  OperandStrides const& strides;
  OperandRoutes routes;
  int rows, k;
  int batch, first_row;
};

// A K tile of an operand in shared memory: its data, then its scales.
template <class Data_, class Scales_>
struct StagedOperand {
  using Data = Data_;
  using Scales = Scales_;
  static constexpr bool kHasScales = Scales::kParts > 0;
  static constexpr int kScalesOffset = Data::kBytes;
  // Swizzles repeat every 1024 bytes, and assume that a box starts at such a boundary.
  static constexpr int kBytes = ceil_div(Data::kBytes + Scales::kBytes, 1024) * 1024;

  static Error plan(OperandRoutes& routes, OperandMaps& maps, Source const& source, int64_t batches,
                    int data_box_rows = Data::Box::kRows) {
    routes = {};
    Error error = plan_route<typename Data::Box>(routes.data, maps.data, matrix<Data>(source),
                                                 source.strides.data.batch, batches, data_box_rows);
    if constexpr (kHasScales) {
      if (error) return error;
      error = plan_route<typename Scales::Box>(routes.scales, maps.scales, matrix<Scales>(source),
                                               source.strides.scales.batch, batches);
    }
    return error;
  }

  static bool all_by_tma(OperandRoutes routes) {
    return routes.data.by_tma && (!kHasScales || routes.scales.by_tma);
  }

  static __device__ __forceinline__ auto scale_finder(Source const& source) {
    return typename Scales::Finder(matrix<Scales>(source), source.first_row, source.routes.scales.by_tma);
  }

  // The first or the second box. `smem_offset` is the operand's place in a stage.
  static __device__ __forceinline__ TmaBox tma_box(Source const& source, OperandMaps const& maps,
                                                   int smem_offset, int second) {
    static_assert(Data::kParts + Scales::kParts <= 2);
    if (Data::kParts + Scales::kParts == 1 && second) return {};
    if constexpr (kHasScales) {
      if (second) {
        return TmaBox::of<typename Scales::Box>(maps.scales, source.routes.scales,
                                                smem_offset + kScalesOffset, Scales::box_bytes(0),
                                                Scales::box_row(source.first_row), source.batch);
      }
    }
    return TmaBox::of<typename Data::Box>(maps.data, source.routes.data,
                                          smem_offset + second * Data::Box::kBytes, Data::box_bytes(second),
                                          Data::box_row(source.first_row), source.batch);
  }

  // Copies the boxes that do not go by TMA. By the threads of one warpgroup.
  static __device__ __forceinline__ void copy_the_rest(uint8_t* smem, Source const& source, int k_tile) {
    if (!source.routes.data.by_tma) copy<Data>(smem, source, k_tile);
    if constexpr (kHasScales) {
      if (!source.routes.scales.by_tma) copy<Scales>(smem + kScalesOffset, source, k_tile);
    }
  }

 private:
  template <class Stream>
  static __host__ __device__ ByteMatrix matrix(Source const& source) {
    constexpr bool kIsData = std::is_same_v<Stream, Data>;
    Strides const strides = kIsData ? source.strides.data : source.strides.scales;
    auto const* base = static_cast<char const*>(kIsData ? source.operand.data : source.operand.scales);
    return Stream::matrix(base + source.batch * strides.batch, strides.row, source.rows, source.k);
  }

  template <class Stream>
  static __device__ __forceinline__ void copy(uint8_t* smem, Source const& source, int k_tile) {
#pragma unroll
    for (int part = 0; part < Stream::kParts; ++part) {
      Stream::copy(smem + part * Stream::Box::kBytes, matrix<Stream>(source),
                   Stream::box_row(source.first_row), Stream::box_bytes(part).at(k_tile),
                   threadIdx.x % kWarpgroupThreads);
    }
  }
};

}  // namespace cutjit::hopper
