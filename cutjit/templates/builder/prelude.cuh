// Declares CUTLASS's builders. It comes before every other CUTLASS header.
//
// CUTLASS's umbrella headers pull in every mainloop and kernel of every architecture, so a source names the
// three that it instantiates instead.
#pragma once

#include "builder/tuples.cuh"

#include "builder/tensor_map.cuh"

#include <cute/tensor.hpp>
#include <cutlass/gemm/dispatch_policy.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/collective_builder_decl.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal_decl.h>
#include <cutlass/gemm/kernel/tile_scheduler.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
