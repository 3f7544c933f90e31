// Applies the global scales and the epilogue to a lane's sums, and stores them straight from registers.
#pragma once

#include "hopper/lane_matrices.cuh"
#include "hopper/traits.cuh"

namespace cutjit::hopper {

template <class Traits>
class TileWriter {
  using Output = typename Traits::Output;
  using Epilogue = typename Traits::Epilogue;
  using Operands = typename Epilogue::Operands;
  using Call = CallOf<Epilogue>;
  using Values = epilogue::Values<Epilogue>;
  using RowTerms = epilogue::Terms<Epilogue, false>;
  using ColumnTerms = epilogue::Terms<Epilogue, true>;
  static constexpr int kSlabs = Traits::kSlabs, kSplitK = Traits::kSplitK, kChunks = Traits::kOwnedChunks;
  // A lane's two sums in a row of a slab make two columns of D, or one if they are a gate and its up.
  static constexpr bool kIsGated = Traits::kSums == 2;
  static constexpr int kWidth = 2 / Traits::kSums, kRows = 2 * kChunks, kQuads = 8;

 public:
  using Sums = float[kSlabs][4 * kChunks];

  // Made before the mainloop, which hides the latency of these reads.
  __device__ __forceinline__ TileWriter(Call const& call, Tile const& tile)
      : a_scale_(read(call.arguments.a.global_scale, tile.batch * call.problem.a.global_scale.batch)),
        b_scale_(read(call.arguments.b.global_scale, tile.batch * call.problem.b.global_scale.batch)) {
    if constexpr (kIsGated) read_weight_scales(call, tile, gated_scales_);
    if (!(Traits::kStreamK && tile.hands_over) && blockIdx.x % kSplitK == 0) {
      prefetch_matrices<Epilogue, Traits::kTileN / Traits::kSums, Traits::kConsumerThreads>(
          call, tile.batch, tile.row, tile.row_end, tile.column);
    }
  }

  __device__ __forceinline__ void write(Call const& given, Tile const tile, Sums const& sums) const {
    // A list's call lies at an address that stores might alias. Uncopied, it would be read again after each.
    std::conditional_t<Traits::kGrouping == Grouping::kList, Call const, Call const&> call = given;
    Problem const& problem = call.problem;
    bool const suits_pairs =
        (uintptr_t(call.arguments.d) | problem.d.row | problem.d.batch) % (2 * sizeof(Output)) == 0 &&
        problem.n % 2 == 0 && are_pairs_aligned<Epilogue>(call);
    if ((kIsGated || suits_pairs) && problem.a.global_scale.row == 0) {
      write_rows<true>(call, tile, sums);
    } else {
      write_rows<false>(call, tile, sums);
    }
  }

 private:
  struct Row {
    float scale;
    Values values;
    uint2 matrices[kSlabs][Operands::kCount + 1];
  };

  static __device__ __forceinline__ int quad() { return threadIdx.x % kWarpThreads / 4; }
  static __device__ __forceinline__ int row_step(int i) { return i / 2 * 8 * kSplitK + i % 2; }
  static __device__ __forceinline__ int first_column(Tile const& tile) {
    return tile.column + threadIdx.x / kWarpThreads * Traits::Parts::kColumns + kWidth * quad();
  }
  // Lanes outside D read the vectors at its last row or column, and store nothing.
  static __device__ __forceinline__ int column_of(Call const& call, Tile const& tile, int slab, int half) {
    int const place = kIsGated ? 0 : half ^ LaneRows<Traits>(quad()).swapped;
    return min(first_column(tile) + slab * kQuads * kWidth + place, int(call.problem.n) - 1);
  }

