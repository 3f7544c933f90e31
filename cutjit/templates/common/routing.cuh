// Follows a call's `Routing`. The host cannot check indices, so no value of theirs leads outside an operand.
#pragma once

#include "common/epilogue.cuh"

namespace cutjit {

// Bypasses the L1, so that a guess made before the wait for the previous grid leaves no stale copy there.
__device__ __forceinline__ int64_t index_at(Indices const& indices, int64_t place) {
  if (indices.bytes == 8) return static_cast<int64_t const volatile*>(indices.pointer)[place];
  return static_cast<int32_t const volatile*>(indices.pointer)[place];
}

inline constexpr int kNoGroup = -1;

// kNoGroup, if the id or what the map makes of it is out of range.
__device__ __forceinline__ int group_of_id(Routing const& routing, int64_t id, int groups) {
  if (routing.map.pointer) id = uint64_t(id) < uint64_t(routing.map.count) ? index_at(routing.map, id) : -1;
  return uint64_t(id) < uint64_t(groups) ? int(id) : kNoGroup;
}

// Of an indexed A, whose indices have 32 bits.
__device__ __forceinline__ uint32_t row_of_a(Routing const& routing, int row) {
  return min(max(static_cast<int32_t const*>(routing.a_rows.pointer)[row], 0), int(routing.a_height) - 1);
}

template <bool IsRouted, class Base>
using RoutedIf = std::conditional_t<IsRouted, WithRouting<Base>, Base>;

// From the arguments that `cutjit_launch` was given.
template <class Epilogue>
Routing routing_of(void const* arguments) {
  return static_cast<WithRouting<ArgumentsOf<Epilogue>> const*>(arguments)->routing;
}

}  // namespace cutjit
