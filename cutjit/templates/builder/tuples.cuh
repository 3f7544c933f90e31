// Short cuts through CuTe's tuples, which save the compiler work and change nothing that it emits.
//
// Over half of what a builder's kernel instantiates is tuples, `get` and their traits, nearly all of static
// integers. These give CuTe's own answers in one step. They must be seen before the rest of CuTe.
#pragma once

#include <cute/container/tuple.hpp>

namespace cutjit::builder {

// Has a `type` if element I is among the first four, and is static.
template <size_t I, class... Elements>
struct StaticElement {};

template <class A, class... Rest>
struct StaticElement<0, A, Rest...> : std::enable_if<__is_empty(A), A> {};

template <class A, class B, class... Rest>
struct StaticElement<1, A, B, Rest...> : std::enable_if<__is_empty(B), B> {};

template <class A, class B, class C, class... Rest>
struct StaticElement<2, A, B, C, Rest...> : std::enable_if<__is_empty(C), C> {};

template <class A, class B, class C, class D, class... Rest>
struct StaticElement<3, A, B, C, D, Rest...> : std::enable_if<__is_empty(D), D> {};

}  // namespace cutjit::builder

namespace cute {

template <class... Elements>
struct is_tuple<tuple<Elements...>> : true_type {};

template <auto Value>
struct is_tuple<C<Value>> : false_type {};

// Naming the first element makes these more specialised than CuTe's.
template <size_t I, class First, class... Rest>
CUTE_HOST_DEVICE constexpr typename cutjit::builder::StaticElement<I, First, Rest...>::type get(
    tuple<First, Rest...> const&) noexcept {
  return {};
}

template <size_t I, class First, class... Rest>
CUTE_HOST_DEVICE constexpr typename cutjit::builder::StaticElement<I, First, Rest...>::type get(
    tuple<First, Rest...>&&) noexcept {
  return {};
}

}  // namespace cute
