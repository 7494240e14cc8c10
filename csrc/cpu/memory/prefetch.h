// Memory that a later pass will need.
#pragma once

#include "cpu/simd/vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A pass prefetches as much as it computes, by default into the L2 cache, since the tile in hand
// fills L1. Prefetching more than memory can deliver gains nothing, so a tile's operands are shared
// out among its passes. T is at least as wide as their elements.
template <class C, class T = C>
struct Prefetch {
  uintptr_t address;
  int64_t strip_bytes, element_bytes;  // From one to the next.
  // Instead, a span of memory is fetched in order, by this much for each vector of columns done.
  int64_t span_bytes = 0;

  // One that stays on `cached` memory.
  static Prefetch none(const void* cached) { return {reinterpret_cast<uintptr_t>(cached), 0, 0}; }

  template <class Narrow>
  Prefetch<C, Narrow> of() const {
    return {address, strip_bytes, element_bytes, span_bytes};
  }

  // For memory whose elements are twice as wide as C, the half that this one leaves out.
  Prefetch second_half() const {
    return {address + sizeof(Vec<C>), strip_bytes, element_bytes, span_bytes};
  }

  template <int Vectors, Cache Into = kL2>
  void touch(int64_t strip, int64_t at, int64_t done = 0) const {
    const uintptr_t first = address + strip * strip_bytes + at * element_bytes + done * span_bytes;
    constexpr size_t lines = (Vectors * kLanes<C> * sizeof(T) - 1) / kCacheLineBytes + 1;
    unroll<lines>([&](size_t i) { prefetch_line<Into>(first + i * kCacheLineBytes); });
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
