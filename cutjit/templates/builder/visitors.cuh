// The nodes of our epilogue visitor trees, and how a tree gets its arguments.
//
// The root evaluates the whole expression and has one child for each operand, so that an operand is loaded
// once however often it is named, and a long expression compiles as quickly as a short one.
//
// The leaves are ours because CUTLASS's have no stride that is chosen at run time (a global scale may be one
// number or one for each row), and read scalars before a dependent launch has waited for their writer.
#pragma once

#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>

#include "builder/operands.cuh"
#include "common/epilogue.cuh"

namespace cutjit::builder {

namespace fusion = cutlass::epilogue::fusion;

// Where the leaves find their operands: in a plain product's strided batches, or in a table on the GPU.
struct Binding {
  EpilogueOperand const* batched;              // On the host.
  EpilogueOperand const* per_group = nullptr;  // `count` of them for each group.
  int count = 1;
};

// On sm_100a the epilogue's warps start on a tile before its sums are ready, and so perhaps before any warp
// has waited for the previous kernel. A source that is launched early defines the macro.
CUTLASS_DEVICE void wait_for_operands() {
#if defined(CUTLASS_ENABLE_GDC_FOR_SM100) && defined(__CUDA_ARCH__) && __CUDA_ARCH__ / 100 == 10
  wait_for_previous_grid();
#endif
}

// What CUTLASS asks of a node that has no workspace, and nothing for the producer warp to load.
template <class Params_>
struct Node {
  using Params = Params_;
  using Arguments = Params;

  template <class ProblemShape>
  static constexpr Params to_underlying_arguments(ProblemShape const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class ProblemShape>
  static bool can_implement(ProblemShape const&, Arguments const&) {
    return true;
  }
  template <class ProblemShape>
  static size_t get_workspace_size(ProblemShape const&, Arguments const&) {
    return 0;
  }
  template <class... Args>
  static cutlass::Status initialize_workspace(Args const&...) {
    return cutlass::Status::kSuccess;
  }

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }
  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const&) {
    return fusion::EmptyProducerLoadCallbacks{};
  }

  Params const* params;
};

// A leaf that has neither parameters nor shared memory.
template <class Callbacks>
struct Stateless : fusion::Sm90VisitorImpl<> {
  using Sm90VisitorImpl::Sm90VisitorImpl;

  template <bool ReferenceSrc, class Args>
  CUTLASS_DEVICE Callbacks get_consumer_store_callbacks(Args const&) {
    return {};
  }
};

struct LeafParams {
  EpilogueOperand batched;
  EpilogueOperand const* per_group;
  int count;
};

// What every leaf that reads one of the `Sources` has in common.
template <int Index>
struct SourceLeaf : Node<LeafParams> {
  static LeafParams bind(Binding const& binding) {
    return {binding.batched ? binding.batched[Index] : EpilogueOperand{}, binding.per_group, binding.count};
  }

  CUTLASS_DEVICE EpilogueOperand source_in(int batch) const {
    wait_for_operands();
    if (params->per_group) return params->per_group[batch * params->count + Index];
    EpilogueOperand source = params->batched;
    advance(source.pointer, batch * source.strides.batch);
    return source;
  }
};

// One value for a whole tile.
template <int Index>
struct Scalar : SourceLeaf<Index> {
  struct SharedStorage {};

  CUTLASS_HOST_DEVICE Scalar() {}
  CUTLASS_HOST_DEVICE Scalar(typename Scalar::Params const& params, SharedStorage const&)
      : SourceLeaf<Index>{{&params}} {}

  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    EpilogueOperand source;
    float value;

    CUTLASS_DEVICE void begin() { value = element_of(source, 0); }

    template <class Sum, int Size>
    CUTLASS_DEVICE auto visit(cutlass::Array<Sum, Size> const&, int, int, int) {
      cutlass::Array<float, Size> fragment;
      fragment.fill(value);
      return fragment;
    }
  };

  template <bool ReferenceSrc, class Args>
  CUTLASS_DEVICE Callbacks get_consumer_store_callbacks(Args const& args) {
    return {{}, this->source_in(cute::get<3>(args.tile_coord_mnkl)), 0};
  }
};

inline constexpr int kPerRow = 0;
inline constexpr int kPerColumn = 1;

// One value for each row or each column. The threads fetch the tile's `Extent` values into shared memory
// together, so that global memory's latency is paid once a tile and not once a subtile.
template <int Index, int Mode, int Extent>
struct Vector : SourceLeaf<Index> {
  struct SharedStorage {
    alignas(16) float values[Extent];
  };

