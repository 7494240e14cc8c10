// A tile's values, as kernels address them.
#pragma once

#include "tuning.h"
#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Strands in a tensor or in scratch. In rows, a strand's elements are neighbours.
template <class C, bool Rows>
struct Strands {
  C* data;
  int64_t pitch;  // Rows: from one strand to the next. Columns: from one element to the next.

  // strand(at) loads the vector at an element, and strand(at, vector) stores it.
  struct Strand {
    C* data;
    int64_t step;

    SOFTMAX_EXT_INLINE Vec<C> operator()(int64_t at) const {
      return load<C>(data + (Rows ? at : at * step));
    }
    SOFTMAX_EXT_INLINE void operator()(int64_t at, Vec<C> vector) const {
      store(data + (Rows ? at : at * step), vector);
    }
  };

  SOFTMAX_EXT_INLINE Strand operator()(int64_t strand) const {
    return {data + strand * (Rows ? pitch : kLanes<C>), pitch};
  }
};

// Memory that a later pass will need. A pass prefetches as much of it as it computes,
// into the L2 cache, since the tile in hand fills L1.
template <class C, bool Rows>
struct Lookahead {
  uintptr_t address;
  int64_t strand_bytes, element_bytes;

  template <int Vectors>
  SOFTMAX_EXT_INLINE void touch(int64_t strand, int64_t at) const {
    // Vectors of a row share cache lines.
    constexpr int stride = Rows ? kCacheLineBytes / sizeof(C) : 1,
                  span = Vectors * (Rows ? kLanes<C> : 1);
#pragma GCC unroll 4
    for (int i = 0; i < span; i += stride) {
      __builtin_prefetch(
          reinterpret_cast<void*>(address + strand * strand_bytes + (at + i) * element_bytes),
          /*rw=*/0, /*locality=*/2);
    }
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
