// The kinds of A that FP4 weights are multiplied by in 16 bits.
#pragma once

#include "hopper/traits.cuh"

namespace cutjit::hopper {

template <class ScaleLayout>
struct PackedTokens {};  // In B's format.

struct WideTokens {};  // In the type that is multiplied.

template <class Source, ScaleRounding Rounding>
struct QuantizedTokens {};  // Of type Source, to be rounded to B's format.

template <class Tokens>
constexpr bool kIsQuantized = false;
template <class Source, ScaleRounding Rounding>
constexpr bool kIsQuantized<QuantizedTokens<Source, Rounding>> = true;

template <class Tokens, class Format, int Rows, int RowStep>
struct StagedTokens : StagedOperand<WideData<Rows>, NoScales> {};

template <class Layout, class Format, int Rows, int RowStep>
struct StagedTokens<PackedTokens<Layout>, Format, Rows, RowStep>
    : StagedOperand<PackedData<RowMajor, Rows>, BlockScales<Layout, Format::kBlock, Rows, RowStep>> {};

// What the expansion of A depends on, be it here or in the prepass.
template <class Config, int Rows>
struct TokenTraits {
  using Tokens = typename Config::Tokens;
  using Format = typename Config::Format;
  using Decoder = cutjit::Decoder<Format, typename Config::Element>;
  using Stored = StagedTokens<Tokens, Format, Rows, Config::kGrouping == Grouping::kOffsets ? 1 : Rows>;
  using Expanded = WideData<Rows>;
  static constexpr int kRows = Rows;
};

}  // namespace cutjit::hopper
