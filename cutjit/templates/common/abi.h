// The C interface of every kernel library. cutjit/runtime/abi.py packs the same structures.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cutjit {

// Distances in bytes. Zero broadcasts. For a column-major matrix, `row` is between columns. Swizzled
// scales and shuffled data are dense within a batch, so that only `batch` is read for them.
struct Strides {
  int64_t row;
  int64_t batch;
};

struct OperandStrides {
  Strides data;
  Strides scales;
  Strides global_scale;
};

// Extents and strides: the part of a call that seldom changes. D[l] = epilogue(A[l] B[l]^T), where A is
// [m, k] and B is [n, k].
//
// Grouped by offsets, `batch` counts the groups and `m` is the rows of A, C and D. Their data, scales and
// row_scale then have no batch stride; A's global scale may have both strides, with rows counted from
// the start of A.
//
// A quantisation reads operand A, [m, k], and writes operand B.
struct Problem {
  int64_t m, n, k, batch;
  OperandStrides a, b;
  Strides c, d;
  int64_t alpha_batch_stride, beta_batch_stride;
  int64_t bias_batch_stride, col_scale_batch_stride, row_scale_batch_stride;
  int64_t sm_count;
};

// An fp32 factor: read from the GPU if there is a pointer, else `value`.
struct Factor {
  float const* pointer;
  float value;
};

struct Operand {
  void* data;
  void* scales;  // Null for a format without block scales.
  Factor global_scale;
};

// Addresses and numbers: the part that changes with every call. What the kernel does not use is null.
struct Arguments {
  Operand a, b;
  void const* c;
  void* d;
  Factor alpha, beta;
  void const* bias;        // [n] in D's type; for gemv, [m].
  float const* col_scale;  // [n]
  float const* row_scale;  // [m]
  int32_t const* offsets;  // The cumulative row count of each group.
};

// Null for success, else a static string that says what went wrong.
using Error = char const*;

}  // namespace cutjit

#define CUTJIT_EXPORT extern "C" __attribute__((visibility("default")))

// Each function takes arrays of `count` problems and arguments. Only a kernel with grouping=list takes
// more than one. The caller has checked shapes and alignment, and leaves out calls whose D is empty; K may
// be 0, and single groups of a list may be empty.

// A library whose main kernel asks for dynamic shared memory, which its machine code does not record, also
// exports `int const cutjit_dynamic_smem_bytes`.

// Needs no GPU. The workspace is uninitialised, 256-byte aligned, and the launch's own.
CUTJIT_EXPORT size_t cutjit_workspace_bytes(cutjit::Problem const* problems, int count);

// Enqueues the kernel on `stream` of the current device, without synchronising.
CUTJIT_EXPORT cutjit::Error cutjit_launch(cutjit::Problem const* problems, cutjit::Arguments const* arguments,
                                          int count, void* workspace, void* stream);
