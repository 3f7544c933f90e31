// Applies the epilogue to a lane's accumulators, a run of adjacent columns at a time.
#pragma once

#include "sm80_dense/plan.cuh"

namespace cutjit::sm80_dense {

// Adjacent elements of a matrix, which move together if all of them exist and their address allows.
template <class Element, int Count>
struct alignas(sizeof(Element) * Count < 16 ? sizeof(Element) * Count : 16) Run {
  Element elements[Count];

  static __device__ __forceinline__ bool is_whole(Element const* address, int count) {
    return count >= Count && reinterpret_cast<uintptr_t>(address) % alignof(Run) == 0;
  }

  // `count` is at least 1.
  __device__ __forceinline__ void load(Element const* address, int count) {
    if (is_whole(address, count)) return copy(address, elements);
#pragma unroll
    for (int i = 0; i < Count; ++i) elements[i] = address[min(i, count - 1)];
  }

  __device__ __forceinline__ void store(Element* address, int count) const {
    if (is_whole(address, count)) return copy(elements, address);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < count) address[i] = elements[i];
    }
  }

 private:
  static __device__ __forceinline__ void copy(Element const* from, Element* to) {
    using Word =
        std::conditional_t<alignof(Run) == 16, uint4, std::conditional_t<alignof(Run) == 8, uint2, uint32_t>>;
#pragma unroll
    for (int i = 0; i < sizeof(Run) / sizeof(Word); ++i)
      reinterpret_cast<Word*>(to)[i] = reinterpret_cast<Word const*>(from)[i];
  }
};

// One of a lane's runs, in all of its rows. Lanes outside D compute on its last row or column, as reductions
// need the whole warp, and store nothing.
template <class Config>
class OutputRun {
  using Plan = sm80_dense::Plan<Config>;
  using Epilogue = typename Config::Epilogue;
  using Operands = typename Epilogue::Operands;
  using Values = epilogue::Values<Epilogue>;
  static constexpr int kColumns = Plan::kRunColumns;
  // A matrix may be written where it is read, so no load can pass a store: several rows are loaded first.
  static constexpr int kRowsAtOnce = Operands::along(epilogue::kBothAxes) > 1 || Plan::kLaneRows == 2 ? 2 : 4;

 public:
  __device__ __forceinline__ OutputRun(typename Plan::Call const& call, Tile const& tile, int run)
      : call_(call),
        tile_(tile),
        run_(run),
        warp_column_(tile.first_column + (Plan::warp_place() + 32 * run) / Plan::kSums),
        column_(warp_column_ + threadIdx.x % 4 * kColumns),
        count_(int(call.problem.n) - column_) {}

  template <class Sums>
  __device__ __forceinline__ void finish(Sums const& sums) {
    int const warp_row = tile_.first_token + Plan::warp_row(), lane_row = warp_row + threadIdx.x % 32 / 4;
    if (warp_row >= tile_.end_token || warp_column_ >= call_.problem.n) return;
    Values columns[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      columns[i].template load<epilogue::kNoAxis>(call_, tile_.batch, 0, 0);
      columns[i].template load<epilogue::kColumns>(call_, tile_.batch, 0, readable(column_ + i));
      column_terms_[i].clear(call_);
    }
#pragma unroll
    for (int first = 0; first < Plan::kLaneRows; first += kRowsAtOnce) {
      Values values[kRowsAtOnce][kColumns];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) load_row(lane_row + 8 * (first + i), columns, values[i]);
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) store_row(lane_row + 8 * (first + i), sums, first + i, values[i]);
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      column_terms_[i].template join_lanes<8, 4>(call_);
      if (lane_row == warp_row && i < count_)
        column_terms_[i].store(call_, tile_.batch, Plan::Parts::of_band(warp_row), column_ + i);
    }
  }

 private:
  __device__ __forceinline__ int readable(int column) const { return min(column, int(call_.problem.n) - 1); }

  __device__ __forceinline__ void load_row(int row, Values const (&columns)[kColumns],
                                           Values (&values)[kColumns]) const {
    row = min(row, tile_.end_token - 1);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      values[i] = columns[i];
      values[i].template load<epilogue::kRows>(call_, tile_.batch, row, 0);
    }
    Operands::for_each(call_, [&](auto kind, EpilogueOperand const& operand, int number) {
      using Kind = decltype(kind);
      if constexpr (epilogue::kIsReadAlong<Kind, epilogue::kBothAxes>) {
        Run<typename Kind::Element, kColumns> run;
        run.load(kind.at(operand, tile_.batch, row, readable(column_)), max(count_, 1));
#pragma unroll
        for (int i = 0; i < kColumns; ++i) values[i][number] = float(run.elements[i]);
      }
    });
  }

  template <class Sums>
  __device__ __forceinline__ void store_row(int row, Sums const& sums, int own_row,
                                            Values (&values)[kColumns]) {
    int const count = row < tile_.end_token ? count_ : 0;
    Run<typename Config::Output, kColumns> results;
    epilogue::Terms<Epilogue, false> row_terms;
    row_terms.clear(call_);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      int const at = Plan::accumulator(own_row, run_, i * Plan::kSums);
      if constexpr (Plan::kSums == 1) {
        results.elements[i] = typename Config::Output(values[i].apply(sums[at]));
      } else {
        results.elements[i] = typename Config::Output(values[i].apply(sums[at], sums[at + 1]));
      }
      row_terms.add(call_, values[i], i < count);
      column_terms_[i].add(call_, values[i], i < count);
    }
    Strides const& d = call_.problem.d;
    auto* const out = static_cast<typename Config::Output*>(call_.arguments.d) + column_;
    results.store(advance_bytes(out, tile_.batch * d.batch + row * d.row), count);
    Operands::for_each(call_, [&](auto kind, EpilogueOperand const& operand, int number) {
      using Kind = decltype(kind);
      if constexpr (Kind::kIsWrittenMatrix) {
        Run<typename Kind::Element, kColumns> run;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) run.elements[i] = typename Kind::Element(values[i][number]);
        run.store(kind.at(operand, tile_.batch, row, column_), count);
      }
    });
    row_terms.template join_lanes<4>(call_);
    if (column_ == warp_column_ && count > 0)
      row_terms.store(call_, tile_.batch, column_ / Plan::Parts::kColumns, row);
  }

  typename Plan::Call const& call_;
  Tile const& tile_;
  int run_, warp_column_, column_;
  int count_;  // Of the columns of D from the run's first on.
  epilogue::Terms<Epilogue, true> column_terms_[kColumns];
};

}  // namespace cutjit::sm80_dense
