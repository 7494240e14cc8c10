// The loops over one line of `width` elements, where width is at least one vector.
//
// A line that is no whole number of vectors ends with a vector that overlaps the one before it, so
// nothing outside the line is touched. That vector is computed first, so a line may be updated in
// place.
#pragma once

#include <algorithm>

#include "tuning.h"
#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Two sums that are taken in one pass.
template <class C>
struct Pair {
  Vec<C> first, second;

  SOFTMAX_EXT_INLINE Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
  SOFTMAX_EXT_INLINE Pair operator&(Vec<C> mask) const { return {first & mask, second & mask}; }
};

struct Add {
  template <class V>
  SOFTMAX_EXT_INLINE V operator()(const V& a, const V& b) const {
    return a + b;
  }
};

// May drop a NaN, which the exponentials then find.
struct Larger {
  template <class V>
  SOFTMAX_EXT_INLINE V operator()(const V& a, const V& b) const {
    return clamp_min(a, b);
  }
};

inline constexpr auto kDiscard = [](int64_t, const auto&) {};

// put(at, make(at)) for each vector of the line.
template <class C, class Make, class Put>
SOFTMAX_EXT_INLINE inline void sweep(int64_t width, const Make& make, const Put& put) {
  constexpr int64_t lanes = kLanes<C>;
  const int64_t last = width - lanes;
  const auto tail = make(last);
  int64_t at = 0;
  for (; at + lanes < last; at += 2 * lanes) {
    const auto a = make(at), b = make(at + lanes);
    put(at, a), put(at + lanes, b);
  }
  if (at < last) put(at, make(at));
  put(last, tail);
}

// A sweep that also folds its vectors, lane by lane, onto `start`. The order depends on the width
// alone, and leaving out zeros from a multiple of kUnroll vectors on does not change a sum.
// each_step() is called once for every kUnroll vectors.
template <class C, class Value, class Fold, class Make, class Put, class EachStep>
SOFTMAX_EXT_INLINE inline Value fold_line(int64_t width, const Value& start, const Fold& fold,
                                          const Make& make, const Put& put, EachStep&& each_step) {
  static_assert(kUnroll == 4);
  constexpr int64_t lanes = kLanes<C>, step = kUnroll * lanes;
  const int64_t ragged = width & (lanes - 1), unrolled = width & -step;
  Value total = start, tail = start;
  if (ragged) tail = make(width - lanes);
  int64_t at = 0;
  while (at < unrolled) {
    Value block = start;
    for (const int64_t end = std::min(unrolled, at + kSumBlock * step); at < end; at += step) {
      const Value a = make(at), b = make(at + lanes);
      const Value c = make(at + 2 * lanes), d = make(at + 3 * lanes);
      put(at, a), put(at + lanes, b), put(at + 2 * lanes, c), put(at + 3 * lanes, d);
      block = fold(block, fold(fold(a, b), fold(c, d)));
      each_step();
    }
    total = fold(total, block);
  }
  if (at < width) each_step();
  for (; at + lanes <= width; at += lanes) {
    const Value value = make(at);
    put(at, value);
    total = fold(total, value);
  }
  if (ragged) {
    put(width - lanes, tail);
    // The overlap must not be added twice.
    if constexpr (std::is_same_v<Fold, Add>) {
      tail = tail & (lane_numbers<C>() >= Vec<C>(lanes - ragged));
    }
    total = fold(total, tail);
  }
  return total;
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
