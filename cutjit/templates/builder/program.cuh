// The root of a visitor tree whose epilogue has further outputs, or reads more matrices than CUTLASS's C.
//
// Its children are those of `Evaluate`, with `InRoot` for each operand that it loads, stores or reduces
// itself.
#pragma once

#include "builder/thread_matrices.cuh"
#include "builder/visitors.cuh"

namespace cutjit::builder {

struct NoValues : fusion::EmptyConsumerStoreCallbacks {
  template <class Sum, int Size>
  CUTLASS_DEVICE cutlass::Array<float, Size> visit(cutlass::Array<Sum, Size> const&, int, int, int) {
    return {};
  }
};

using InRoot = Stateless<NoValues>;

// A thread's terms of the reductions that have a result for each place `Along` one axis. It joins its own,
// and then those of the lanes `Across` from it. Each warp across each tile gives one partial result.
template <class Epilogue, bool ByColumns, class Along, class Across>
class ThreadTerms {
  using Given = EpilogueOperands<Epilogue::Operands::kCount>;
  using Slots = decltype(cute::make_layout_like(typename Along::OfValue{}));
  static constexpr int kSlots = cute::cosize(Slots{});
  static constexpr int kSets = cute::size(cute::filter_zeros(typename Along::OfSubtileM{}));

  static_assert((Along::thread_bits() ^ Across::thread_bits()) == Along::kThreads - 1,
                "each bit of a thread's index must move it along exactly one axis");
  static_assert(kSlots * cute::size(cute::filter_zeros(typename Across::OfValue{})) == Along::kValues,
                "a thread's values must be whole rows by whole columns");
  static_assert(kSets == 1 || kSets == cute::size(typename Along::OfSubtileM{}));

 public:
  CUTE_DEVICE void clear(Given const& given) {
    CUTE_UNROLL
    for (int i = 0; i < kSets * kSlots; ++i) terms_[i / kSlots][i % kSlots].clear(given);
  }

  CUTE_DEVICE void add(Given const& given, int value, int epi_m, epilogue::Values<Epilogue> const& applied,
                       bool is_inside) {
    terms_[epi_m % kSets][Slots{}(value)].add(given, applied, is_inside);
  }

  // All lanes of a warp call it together.
  CUTE_DEVICE void store(Given const& given, Along const& along, Across const& across, int thread,
                         int epi_n) {
    constexpr int kLaneBits = Across::thread_bits() % kWarpLanes, kWarps = Across::warps();
    int const part = across.tile * kWarps + Across::warp_of(thread);
    bool const stores = !(thread & kLaneBits) && across.is_partly_inside();
    CUTE_UNROLL
    for (int i = 0; i < kSets * kSlots; ++i) {
      auto& terms = terms_[i / kSlots][cute::filter_zeros(Slots{})(i % kSlots)];
      cute::for_each(cute::make_int_sequence<5>{}, [&](auto power) {
        constexpr int kBit = 1 << decltype(power)::value;
        if constexpr (kLaneBits & kBit) terms.template join_lanes<2, kBit>(given);
      });
      int const index =
          along.start(i / kSlots, epi_n) + cute::filter_zeros(typename Along::OfValue{})(i % kSlots);
      if (stores && index < along.extent) terms.store(given, 0, part, index);
    }
  }

 private:
  epilogue::Terms<Epilogue, ByColumns> terms_[kSets][kSlots];
};

template <class Epilogue>
struct ProgramParams {
  Sources<Epilogue> batched;
  EpilogueOperand const* per_group;
};

template <class Epilogue, class ElementD, class Parts, bool IsSwapped>
struct Program : Node<ProgramParams<Epilogue>> {
  using Operands = typename Epilogue::Operands;
  using Given = EpilogueOperands<Operands::kCount>;
  static constexpr int kSources = kFirstOperand + Operands::kCount;
  static constexpr int kSourceMatrix = source_index<ElementD>(Operands{});

  struct SharedStorage {};

  CUTLASS_HOST_DEVICE Program() {}
  CUTLASS_HOST_DEVICE Program(ProgramParams<Epilogue> const& params, SharedStorage const&)
      : Node<ProgramParams<Epilogue>>{&params} {}

  static ProgramParams<Epilogue> bind(Binding const& binding) {
    ProgramParams<Epilogue> params{{}, binding.per_group};
    if (binding.batched) std::copy_n(binding.batched, kSources, params.batched.operands);
    return params;
  }

  // `Down` and `Across` are the MMA's axes. CUTLASS goes down a tile's subtiles before it goes across.
  template <class Down, class Across>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    using Rows = cute::conditional_t<IsSwapped, Across, Down>;
    using Columns = cute::conditional_t<IsSwapped, Down, Across>;
    static constexpr int kSubtilesDown = cute::size(typename Down::OfSubtileM{});

