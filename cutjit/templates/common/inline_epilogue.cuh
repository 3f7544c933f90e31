// What a generated `Epilogue` and the kernel that applies it agree on.
#pragma once

#include "common/epilogue_functions.cuh"

namespace cutjit {

// The bits of `Epilogue::kOperands`. A kernel loads only the operands that are named there.
inline constexpr unsigned kAlpha = 1u << 0;
inline constexpr unsigned kBeta = 1u << 1;
inline constexpr unsigned kBias = 1u << 2;
inline constexpr unsigned kC = 1u << 3;
inline constexpr unsigned kColScale = 1u << 4;
inline constexpr unsigned kRowScale = 1u << 5;

// The operands' values at one element of the output. `acc` has the global scales applied.
struct EpilogueInputs {
  float acc, alpha, beta, bias, c, col_scale, row_scale;
};

}  // namespace cutjit
