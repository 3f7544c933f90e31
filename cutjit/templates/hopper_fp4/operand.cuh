// An operand's way from global memory into a pipeline stage.
#pragma once

#include "hopper_fp4/stored.cuh"

namespace cutjit::hopper {

struct OperandMaps {
  TensorMap data, scales;
};

// Where an operand's rows for one tile of the output come from.
struct Source {
  Operand const& operand;
  OperandStrides const& strides;
  OperandMaps const& maps;
  int rows, k;
  int batch, first_row;

  __host__ __device__ char const* data() const {
    return static_cast<char const*>(operand.data) + batch * strides.data.batch;
  }
  __host__ __device__ char const* scales() const {
    return static_cast<char const*>(operand.scales) + batch * strides.scales.batch;
  }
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

  static Error encode(OperandMaps& maps, Source const& source, int64_t batches) {
    Error error =
        maps.data.encode<typename Data::Box>(data_matrix(source), source.strides.data.batch, batches);
    if constexpr (kHasScales) {
      if (error) return error;
      error = maps.scales.encode<typename Scales::Box>(scale_matrix(source), source.strides.scales.batch,
                                                       batches);
    }
    return error;
  }

  static __host__ __device__ bool all_by_tma(OperandMaps const& maps) {
    return maps.data.usable && (!kHasScales || maps.scales.usable);
  }

  static __device__ __forceinline__ uint32_t tma_bytes(OperandMaps const& maps) {
    return (maps.data.usable ? Data::kBytes : 0) + (kHasScales && maps.scales.usable ? Scales::kBytes : 0);
  }

  static __device__ __forceinline__ auto scale_finder(Source const& source) {
    return typename Scales::Finder(scale_matrix(source), source.first_row, source.maps.scales.usable);
  }

  // The next three by one thread. TMA starts its boxes at multiples of 16 bytes.

  static __device__ __forceinline__ void prefetch_maps(OperandMaps const& maps) {
    if (maps.data.usable) cute::prefetch_tma_descriptor(&maps.data.descriptor);
    if (kHasScales && maps.scales.usable) cute::prefetch_tma_descriptor(&maps.scales.descriptor);
  }

  static __device__ __forceinline__ void prefetch_to_l2(Source const& source, int k_tile) {
    for_each_box(source, k_tile, [&](auto stream, TensorMap const& map, auto, int row, int byte, int) {
      if (map.usable) map.prefetch_to_l2<typename decltype(stream)::Box>(source.batch, row, byte & ~15);
    });
  }

  static __device__ __forceinline__ void load_by_tma(uint8_t* smem, TransactionBarrier& barrier,
                                                     Source const& source, int k_tile) {
    for_each_box(source, k_tile, [&](auto stream, TensorMap const& map, auto, int row, int byte, int offset) {
      if (map.usable)
        map.load<typename decltype(stream)::Box>(smem + offset, barrier, source.batch, row, byte & ~15);
    });
  }

  // By all the loader's threads.
  static __device__ __forceinline__ void copy_the_rest(uint8_t* smem, Source const& source, int k_tile,
                                                       int thread) {
    for_each_box(source, k_tile,
                 [&](auto stream, TensorMap const& map, auto matrix, int row, int byte, int offset) {
                   if (!map.usable) decltype(stream)::copy(smem + offset, matrix(source), row, byte, thread);
                 });
  }

 private:
  static __host__ __device__ ByteMatrix data_matrix(Source const& source) {
    return Data::matrix(source.data(), source.strides.data.row, source.rows, source.k);
  }
  static __host__ __device__ ByteMatrix scale_matrix(Source const& source) {
    return Scales::matrix(source.scales(), source.strides.scales.row, source.rows, source.k);
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_box(Source const& source, int k_tile, Visit visit) {
#pragma unroll
    for (int part = 0; part < Data::kParts; ++part) {
      visit(
          Data{}, source.maps.data, [](Source const& s) { return data_matrix(s); },
          Data::box_row(source.first_row), Data::box_byte(k_tile) + part * Data::Box::kRowBytes,
          part * Data::Box::kBytes);
    }
    if constexpr (kHasScales) {
      visit(
          Scales{}, source.maps.scales, [](Source const& s) { return scale_matrix(s); },
          Scales::box_row(source.first_row), Scales::box_byte(k_tile), kScalesOffset);
    }
  }
};

}  // namespace cutjit::hopper