    static_assert(cute::cosize(typename Down::OfSubtileN{}) == 1 &&
                  cute::cosize(typename Across::OfSubtileM{}) == 1);
    static_assert(Parts::kColumns == Columns::kExtent && Parts::kRowParts == Columns::warps() &&
                      Parts::kBandRows == Rows::kExtent && Parts::kBandParts == Rows::warps(),
                  "cutjit mistook how the epilogue's warps share a tile");

    Given given;
    Down down;
    Across across;
    int thread;
    epilogue::Values<Epilogue> values[Down::kValues];
    ThreadTerms<Epilogue, IsSwapped, Down, Across> terms_down;
    ThreadTerms<Epilogue, !IsSwapped, Across, Down> terms_across;

    template <class Kind>
    CUTLASS_DEVICE auto matrix(EpilogueOperand const& operand, int epi_m, int epi_n) const {
      if constexpr (IsSwapped) {
        return ThreadMatrix<Kind, Rows, Columns>(operand, across, down, epi_m, epi_n);
      } else {
        return ThreadMatrix<Kind, Rows, Columns>(operand, down, across, epi_m, epi_n);
      }
    }

    CUTLASS_DEVICE void begin() { terms_down.clear(given); }

    CUTLASS_DEVICE void begin_loop(int epi_m, int epi_n) {
      if (epi_m == 0) terms_across.clear(given);
      Operands::for_each(given, [&](auto kind, EpilogueOperand const& operand, int index) {
        if constexpr (epilogue::kIsReadAlong<decltype(kind), epilogue::kBothAxes>) {
          if (index == kSourceMatrix) return;
          matrix<decltype(kind)>(operand, epi_m, epi_n).load([&](int i) -> float& {
            return values[i][index];
          });
        }
      });
    }

    template <class Sum, int Size, class... Fragments>
    CUTLASS_DEVICE auto visit(cutlass::Array<Sum, Size> const&, int epi_v, int epi_m, int epi_n,
                              cutlass::Array<float, Size> acc, Fragments const&... children) {
      int const left_down = down.extent - down.start(epi_m, epi_n);
      int const left_across = across.extent - across.start(epi_m, epi_n);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Size; ++i) {
        int const value = epi_v * Size + i;
        float const of_child[] = {float(typename Fragments::Element(children[i]))...};
        Operands::for_each(given, [&](auto kind, EpilogueOperand const&, int index) {
          if (kind.kIsRead && (kind.kAxes != epilogue::kBothAxes || index == kSourceMatrix))
            values[value][index] = of_child[kSumsOf<Epilogue> - 1 + index];
        });
        if constexpr (kSumsOf<Epilogue> == 2) {
          acc[i] = values[value].apply(float(acc[i]), /*up=*/of_child[0]);
        } else {
          acc[i] = values[value].apply(float(acc[i]));
        }
        bool const is_inside =
            typename Down::OfValue{}(value) < left_down && typename Across::OfValue{}(value) < left_across;
        terms_down.add(given, value, epi_m, values[value], is_inside);
        terms_across.add(given, value, epi_m, values[value], is_inside);
      }
      return cutlass::NumericArrayConverter<ElementD, float, Size>{}(acc);
    }

    CUTLASS_DEVICE void end_loop(int epi_m, int epi_n) {
      Operands::for_each(given, [&](auto kind, EpilogueOperand const& operand, int index) {
        if constexpr (decltype(kind)::kIsWrittenMatrix)
          matrix<decltype(kind)>(operand, epi_m, epi_n).store([&](int i) { return values[i][index]; });
      });
      if (epi_m == kSubtilesDown - 1) terms_across.store(given, across, down, thread, epi_n);
    }

    CUTLASS_DEVICE void end() { terms_down.store(given, down, across, thread, 0); }
  };

  template <bool ReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    using Down = Axis<0, ReferenceSrc, Args>;
    using Across = Axis<1, ReferenceSrc, Args>;
    wait_for_operands();
    int const batch = cute::get<3>(args.tile_coord_mnkl);
    Given given;
    Operands::for_each(given, [&](auto, EpilogueOperand& operand, int i) {
      if constexpr (Parts::kIsGrouped) {
        operand = this->params->per_group[batch * kSources + kFirstOperand + i];
      } else {
        operand = this->params->batched.operands[kFirstOperand + i];
        operand.pointer = advance_bytes(operand.pointer, batch * operand.strides.batch);
      }
    });
    return Callbacks<Down, Across>{{}, given, Down(args), Across(args), args.thread_idx};
  }
};

}  // namespace cutjit::builder
