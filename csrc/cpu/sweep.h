// The inner loops over a tile's strands, in the order that suits each orientation.
//
// formula(strand)(at) gives the vector at an element, and keep(strand)(at, vector) takes it. `map`
// does just that. `fold` also folds each line onto `start`, and stores the result for its slot.
//
// The order of additions depends on the length alone, and trailing zeros may be left out from a
// multiple of kStep elements on, or in short rows from any vector on. An accumulator takes
// kSumBlock additions and then joins the total, which bounds the rounding error.
#pragma once

#include <algorithm>

#include "scratch.h"
#include "strands.h"
#include "transpose.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// The `keep` of a pass that stores nothing.
inline constexpr auto kDiscard = [](Strand) { return [](int64_t, const auto&) {}; };

// Two sums that are taken in one pass, into two statistics.
template <class T>
struct Pair {
  T first, second;

  SOFTMAX_EXT_INLINE Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
  SOFTMAX_EXT_INLINE Pair operator&(T mask) const { return {first & mask, second & mask}; }
};

// body(value's vector, the same of each of `others`) for each vector of a value.
template <class Body, class First, class... Others>
SOFTMAX_EXT_INLINE inline void each_part(const Body& body, First&& first, Others&&... others) {
  if constexpr (requires { first.second; }) {
    body(first.first, others.first...), body(first.second, others.second...);
  } else {
    body(first, others...);
  }
}

// The array of element(0), element(1) and so on.
template <size_t N, class Element>
SOFTMAX_EXT_INLINE inline auto tabulate(const Element& element) {
  return [&]<size_t... I>(std::index_sequence<I...>) SOFTMAX_EXT_INLINE {
    return std::array{element(I)...};
  }(std::make_index_sequence<N>());
}

// Room for values that are set before they are read, which Vec's constructor would clear.
template <class Value, int64_t N>
union Uninitialised {
  SOFTMAX_EXT_INLINE Uninitialised() {}
  Value at[N];
};

template <int N, class Value, class Fold>
SOFTMAX_EXT_INLINE inline Value in_pairs(const Value* values, const Fold& fold) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    return fold(in_pairs<N / 2>(values, fold), in_pairs<N - N / 2>(values + N / 2, fold));
  }
}

// N vectors, `Span` elements apart, folded. All are made before any is kept, so they overlap.
template <int N, int64_t Span, class Make, class Put, class Fold>
SOFTMAX_EXT_INLINE inline auto unrolled(int64_t at, const Make& make, const Put& put,
                                        const Fold& fold) {
  return [&]<int... I>(std::integer_sequence<int, I...>) SOFTMAX_EXT_INLINE {
    const std::array v{make(at + I * Span)...};
    (put(at + I * Span, v[I]), ...);
    return in_pairs<N>(v.data(), fold);
  }(std::make_integer_sequence<int, N>());
}

// One row after another. A row is at least a vector long. If it is no whole number of vectors, its
// last one overlaps the one before, so nothing outside it is touched. That vector is made first, so
// a row may be updated in place.
template <class C>
struct RowSweep {
  static constexpr int64_t kSpan = kLanes<C>, kStep = kUnroll * kSpan;
  int64_t strands, length;
  bool is_short;  // Short rows take the simplest loop, and overlap with each other instead.

  // For each lane of the vector at `at`, the number of its element.
  SOFTMAX_EXT_INLINE static Vec<C> position(int64_t at) { return Vec<C>(at) + lane_numbers<C>(); }

  // A mask of the lanes of a row's last vector that do not overlap the one before.
  SOFTMAX_EXT_INLINE static Vec<C> fresh_lanes(int64_t length) {
    return position(length - kSpan) >= Vec<C>((length - 1) & -kSpan);
  }

  template <class Formula, class Keep, class... Lookaheads>
  __attribute__((noinline)) void map(const Formula formula, const Keep keep,
                                     const Lookaheads... ahead) const {
    const int64_t count = strands, last = length - kSpan;
    const auto each_row = [&]<bool Short>() SOFTMAX_EXT_INLINE {
      for (int64_t strand = 0; strand < count; ++strand) {
        const auto make = formula(Strand{strand});
        const auto put = keep(Strand{strand});
        const auto tail = make(last);
        int64_t at = 0;
        for (; !Short && at + kSpan < last; at += 2 * kSpan) {
          (ahead.template touch<2>(strand, at), ...);
          unrolled<2, kSpan>(at, make, put, Add());
        }
        for (; at < last; at += kSpan) {
          (ahead.template touch<1>(strand, at), ...);
          put(at, make(at));
        }
        put(last, tail);
      }
    };
    is_short ? each_row.template operator()<true>() : each_row.template operator()<false>();
  }

  // One row, folded into a vector.
  template <bool Short, class Value, class Fold, class Make, class Put, class... Lookaheads>
  SOFTMAX_EXT_INLINE Value fold_row(int64_t strand, const Value& start, const Fold& fold,
                                    const Make& make, const Put& put,
                                    const Lookaheads&... ahead) const {
    const int64_t last = length - kSpan, steps_end = Short ? 0 : length & -kStep;
    const bool has_tail = Short || steps_end < length;
    Value total = start, tail = start;
    if (has_tail) {
      (ahead.template touch<1>(strand, last), ...);
      tail = make(last);
    }
    int64_t at = 0;
    while (at < steps_end) {
      Value block = start;
      const int64_t end = std::min(steps_end, at + kSumBlock * kStep);
      do {
        (ahead.template touch<kUnroll>(strand, at), ...);
        block = fold(block, unrolled<kUnroll, kSpan>(at, make, put, fold));
      } while ((at += kStep) < end);
      total = fold(total, block);
    }
    for (; at < last; at += kSpan) {
      (ahead.template touch<1>(strand, at), ...);
      total = fold(total, unrolled<1, kSpan>(at, make, put, fold));
    }
    if (!has_tail) return total;
    put(last, tail);
    // The overlap must not be added twice.
    if constexpr (std::is_same_v<Fold, Add>) tail = tail & fresh_lanes(length);
    return fold(total, tail);
  }

