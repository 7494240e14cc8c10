// A tile's values, as kernels address them.
#pragma once

#include "tuning.h"
#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Which of a tile's strands is meant.
struct Strand {
  int64_t number;
  bool is_last = false;  // Columns that do not fill their last vector need to know.
};

// Strands in a tensor or in scratch. In rows, a strand's elements are neighbours.
template <class C, bool Rows>
struct Strands {
  C* data;
  int64_t pitch;        // Rows: from one strand to the next. Columns: from one element to the next.
  int64_t overlap = 0;  // Columns: the lanes that the last strand shares with the one before.

  // cursor(at) loads the vector at an element, and cursor(at, vector) stores it.
  struct Cursor {
    C* data;
    int64_t step;

    SOFTMAX_EXT_INLINE Vec<C> operator()(int64_t at) const {
      return load<C>(data + (Rows ? at : at * step));
    }
    SOFTMAX_EXT_INLINE void operator()(int64_t at, Vec<C> vector) const {
      store(data + (Rows ? at : at * step), vector);
    }
  };

  SOFTMAX_EXT_INLINE Cursor operator()(Strand strand) const {
    const int64_t start = strand.number * (Rows ? pitch : kLanes<C>);
    return {data + start - (strand.is_last ? overlap : 0), pitch};
  }
};

// A statistic, which has one number for each line, in the lanes of a strand's lines.
template <bool Rows, class C>
SOFTMAX_EXT_INLINE inline Vec<C> statistic_of(const C* statistic, Strand strand) {
  return Rows ? Vec<C>(statistic[strand.number]) : load<C>(statistic + strand.number * kLanes<C>);
}

enum Cache { kL2 = 2, kL1 = 3 };  // As __builtin_prefetch names them.

// Memory that a later pass will need. A pass prefetches as much of it as it computes, by default
// into the L2 cache, since the tile in hand fills L1. Prefetching more than memory can deliver
// gains nothing, so a tile's operands are shared out among its passes.
template <class C>
struct Lookahead {
  uintptr_t address;
  int64_t strand_bytes, element_bytes;  // From one to the next.
  // Instead, a span of memory is fetched in order, by this much for each vector of columns done.
  int64_t span_bytes = 0;

  // One that stays on `cached` memory.
  static Lookahead none(const void* cached) { return {reinterpret_cast<uintptr_t>(cached), 0, 0}; }

  // The same memory, for a pass that takes a tile of rows as one run.
  Lookahead<C> flat() const { return {address, kLanes<C> * element_bytes, 0}; }

  // For memory whose elements are twice as wide as C, the half that this one leaves out.
  Lookahead second_half() const {
    return {address + sizeof(Vec<C>), strand_bytes, element_bytes, span_bytes};
  }

  template <int Vectors, Cache Into = kL2>
  SOFTMAX_EXT_INLINE void touch(int64_t strand, int64_t at, int64_t done = 0) const {
    const uintptr_t first =
        address + strand * strand_bytes + at * element_bytes + done * span_bytes;
#pragma GCC unroll 4
    for (size_t i = 0; i < Vectors * sizeof(Vec<C>); i += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<void*>(first + i), /*rw=*/0, Into);
    }
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
