// The arrays from which CUTLASS's grouped kernels read each product's shape, addresses and strides, and the
// kernel that fills them. They are filled on the GPU because that is where the offsets are.
#pragma once

#include "builder/device.cuh"
#include "builder/empty_product.cuh"
#include "builder/scale_tiles.cuh"
#include "common/groups.cuh"

namespace cutjit::builder {

// Hands out consecutive pieces of a workspace. Over a null one it only measures.
struct Arena {
  static constexpr size_t kAlignment = 256;

  void* base;
  size_t used_bytes = 0;

  template <class T>
  void take(T*& array, size_t count) {
    array = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base) + used_bytes);
    used_bytes += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
  }
};

template <class Kernel, class Epilogue>
struct GroupTable {
  using Mainloop = typename Kernel::CollectiveMainloop;
  using ElementD = typename Kernel::ElementD;
  using Shape = typename Kernel::ProblemShape::UnderlyingProblemShape;

  Shape* shapes;
  Sources<Epilogue>* sources;
  uint32_t* a_scale_words;  // With offsets only.
  // The members of these two point to one array each.
  typename Mainloop::Arguments mainloop;
  struct {
    decltype(Kernel::EpilogueArguments::ptr_C) ptr_C;
    decltype(Kernel::EpilogueArguments::ptr_D) ptr_D;
    typename Kernel::StrideC dC;
    typename Kernel::StrideD dD;
  } epilogue;

  void allocate(Arena& arena, int products) {
    auto const take = [&](auto*&... arrays) { (arena.take(arrays, products), ...); };
    take(shapes, sources, epilogue.ptr_C, epilogue.ptr_D, epilogue.dC, epilogue.dD);
    for_each_b<Epilogue>(mainloop, {}, [&](auto& own, Call const&) {
      take(own.ptr_A, own.ptr_B, own.dA, own.dB);
      if constexpr (kIsBlockScaled<Mainloop> || kIsBlockwise<Mainloop>)
        take(own.ptr_SFA, own.ptr_SFB, own.layout_SFA, own.layout_SFB);
    });
  }

  CUTE_DEVICE void describe(int product, CallOf<Epilogue> const& given) const {
    CallOf<Epilogue> const call = for_mma<Kernel>(given);
    auto const& [problem, in] = static_cast<Call const&>(call);
    EpilogueOperand const c = source_matrix<Epilogue, ElementD>(call);
    // Without rows, a product has no tiles, and CUTLASS looks no further.
    Shape const shape{problem.k > 0 && problem.n > 0 ? int(problem.m) : 0, int(problem.n), int(problem.k)};
    shapes[product] = shape;
    sources[product] = sources_of<Epilogue>(call);
    set(epilogue.ptr_C[product], c.pointer);
    set(epilogue.ptr_D[product], in.d);
    epilogue.dC[product] = element_strides<ElementD, typename Kernel::InternalStrideC>(c.strides);
    epilogue.dD[product] = element_strides<ElementD, typename Kernel::InternalStrideD>(problem.d);
    for_each_b<Epilogue>(mainloop, call, [&](auto const& arrays, Call const& own) {
      describe_operands(arrays, product, shape, own);
    });
  }

 private:
  template <class Element>
  CUTE_DEVICE static void set(Element*& entry, void* pointer) {
    entry = static_cast<Element*>(pointer);
  }

  template <class Arrays>
  CUTE_DEVICE static void describe_operands(Arrays const& arrays, int product, Shape shape,
                                            Call const& call) {
    auto const& [problem, in] = call;
    set(arrays.ptr_A[product], in.a.data);
    set(arrays.ptr_B[product], in.b.data);
    arrays.dA[product] =
        element_strides<typename Kernel::ElementA, typename Kernel::InternalStrideA>(problem.a.data);
    arrays.dB[product] =
        element_strides<typename Kernel::ElementB, typename Kernel::InternalStrideB>(problem.b.data);
    if constexpr (kIsBlockScaled<Mainloop> || kIsBlockwise<Mainloop>) {
      set(arrays.ptr_SFA[product], in.a.scales);
      set(arrays.ptr_SFB[product], in.b.scales);
    }
    if constexpr (kIsBlockScaled<Mainloop>) {
      arrays.layout_SFA[product] = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(shape);
      arrays.layout_SFB[product] = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(shape);
    } else if constexpr (kIsBlockwise<Mainloop>) {
      arrays.layout_SFA[product] =
          with_strides(Mainloop::ScaleConfig::tile_atom_to_shape_SFA(shape), problem.a.scales);
      arrays.layout_SFB[product] =
          with_strides(Mainloop::ScaleConfig::tile_atom_to_shape_SFB(shape), problem.b.scales);
    }
  }
};

template <class Kernel, class Epilogue, Grouping Kind>
struct GroupSetup {
  GroupList<Kind, CallOf<Epilogue>> calls;
  GroupTable<Kernel, Epilogue> table;
};

template <class Kernel, class Epilogue, class Parts>
CUTE_DEVICE void set_up_product(GroupTable<Kernel, Epilogue> const& table, int product,
                                CallOf<Epilogue> const& call) {
  if (blockIdx.x == 0 && threadIdx.x == 0) table.describe(product, call);
  if (call.problem.k == 0) write_empty_product<Epilogue, typename Kernel::ElementD, Parts>(call);
}

// The grid's y counts groups; along x, blocks share a group's copying.
template <class Kernel, class Epilogue, class Parts, Grouping Kind>
__global__ void set_up_groups(__grid_constant__ GroupSetup<Kernel, Epilogue, Kind> const setup) {
  auto const& [calls, table] = setup;
  int const group = blockIdx.y;
  CallOf<Epilogue> const& call = calls[group];
  if constexpr (Kind == Grouping::kList) {
    int product = 0;
    for (int earlier = 0; earlier < group; ++earlier) product += calls[earlier].problem.batch;
    for (int batch = 0; batch < call.problem.batch; ++batch) {
      set_up_product<Kernel, Epilogue, Parts>(table, product + batch, batch_of<Epilogue>(call, batch));
    }
  } else {
    auto const [first, end] = rows_of_group(call, group);
    int const rows = end - first;
    CallOf<Epilogue> product = rows_of<Epilogue, Parts>(batch_of<Epilogue>(call, group), first, rows);
    if constexpr (kIsBlockScaled<typename Kernel::CollectiveMainloop>) {
      auto const tiles = ScaleTiles::of<typename Kernel::CollectiveMainloop>(call.problem.k);
      uint32_t* const own = table.a_scale_words + tiles.first_word(first, group);
      retile_scales(tiles, static_cast<uint32_t const*>(call.arguments.a.scales), first, rows, own);
      product.arguments.a.scales = own;
    } else if constexpr (kIsBlockwise<typename Kernel::CollectiveMainloop>) {
      advance(product.arguments.a.scales, first * call.problem.a.scales.row);
    }
    set_up_product<Kernel, Epilogue, Parts>(table, group, product);
  }
}

}  // namespace cutjit::builder
