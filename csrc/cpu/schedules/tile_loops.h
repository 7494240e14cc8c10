// The inner loops over a tile's strips, in the order that suits each orientation.
//
// `write` stores a source in a view. `fold` takes a source of N vectors, and folds each line into N
// statistics. It may keep the first vector in a view on the way.
//
// The order of additions depends on the length alone, and trailing zeros may be left out from a
// multiple of kStep elements on, or in short rows from any vector on. An accumulator takes
// kSumBlock additions and then joins the total, which bounds the rounding error.
#pragma once

#include <algorithm>

#include "cpu/memory/view.h"
#include "cpu/simd/transpose.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// In place of a view, for a pass that keeps nothing.
struct Discard {};

// Stores the first vector of each value, side by side.
template <class Kept>
void keep(const Kept& kept, Strip strip, int64_t at, const auto& values) {
  if constexpr (!std::is_same_v<Kept, Discard>) {
    store(kept.address(strip, at), map([](const auto& value) { return value[0]; }, values));
  }
}

// N neighbouring vectors of a row, folded. All are made before any is kept, so they overlap.
template <int N, class C>
auto fold_vectors(Strip row, int64_t at, const auto& make, const auto& kept, const auto& fold) {
  const auto values = tabulate<N>([&](int64_t i) { return make(at + i * kLanes<C>); });
  keep(kept, row, at, values);
  return fold_in_pairs<N>(values.data(), fold);
}

// One row after another. A row is at least a vector long. If it is no whole number of vectors, its
// last one overlaps the one before, so nothing outside it is touched. That vector is made first, so
// a row may be updated in place.
template <class C>
struct RowLoops {
  static constexpr int64_t kSpan = kLanes<C>, kStep = kUnroll * kSpan;
  int64_t strips, length;
  bool is_short;  // Short rows take the simplest loop, and overlap with each other instead.

  // For each lane of the vector at `at`, the number of its element.
  static Vec<C> position(int64_t at) { return Vec<C>(at) + lane_numbers<C>(); }

  SOFTMAX_EXT_LOOP void write(const auto result, const auto source, const auto... ahead) const {
    const int64_t count = strips, last = length - kSpan, pairs_end = is_short ? 0 : last - kSpan;
    for (int64_t row = 0; row < count; ++row) {
      const auto make = source(Strip{row});
      const auto target = result.address({row}, 0);
      const Vec<C> tail = make(last);
      int64_t at = 0;
      for (; at < pairs_end; at += 2 * kSpan) {
        (ahead.template touch<2>(row, at), ...);
        store(target + at, std::array{make(at), make(at + kSpan)});
      }
      for (; at < last; at += kSpan) {
        (ahead.template touch<1>(row, at), ...);
        store(target + at, make(at));
      }
      store(target + last, tail);
    }
  }

  template <size_t N>
  SOFTMAX_EXT_LOOP void fold(PerLine<C>* results, const Vecs<C, N> start, const auto fold,
                             const auto source, const auto kept, const auto... ahead) const {
    const RowLoops self = *this;
    union Room {
      Room() {}  // Vec's constructor would clear them all.
      Vecs<C, N> rows[kMaxTileRows + 3];
    } room;
    const auto each_row = [&]<bool Short>() {
      for (int64_t row = 0; row < self.strips; ++row) {
        room.rows[row] =
            self.fold_row<Short>({row}, start, fold, source(Strip{row}), kept, ahead...);
      }
    };
    is_short ? each_row.template operator()<true>() : each_row.template operator()<false>();
    // Four rows share the shuffles that fold their lanes.
    unroll<3>([&](int64_t spare) { room.rows[self.strips + spare] = start; });
    for (int64_t row = 0; row < self.strips; row += 4) {
      unroll<N>([&](size_t n) {
        fold_each(results[n] + row, tabulate<4>([&](size_t i) { return room.rows[row + i][n]; }),
                  fold);
      });
    }
  }

