// The compiler's own vectors, and loops that it unrolls.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// For hot loops. Each is compiled alone, with all that it calls inlined, which keeps vectors in
// registers. They take their arguments by value, so that stores cannot alias them.
#define SOFTMAX_EXT_LOOP __attribute__((noinline, flatten))

namespace softmax_ext::cpu::CPU_CAPABILITY {

using std::bit_cast;

enum Cache { kL2 = 2, kL1 = 3 };  // As __builtin_prefetch names them.

template <Cache Into>
void prefetch_line(uintptr_t address) {
  asm volatile("");  // Or gcc drops the calls to a function that only prefetches.
  __builtin_prefetch(reinterpret_cast<void*>(address), /*rw=*/0, Into);
}

// For shuffles and bit arithmetic at any width.
template <class T, int N>
struct NativeOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T))));
};

// The N lanes that `pick(lane)` names, counting through `a` and on into `b`.
template <int N, class V, class Pick>
auto shuffle(V a, V b, Pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(a, b, Pick{}(I)...);
  }(std::make_integer_sequence<int, N>());
}

// body(0), body(1) and so on.
template <size_t N>
void unroll(const auto& body) {
  [&]<size_t... I>(std::index_sequence<I...>) { (body(I), ...); }(std::make_index_sequence<N>());
}

// The array of element(0), element(1) and so on.
template <size_t N>
auto tabulate(const auto& element) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return std::array<decltype(element(0)), N>{element(I)...};
  }(std::make_index_sequence<N>());
}

// The array of formula(an element of each array).
template <class First, size_t N>
auto map(const auto& formula, const std::array<First, N>& first, const auto&... others) {
  return tabulate<N>([&](size_t i) { return formula(first[i], others[i]...); });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