  static __device__ __forceinline__ void read_weight_scales(Call const& call, Tile const& tile,
                                                            float (&scales)[kSlabs][2]) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      scales[i / 2][i % 2] =
          weights_of<Epilogue>(call, column_of(call, tile, i / 2, i % 2), kIsGated * (i % 2))
              .global_scale(tile.batch);
    }
  }

  // The operands of a few rows are read together, since reads cannot move past stores that may alias them.
  static constexpr __device__ int rows_at_once(bool usual) {
    int const registers = Operands::along(epilogue::kRows) + kSlabs * Operands::along(epilogue::kBothAxes);
    if (usual && registers == 1 && kSlabs == 1) return 32;
    if (usual && registers > 0 && registers <= 2) return 16;
    return Operands::kReducesRows || (usual && registers <= 4) ? kQuads : 4;
  }

  // Usual: A's global scale is not per row. Unless gated, a lane's columns go together.
  template <bool Usual>
  __device__ __forceinline__ void write_rows(Call const& call, Tile const& tile, Sums const& sums) const {
    constexpr int kRowsAtOnce = rows_at_once(Usual);
    Problem const& problem = call.problem;
    bool const swapped = LaneRows<Traits>(quad()).swapped;
    int const first_row = tile.row + blockIdx.x % kSplitK * 8 + threadIdx.x % 4 * 2,
              column = first_column(tile);
    int const rows = tile.row_end - first_row;
    // The lanes of a reduction go on together while any has a row.
    int const loop_rows =
        Operands::kReducesRows || Operands::kReducesColumns ? rows + threadIdx.x % 4 * 2 : rows;
    auto const span_of = [&](int slab) {
      return Span<kWidth, Usual>{slab * kQuads * kWidth, int(problem.n) - column - slab * kQuads * kWidth,
                                 swapped};
    };

    Values in, columns[kSlabs][kWidth];
    float scales[kSlabs][2];
    in.template load<epilogue::kNoAxis>(call, tile.batch, 0, 0);
    bool const has_own_scales = !kIsGated && (!Usual || problem.b.global_scale.row != 0);
    if (has_own_scales) read_weight_scales(call, tile, scales);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      float& scale = scales[i / 2][i % 2];
      if (!has_own_scales) scale = kIsGated ? gated_scales_[i / 2][i % 2] : b_scale_;
      scale = (Usual ? a_scale_ * scale : scale) * Traits::kAccumulatorFactor;
      if (i % 2 < kWidth)
        columns[i / 2][i % kWidth].template load<epilogue::kColumns>(call, tile.batch, 0,
                                                                     column_of(call, tile, i / 2, i % 2));
    }

    RowTerms row_terms[kQuads];
    ColumnTerms column_terms[kSlabs][kWidth];
    RowWalk<kSplitK> d(call.arguments.d, problem.d, sizeof(Output), tile.batch, first_row, column);
    RowWalk<kSplitK> reads[Operands::kCount + 1], writes[Operands::kCount + 1];
    Operands::for_each(call, [&](auto kind, EpilogueOperand const& matrix, int slot) {
      if constexpr (decltype(kind)::kAxes == epilogue::kBothAxes) {
        constexpr int kBytes = sizeof(typename decltype(kind)::Element);
        reads[slot] = writes[slot] = {matrix.pointer, matrix.strides, kBytes, tile.batch, first_row, column};
      }
    });
#pragma unroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      if (row_step(first) >= loop_rows) break;
      Row operands[kRowsAtOnce];
#pragma unroll
      for (int i = first; i < min(first + kRowsAtOnce, kRows); ++i) {
        Row& row = operands[i - first];
        int const index = first_row + min(row_step(i), rows - 1);
        Strides const strides = problem.a.global_scale;
        row.scale =
            Usual ? 1.0f
                  : read(call.arguments.a.global_scale, tile.batch * strides.batch + index * strides.row);
        row.values.template fetch<epilogue::kRows>(call, tile.batch, index, 0);
        Operands::for_each(call, [&](auto kind, EpilogueOperand const& matrix, int slot) {
          if constexpr (epilogue::kIsReadAlong<decltype(kind), epilogue::kBothAxes>) {
            auto const* const start = reads[slot].template row<typename decltype(kind)::Element>();
#pragma unroll
            for (int slab = 0; slab < kSlabs; ++slab)
              row.matrices[slab][slot] = span_of(slab).fetch(row_step(i) < rows, start);
            reads[slot].leave(i, matrix.strides);
          }
        });
      }
