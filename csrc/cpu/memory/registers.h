// Strips so short that one is read whole into registers.
//
// Each size is compiled apart, since a loop over so few vectors would cost more than they do.
#pragma once

#include "cpu/memory/prefetch.h"
#include "cpu/memory/view.h"
#include "cpu/simd/transpose.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C, bool Rows>
inline constexpr int64_t kRegisterVectors = kInstructionSet.register_vectors(Rows, sizeof(C));

// Where vector `i` of a strip's N begins. A row's last overlaps the one before.
template <size_t N, class C, bool Rows>
int64_t vector_start(size_t i, int64_t length) {
  return !Rows ? i : i + 1 < N ? i * kLanes<C> : length - kLanes<C>;
}

template <size_t N, class C, bool Rows>
Vecs<C, N> read_strip(View<C, Rows> view, Strip strip, int64_t length) {
  return tabulate<N>([&](size_t i) { return view(strip)(vector_start<N, C, Rows>(i, length)); });
}

template <size_t N, class C, bool Rows>
void write_strip(View<C, Rows> view, Strip strip, int64_t length, const Vecs<C, N>& vectors) {
  unroll<N>([&](size_t i) {
    store(view.address(strip, vector_start<N, C, Rows>(i, length)), vectors[i]);
  });
}

// Columns that may be interleaved, which is to lie as rows do: each line right after the one
// before.
template <class C>
struct ShortColumns {
  View<C, false> view;
  bool is_interleaved = false;
};

template <size_t N, class C>
Vecs<C, N> read_strip(ShortColumns<C> columns, Strip strip, int64_t length) {
  if (!columns.is_interleaved) return read_strip<N>(columns.view, strip, length);
  const C* const first = columns.view.data + strip.number * N * kLanes<C>;
  return transpose_matrices<N>(
      tabulate<N>([&](size_t i) { return load_blocks<C>(first + i * kBlock<C>, N * kBlock<C>); }));
}

template <size_t N, class C>
void write_strip(ShortColumns<C> columns, Strip strip, int64_t length, const Vecs<C, N>& vectors) {
  if (!columns.is_interleaved) return write_strip(columns.view, strip, length, vectors);
  C* const first = columns.view.data + strip.number * N * kLanes<C>;
  const Vecs<C, N> lines = transpose_matrices<kBlock<C>>(vectors);
  unroll<N>([&](size_t i) { store_blocks(first + i * kBlock<C>, N * kBlock<C>, lines[i]); });
}

template <size_t N, class C, bool Rows, class Body, class... Prefetches>
SOFTMAX_EXT_LOOP void each_strip_of(int64_t count, const Body body, const Prefetches... ahead) {
  for (int64_t number = 0; number < count; ++number) {
    unroll<N>([&](size_t i) {
      (ahead.template touch<1>(number, i * (Rows ? kLanes<C> : 1), number * N + i), ...);
    });
    body.template operator()<N>(Strip{.number = number, .is_last = !Rows && number + 1 == count});
  }
}

// body<N>(strip) for `count` strips of `length` elements, which are N vectors and at most `Most`.
template <class C, bool Rows, int64_t Most = kRegisterVectors<C, Rows>>
void each_short_strip(int64_t count, int64_t length, const auto& body, const auto&... ahead) {
  if constexpr (Most > 1) {
    if (length <= (Most - 1) * (Rows ? kLanes<C> : 1))
      return each_short_strip<C, Rows, Most - 1>(count, length, body, ahead...);
  }
  each_strip_of<Most, C, Rows>(count, body, ahead...);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
