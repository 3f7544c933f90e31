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
// Grouped by offsets, `batch` counts the groups and `m` is the rows of A and D. Whatever runs along those
// rows then has no batch stride, but for A's global scale, whose rows are counted from the start of A.
//
// A quantisation reads operand A, [m, k], and writes operand B. An unfused epilogue reads float32 sums as A,
// and those of a pair's second weights as B.
struct Problem {
  int64_t m, n, k, batch;
  OperandStrides a, b;
  Strides d;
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
  void* d;
  int32_t const* offsets;  // The cumulative row count of each group.
};

enum class Dtype : int32_t { kFloat32, kFloat16, kBfloat16 };

// A scalar, a vector or a matrix that the epilogue reads or writes. `strides.row` is between a vector's
// elements, or between a matrix's rows. A scalar without a pointer is `value`, and so is all of a gated
// product's bias.
struct EpilogueOperand {
  void* pointer;
  float value;
  Dtype dtype;
  Strides strides;
};

// In the order in which the epilogue names them.
template <int Count>
struct EpilogueOperands {
  EpilogueOperand operands[Count];
};

template <>
struct EpilogueOperands<0> {};

template <int Count>
struct ArgumentsWith : Arguments, EpilogueOperands<Count> {};

// With gating=pair, B is the gate's weights, and the arguments end with the others. With the other gatings B
// has both, and so 2n rows.
struct UpWeights {
  Operand operand;
  OperandStrides strides;
};

template <class Base>
struct WithUp : Base {
  UpWeights up;
};

// A dense array of integers of 4 or 8 `bytes`.
struct Indices {
  void const* pointer;
  int64_t count, bytes;
};

// With a_layout=indexed or grouping=ids, this follows all other arguments. A then has `a_height` rows, and
// `m` counts those of D.
struct Routing {
  Indices ids;     // Each row's group. Every m / a_height rows of D in turn have the same row of A.
  Indices map;     // If it has a pointer, the group of each id.
  Indices a_rows;  // For an indexed A, its row for each row of D.
  int64_t a_height;
};

template <class Base>
struct WithRouting : Base {
  Routing routing;
};

struct Call {
  Problem problem;
  Arguments arguments;
};

template <int Count>
struct CallWith : Call, EpilogueOperands<Count> {};

// Null for success, else a static string that says what went wrong.
using Error = char const*;

}  // namespace cutjit

#define CUTJIT_EXPORT extern "C" __attribute__((visibility("default")))

// Each function takes arrays of `count` problems, and of `ArgumentsWith` as many operands as the epilogue
// has. Only a kernel with grouping=list takes more than one. The caller has checked shapes and alignment, and
// leaves out calls whose D is empty; K may be 0, and single groups of a list may be empty.

// A library whose main kernel asks for dynamic shared memory, which its machine code does not record, also
// exports `int const cutjit_dynamic_smem_bytes`.

// Needs no GPU. The workspace is uninitialised, 256-byte aligned, and the launch's own.
CUTJIT_EXPORT size_t cutjit_workspace_bytes(cutjit::Problem const* problems, int count);

// Enqueues the kernel on `stream` of the current device, without synchronising.
CUTJIT_EXPORT cutjit::Error cutjit_launch(cutjit::Problem const* problems, void const* arguments, int count,
                                          void* workspace, void* stream);