#pragma unroll
      for (int i = first; i < min(first + kRowsAtOnce, kRows); ++i) {
        Row const& row = operands[i - first];
        bool const has_row = row_step(i) < rows;
        in.template widen<epilogue::kRows>(call, row.values);
        row_terms[i % kQuads].clear(call);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          auto const span = span_of(slab);
          float const* const own = &sums[slab][i / 2 * 4 + i % 2];
          float results[kWidth];
          Values applied[kWidth];
#pragma unroll
          for (int j = 0; j < kWidth; ++j) {
            applied[j] = in;
            applied[j].template take<epilogue::kColumns>(call, columns[slab][j]);
            Operands::for_each(call, [&](auto kind, EpilogueOperand const& matrix, int slot) {
              using Kind = decltype(kind);
              if constexpr (epilogue::kIsReadAlong<Kind, epilogue::kBothAxes>)
                applied[j][slot] = kind.widen(
                    matrix, span.template bits<typename Kind::Element>(row.matrices[slab][slot], j));
            });
            if constexpr (kIsGated) {
              results[j] = applied[j].apply((swapped ? own[2] : own[0]) * scales[slab][0] * row.scale,
                                            (swapped ? own[0] : own[2]) * scales[slab][1] * row.scale);
            } else {
              results[j] = applied[j].apply(own[2 * j] * scales[slab][j] * row.scale);
            }
            row_terms[i % kQuads].add(call, applied[j], span.has(j));
            if (i % 2 == 0) column_terms[slab][j].clear(call);
            column_terms[slab][j].add(call, applied[j], has_row);
            if (i % 2 == 1) {
              int const chunk_row = first_row + row_step(i - 1);
              column_terms[slab][j].template join_lanes<4>(call);
              if (threadIdx.x % 4 == 0 && chunk_row < tile.row_end && span.has(j))
                column_terms[slab][j].store(call, tile.batch, Traits::Parts::of_band(chunk_row),
                                            column + span.first + span.place(j));
            }
          }
          span.store(has_row, d.template row<Output>(), results);
          Operands::for_each(call, [&](auto kind, EpilogueOperand const& matrix, int slot) {
            if constexpr (decltype(kind)::kIsWrittenMatrix) {
              float values[kWidth];
#pragma unroll
              for (int j = 0; j < kWidth; ++j) values[j] = applied[j][slot];
              span.store(has_row, writes[slot].template row<typename decltype(kind)::Element>(), values);
              if (slab == kSlabs - 1) writes[slot].leave(i, matrix.strides);
            }
          });
        }
        d.leave(i, problem.d);
        if (i % kQuads == kQuads - 1 || i == kRows - 1) store_row_terms(call, tile, first_row, i, row_terms);
      }
    }
  }

  // Of up to eight rows, which end with the lane's row `last`. Quad q gets the warp's part of the q-th.
  static __device__ __forceinline__ void store_row_terms(Call const& call, Tile const& tile, int first_row,
                                                         int last, RowTerms (&terms)[kQuads]) {
    int const i = last / kQuads * kQuads + quad(), row = first_row + row_step(i);
    int const warp_column = first_column(tile) - kWidth * quad();
    RowTerms const own = RowTerms::template join_each<4>(call, terms);
    if (i <= last && row < tile.row_end && warp_column < call.problem.n)
      own.store(call, tile.batch, warp_column / Traits::Parts::kColumns, row);
  }

  float a_scale_, b_scale_, gated_scales_[kSlabs][2];
};

}  // namespace cutjit::hopper
