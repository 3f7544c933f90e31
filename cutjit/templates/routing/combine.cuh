// Gives each token its residual plus the weighted sum of its experts' results, added in the order of its
// slots.
#pragma once

#include "common/launch.cuh"
#include "common/routing.cuh"

namespace cutjit::routing {

// The operands. Without a pointer, the last two are 0.
enum { kWeights, kBias, kResidual, kOperandCount };

// A is the experts' float32 results: row `a_rows[slot]` for each slot or, without those, row `slot`.
using Combine = WithRouting<CallWith<kOperandCount>>;

inline constexpr int kCombineThreads = 128, kThreadColumns = 4, kSlotsAtOnce = 4;

template <class T>
struct alignas(kThreadColumns * sizeof(T)) Columns {
  T values[kThreadColumns];
};

// An operand of any dtype and strides, whose `batch` stride is between its rows.
using Element = epilogue::PerColumn;

// A thread's columns of every row. If they are `Whole`, it has all four, and they lie aligned as one.
template <bool Whole>
struct OwnColumns {
  int first, count;

  __device__ __forceinline__ int operator[](int i) const { return first + (Whole ? i : min(i, count - 1)); }

  __device__ __forceinline__ Columns<float> load(float const* row) const {
    if constexpr (Whole) return *reinterpret_cast<Columns<float> const*>(row + first);
    return {row[(*this)[0]], row[(*this)[1]], row[(*this)[2]], row[(*this)[3]]};
  }

  __device__ __forceinline__ Columns<float> load(EpilogueOperand const& operand, int row) const {
    Columns<float> result{};
    if (!operand.pointer) return result;
    void const* const start = advance_bytes(operand.pointer, row * operand.strides.batch);
    if (Whole && operand.dtype == Dtype::kFloat32) return load(static_cast<float const*>(start));
    Columns<uint16_t> halves;
    if constexpr (Whole) halves = static_cast<Columns<uint16_t> const*>(start)[first / kThreadColumns];
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i)
      result.values[i] =
          Element::widen(operand, Whole ? halves.values[i] : Element::fetch(operand, row, 0, (*this)[i]));
    return result;
  }

  template <class Output>
  __device__ __forceinline__ void store(Output* row, Columns<float> const& sums) const {
    Columns<Output> rounded;
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      rounded.values[i] = Output(sums.values[i]);
      if (!Whole && i < count) row[first + i] = rounded.values[i];
    }
    if constexpr (Whole) *reinterpret_cast<Columns<Output>*>(row + first) = rounded;
  }
};

template <class Output, bool Whole>
__global__ void __launch_bounds__(kCombineThreads) combine_slots(__grid_constant__ Combine const job) {
  Problem const& problem = job.problem;
  int const token = blockIdx.x, top_k = problem.k;
  int const first = (blockIdx.y * kCombineThreads + threadIdx.x) * kThreadColumns;
  OwnColumns<Whole> const columns{first, int(problem.n) - first};
  auto const* const rows = static_cast<int32_t const*>(job.routing.a_rows.pointer);
  auto const* const results = static_cast<float const*>(job.arguments.a.data);
  allow_next_grid();
  wait_for_previous_grid();
  if (columns.count <= 0) return;

  Columns<float> sums = columns.load(job.operands[kResidual], token);
  // Each kind of load is started for several slots before any is used. Those past the last repeat it.
  for (int base = 0; base < top_k; base += kSlotsAtOnce) {
    int64_t ids[kSlotsAtOnce];
    int own_rows[kSlotsAtOnce];
    uint32_t weights[kSlotsAtOnce];
    Columns<float> terms[kSlotsAtOnce];
#pragma unroll
    for (int j = 0; j < kSlotsAtOnce; ++j) {
      int const choice = min(base + j, top_k - 1), slot = token * top_k + choice;
      own_rows[j] = rows ? max(rows[slot], 0) : slot;
      ids[j] = index_at(job.routing.ids, slot);
      weights[j] = Element::fetch(job.operands[kWeights], token, 0, choice);
    }
#pragma unroll
    for (int j = 0; j < kSlotsAtOnce; ++j)
      terms[j] = columns.load(advance_bytes(results, own_rows[j] * problem.a.data.row));
    int experts[kSlotsAtOnce];
    Columns<float> biases[kSlotsAtOnce];
#pragma unroll
    for (int j = 0; j < kSlotsAtOnce; ++j) {
      experts[j] = base + j < top_k ? group_of_id(job.routing, ids[j], problem.batch) : kNoGroup;
      biases[j] = columns.load(job.operands[kBias], max(experts[j], 0));
    }
#pragma unroll
    for (int j = 0; j < kSlotsAtOnce; ++j) {
      if (experts[j] == kNoGroup) continue;  // What it has read may be anything.
      float const weight = Element::widen(job.operands[kWeights], weights[j]);
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i)
        sums.values[i] = fmaf(weight, terms[j].values[i] + biases[j].values[i], sums.values[i]);
    }
  }
  columns.store(advance_bytes(static_cast<Output*>(job.arguments.d), token * problem.d.row), sums);
}

inline bool has_whole_columns(void const* matrix, int64_t row_stride, size_t element_bytes) {
  return (reinterpret_cast<uintptr_t>(matrix) | row_stride) % (kThreadColumns * element_bytes) == 0;
}

inline bool has_whole_columns(EpilogueOperand const& operand) {
  int const bytes = operand.dtype == Dtype::kFloat32 ? 4 : 2;
  return !operand.pointer ||
         (operand.strides.row == bytes && has_whole_columns(operand.pointer, operand.strides.batch, bytes));
}

template <class Output>
Error combine(Combine const& job, bool overlap, void* stream) {
  Problem const& problem = job.problem;
  bool const is_whole = problem.n % kThreadColumns == 0 &&
                        has_whole_columns(job.arguments.a.data, problem.a.data.row, sizeof(float)) &&
                        has_whole_columns(job.arguments.d, problem.d.row, sizeof(Output)) &&
                        has_whole_columns(job.operands[kBias]) && has_whole_columns(job.operands[kResidual]);
  dim3 const grid(problem.m, ceil_div<int64_t>(problem.n, kCombineThreads * kThreadColumns));
  LaunchShape const shape{grid, kCombineThreads, 0, 1, overlap};
  return is_whole ? launch<combine_slots<Output, true>>(shape, job, stream)
                  : launch<combine_slots<Output, false>>(shape, job, stream);
}

}  // namespace cutjit::routing