  CUTLASS_HOST_DEVICE Vector() {}
  CUTLASS_HOST_DEVICE Vector(typename Vector::Params const& params, SharedStorage const& storage)
      : SourceLeaf<Index>{{&params}}, staged(const_cast<float*>(storage.values)) {}

  float* staged;

  template <int Threads, class Partition, class Registers>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    EpilogueOperand source;
    float* staged;
    int thread;
    int first;
    int problem_extent;
    Partition partition;  // (CPY, CPY_M, CPY_N, EPI_M, EPI_N), over `staged`
    Registers registers;  // (CPY, CPY_M, CPY_N)

    CUTLASS_DEVICE void begin() {
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < ceil_div(Extent, Threads); ++pass) {
        int const i = pass * Threads + thread;
        if (i < Extent) staged[i] = i < problem_extent - first ? element_of(source, first + i) : 0.0f;
      }
    }

    CUTLASS_DEVICE bool begin_sync_needed() const { return true; }

    CUTLASS_DEVICE void begin_loop(int epi_m, int epi_n) {
      using cute::_;
      cute::copy_aligned(cute::filter_zeros(partition(_, _, _, epi_m, epi_n)), cute::filter_zeros(registers));
    }

    template <class Sum, int Size>
    CUTLASS_DEVICE auto visit(cutlass::Array<Sum, Size> const&, int epi_v, int, int) {
      cutlass::Array<float, Size> fragment;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Size; ++i) fragment[i] = registers(epi_v * Size + i);
      return fragment;
    }
  };

  template <bool ReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    using namespace cute;
    static_assert(decltype(size<Mode>(args.tile_shape_mnk))::value == Extent);
    auto tile = make_tensor(make_smem_ptr(staged), take<0, 2>(args.tile_shape_mnk),
                            Stride<Int<Mode == kPerRow>, Int<Mode == kPerColumn>>{});
    auto partition = fusion::sm90_partition_for_epilogue<ReferenceSrc>(tile, args.epi_tile, args.tiled_copy,
                                                                       args.thread_idx);
    auto registers = make_tensor_like<float>(take<0, 3>(partition));
    return Callbacks<decltype(size(args.tiled_copy))::value, decltype(partition), decltype(registers)>{
        {},
        this->source_in(get<3>(args.tile_coord_mnkl)),
        staged,
        args.thread_idx,
        int(get<Mode>(args.tile_coord_mnkl)) * Extent,
        int(get<Mode>(args.problem_shape_mnkl)),
        partition,
        registers};
  }
};

template <template <class> class Function, class ElementOut>
using Compute = fusion::Sm90Compute<Function, ElementOut, float, cutlass::FloatRoundStyle::round_to_nearest>;

template <class Fragment>
struct ApplyGlobalScales {
  CUTLASS_DEVICE Fragment operator()(Fragment acc, Fragment const& of_a, Fragment const& of_b) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kElements; ++i) acc[i] = acc[i] * of_a[i] * of_b[i];
    return acc;
  }
};

// The `acc`, `gate` or `up` of block-scaled operands, for a thread block's tile of `Rows` x `Columns`.
template <int Rows, int Columns, class Sums = fusion::Sm90AccFetch, int ScaleOfB = kScaleOfB>
using ScaledAccumulator =
    fusion::Sm90EVT<Compute<ApplyGlobalScales, float>, Sums, Vector<kScaleOfA, kPerRow, Rows>,
                    Vector<ScaleOfB, kPerColumn, Columns>>;

template <class Epilogue>
struct Expression {
  template <class Fragment>
  struct Function {
    template <class... Fragments>
    CUTLASS_DEVICE Fragment operator()(Fragment acc, Fragments const&... operands) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Fragment::kElements; ++i) acc[i] = Epilogue::apply(acc[i], operands[i]...);
      return acc;
    }
  };
};

// The root. Its children are `acc`, or `gate` and `up`, and then the operands of `Epilogue`.
template <class Epilogue, class ElementD>
using Evaluate = Compute<Expression<Epilogue>::template Function, ElementD>;

template <class Unbound, class = void>
struct Binder {
  static typename Unbound::Arguments bind(Binding const&) { return {}; }
};

template <class Leaf>
struct Binder<Leaf, cute::void_t<decltype(&Leaf::bind)>> : Leaf {};

template <class Operation, class... Children>
struct Binder<fusion::Sm90TreeVisitor<Operation, Children...>> {
  static typename fusion::Sm90TreeVisitor<Operation, Children...>::Arguments bind(Binding const& binding) {
    return {Binder<Children>::bind(binding)..., Binder<Operation>::bind(binding)};
  }
};

}  // namespace cutjit::builder