  template <bool Short, class Value, class Fold>
  Value fold_row(Strip row, const Value& start, const Fold& fold, const auto& make,
                 const auto& kept, const auto&... ahead) const {
    const int64_t last = length - kSpan, steps_end = Short ? 0 : length & -kStep;
    const bool has_tail = Short || steps_end < length;
    Value total = start, tail = start;
    if (has_tail) {
      (ahead.template touch<1>(row.number, last), ...);
      tail = make(last);
    }
    int64_t at = 0;
    while (at < steps_end) {
      Value block = start;
      const int64_t end = std::min(steps_end, at + kSumBlock * kStep);
      do {
        (ahead.template touch<kUnroll>(row.number, at), ...);
        block = fold(block, fold_vectors<kUnroll, C>(row, at, make, kept, fold));
      } while ((at += kStep) < end);
      total = fold(total, block);
    }
    for (; at < last; at += kSpan) {
      (ahead.template touch<1>(row.number, at), ...);
      total = fold(total, fold_vectors<1, C>(row, at, make, kept, fold));
    }
    if (!has_tail) return total;
    keep(kept, row, last, std::array<Value, 1>{tail});
    // The overlap must not be added twice.
    return fold(total, std::is_same_v<Fold, Add> ? tail & tail_mask<C>(length) : tail);
  }
};

// A few strips advance together, through kSumBlock elements, and then the next few do. So their
// sums stay in registers, and memory is followed a slab at a time.
template <class C>
struct ColumnLoops {
  static constexpr int64_t kSpan = 1, kStep = 1;
  int64_t strips, length;
  int64_t whole;  // The strips before one that overlaps its neighbour, or all of them.

  static Vec<C> position(int64_t at) { return Vec<C>(at); }

  SOFTMAX_EXT_LOOP void write(const auto result, const auto source, const auto... ahead) const {
    each_group([&](Strip first, int64_t begin, int64_t end, const auto& make) {
      for (int64_t at = begin; at < end; ++at) result.put(first, at, make(at));
    }, source, ahead...);
  }

  template <size_t N>
  SOFTMAX_EXT_LOOP void fold(PerLine<C>* results, const Vecs<C, N> start, const auto fold,
                             const auto source, const auto kept, const auto... ahead) const {
    each_group([&](Strip first, int64_t begin, int64_t end, const auto& make) {
      decltype(make(0)) blocks;
      unroll<std::tuple_size_v<decltype(blocks)>>([&](size_t i) { blocks[i] = start; });
      for (int64_t at = begin; at < end; ++at) {
        const auto values = make(at);
        keep(kept, first, at, values);
        blocks = map(fold, blocks, values);
      }
      unroll<std::tuple_size_v<decltype(blocks)> * N>([&](size_t i) {
        C* const total = results[i % N] + (first.number + i / N) * kLanes<C>;
        store(total,
              begin == 0 ? blocks[i / N][i % N] : fold(load<C>(total), blocks[i / N][i % N]));
      });
    }, source, ahead...);
  }

  // body(first, begin, end, make) for a few strips and at most kSumBlock elements. make(at) gives
  // the source's value in each of the strips.
  void each_group(const auto& body, const auto& source, const auto&... ahead) const {
    const ColumnLoops self = *this;
    for (int64_t begin = 0; begin < self.length; begin += kSumBlock) {
      const int64_t end = std::min(self.length, begin + kSumBlock);
      const auto group = [&]<int N>(int64_t first) {
        const bool is_last = N == 1 && first == self.whole;
        const auto values =
            tabulate<N>([&](int64_t i) { return source(Strip{first + i, 0, is_last}); });
        const int64_t done = begin * self.strips + first * (end - begin);
        body(Strip{first, 0, is_last}, begin, end, [&](int64_t at) {
          (ahead.template touch<N>(first, at, done + (at - begin) * N), ...);
          return map([&](const auto& value) { return value(at); }, values);
        });
      };
      int64_t first = 0;
      if constexpr (!kInstructionSet.is_emulated) {
        for (; first + kUnroll <= self.whole; first += kUnroll)
          group.template operator()<kUnroll>(first);
      }
      for (; first < self.strips; ++first) group.template operator()<1>(first);
    }
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