  template <class Results, class Value, class Fold, class Formula, class Keep, class... Lookaheads>
  __attribute__((noinline)) void fold(Results results, const Value start, const Fold fold,
                                      const Formula formula, const Keep keep,
                                      const Lookaheads... ahead) const {
    const int64_t count = strands;
    const RowSweep self = *this;
    Uninitialised<Value, kMaxTileRows + 3> partials;
    const auto each_row = [&]<bool Short>() SOFTMAX_EXT_INLINE {
      for (int64_t strand = 0; strand < count; ++strand) {
        partials.at[strand] = self.fold_row<Short>(strand, start, fold, formula(Strand{strand}),
                                                   keep(Strand{strand}), ahead...);
      }
    };
    is_short ? each_row.template operator()<true>() : each_row.template operator()<false>();
    // Four rows share the shuffles that fold their lanes.
    for (int64_t spare = 0; spare < 3; ++spare) partials.at[count + spare] = start;
    for (int64_t strand = 0; strand < count; strand += 4) {
      const Value* four = partials.at + strand;
      each_part([&](C* statistic, auto... vectors) SOFTMAX_EXT_INLINE {
        fold_each(statistic + strand, {vectors...}, fold);
      }, results, four[0], four[1], four[2], four[3]);
    }
  }
};

// A few strands advance together, through kSumBlock elements, and then the next few do. So their
// sums stay in registers, and memory is followed a slab at a time.
template <class C>
struct ColumnSweep {
  static constexpr int64_t kSpan = 1, kStep = 1;
  int64_t strands, length;
  int64_t whole;  // The strands before one that overlaps its neighbour, or all of them.

  SOFTMAX_EXT_INLINE static Vec<C> position(int64_t at) { return Vec<C>(at); }

  template <class Formula, class Keep, class... Lookaheads>
  __attribute__((noinline)) void map(const Formula formula, const Keep keep,
                                     const Lookaheads... ahead) const {
    each_group([&]<int N>(int64_t first, int64_t begin, int64_t end) SOFTMAX_EXT_INLINE {
      advance<N>(first, begin, end, formula, keep, [](int, Vec<C>) {}, ahead...);
    });
  }

  template <class Results, class Value, class Fold, class Formula, class Keep, class... Lookaheads>
  __attribute__((noinline)) void fold(Results results, const Value start, const Fold fold,
                                      const Formula formula, const Keep keep,
                                      const Lookaheads... ahead) const {
    each_group([&]<int N>(int64_t first, int64_t begin, int64_t end) SOFTMAX_EXT_INLINE {
      auto blocks = tabulate<N>([&](size_t) SOFTMAX_EXT_INLINE { return start; });
      advance<N>(first, begin, end, formula, keep,
                 [&](int i, const Value& value) SOFTMAX_EXT_INLINE {
        blocks[i] = fold(blocks[i], value);
      }, ahead...);
#pragma GCC unroll 4
      for (int i = 0; i < N; ++i) {
        each_part([&](C* statistic, Vec<C> part) SOFTMAX_EXT_INLINE {
          C* total = statistic + (first + i) * kLanes<C>;
          store(total, begin == 0 ? part : fold(load<C>(total), part));
        }, results, blocks[i]);
      }
    });
  }

 private:
  // body<N>(first, begin, end) for N strands from `first` on, and at most kSumBlock elements.
  SOFTMAX_EXT_INLINE void each_group(const auto& body) const {
    const ColumnSweep self = *this;
    for (int64_t begin = 0; begin < self.length; begin += kSumBlock) {
      const int64_t end = std::min(self.length, begin + kSumBlock);
      int64_t first = 0;
      for (; first + kUnroll <= self.whole; first += kUnroll)
        body.template operator()<kUnroll>(first, begin, end);
      for (; first < self.strands; ++first) body.template operator()<1>(first, begin, end);
    }
  }

  // Makes and keeps those elements, and hands them to `take` as well.
  template <int N>
  SOFTMAX_EXT_INLINE void advance(int64_t first, int64_t begin, int64_t end, const auto& formula,
                                  const auto& keep, const auto& take, const auto&... ahead) const {
    const auto strand = [&](int64_t i) SOFTMAX_EXT_INLINE {
      return Strand{first + i, N == 1 && first == whole};
    };
    const auto makes = tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return formula(strand(i)); });
    const auto puts = tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return keep(strand(i)); });
    const int64_t done = begin * strands + first * (end - begin);
    for (int64_t at = begin; at < end; ++at) {
      (ahead.template touch<N>(first, at, done + (at - begin) * N), ...);
      unrolled<N, 1>(0, [&](int64_t i) SOFTMAX_EXT_INLINE { return makes[i](at); },
                     [&](int64_t i, const auto& value) SOFTMAX_EXT_INLINE {
        puts[i](at, value), take(i, value);
      }, Add());
    }
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
