// The inner loop for plain rows, in which three advance together: a later row is scanned for its
// peak, one is summed, and an earlier one is written. So loads, arithmetic and stores overlap, and
// nothing waits for a row's lanes to be folded.
//
// A kernel's stages are a class with these members, where f(at) is a row's vector at an element:
//   logits(row)                   f, whose peak is wanted. Without it there is no first stage
//   terms(row, peak)              f, which is summed, and may be a Pair
//   keep(row)                     takes (at, term)
//   statistic(sum)                what result() needs of the sum
//   result(row, peak, statistic)  f, which is written
#pragma once

#include "outlet.h"
#include "sweep.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Rows in a tensor or in scratch, in the dtype that they have there.
template <class C, class T>
struct RowsOf {
  using Compute = C;
  T* data;
  int64_t pitch;

  SOFTMAX_EXT_INLINE auto operator()(int64_t row) const {
    return [first = data + row * pitch](int64_t at)
               SOFTMAX_EXT_INLINE { return load<C>(first + at); };
  }

  Lookahead<C> lookahead() const {
    constexpr int64_t bytes = sizeof(T);
    return {reinterpret_cast<uintptr_t>(data) + kPipelineAheadBytes, pitch * bytes, bytes};
  }
};

// Of N vectors, lane by lane. Inside flow(), clang would look for logits() even where it is not
// called.
template <int N, class C>
SOFTMAX_EXT_INLINE inline Vec<C> largest_logits(const auto& stages, int64_t row, int64_t at) {
  return unrolled<N, kLanes<C>>(at, stages.logits(row), kDiscard({}), Larger());
}

// Everything comes by value, so that stores cannot alias it.
template <bool Short, class C, class T, class Stages, class... Lookaheads>
__attribute__((noinline)) void flow(const int64_t count, const int64_t length,
                                    const RowsOf<C, T> result, const bool streams,
                                    const Stages stages, const Lookaheads... ahead) {
  using Sum = decltype(stages.terms(0, Vec<C>())(0));
  constexpr bool has_peaks = requires { stages.logits(0); };
  constexpr int64_t lanes = kLanes<C>, step = kUnroll * lanes, ring = 4 * kShortRowLag;
  const int64_t lag = Short ? kShortRowLag : 1, last = length - lanes;
  const int64_t steps_end = lanes + (last - 1) / step * step;
  const Vec<C> fresh = RowSweep<C>::fresh_lanes(length);
  Vec<C> peaks[ring], statistics[ring];  // Of the rows under way.
  Outlet<C, T> outlet(result.data, result.pitch, count, length, streams);
  const auto lines_to_write = streams ? Lookahead<C>::none(peaks) : result.lookahead();

  const auto advance = [&]<bool scans, bool sums, bool writes>(int64_t row) SOFTMAX_EXT_INLINE {
    const int64_t later = row + lag, earlier = row - lag;
    const auto term = stages.terms(row, peaks[row & (ring - 1)]);
    const auto keep = stages.keep(row);
    const auto make =
        stages.result(earlier, peaks[earlier & (ring - 1)], statistics[earlier & (ring - 1)]);
    Vec<C> peak(-kInfinity<C>);
    const auto lead = [&]<int N>(int64_t at) SOFTMAX_EXT_INLINE {
      if constexpr (has_peaks && scans) {
        (ahead.template touch<N, kL1>(later, at), ...);
        peak = Larger()(peak, largest_logits<N, C>(stages, later, at));
      } else if constexpr (!has_peaks && sums) {
        (ahead.template touch<N, kL1>(row, at), ...);
      }
    };
    const auto visit = [&]<int N>(int64_t at, Sum& sum) SOFTMAX_EXT_INLINE {
      lead.template operator()<N>(at);
      if (writes) {
        lines_to_write.template touch<N, kL1>(earlier, at);
        outlet.template put<N>(at, make);
      }
      if (sums) sum = sum + unrolled<N, lanes>(at, term, keep, Add());
    };

    // The first vector and the last, which overlaps the one before, and then those between.
    Sum sum{};
    lead.template operator()<1>(0), lead.template operator()<1>(last);
    if (writes) outlet.begin(make);
    if (sums) {
      const Sum head = term(0), tail = term(last);
      keep(0, head), keep(last, tail);
      sum = head + (tail & fresh);
    }
    int64_t at = lanes;
    // Each level of the sum takes few additions, which bounds the rounding error.
    while (!Short && at < steps_end) {
      Sum blocks{};
      const int64_t blocks_end = std::min(steps_end, at + kSumBlock * kSumBlock * step);
      do {
        Sum block{};
        const int64_t end = std::min(steps_end, at + kSumBlock * step);
        do {
          visit.template operator()<kUnroll>(at, block);
        } while ((at += step) < end);
        blocks = blocks + block;
      } while (at < blocks_end);
      sum = sum + blocks;
    }
    for (; at < last; at += lanes) visit.template operator()<1>(at, sum);
    if (writes) outlet.end(make);
    if (has_peaks && scans) peaks[later & (ring - 1)] = folded(peak, Larger());
    if (sums) {
      each_part([](Vec<C>& part) SOFTMAX_EXT_INLINE { part = folded(part, Add()); }, sum);
      statistics[row & (ring - 1)] = stages.statistic(sum);
    }
  };

  // While the pipeline fills and empties, its stages go one by one.
  for (int64_t row = -lag; row < count + lag; ++row) {
    for (; row >= lag && row + lag < count; ++row)
      advance.template operator()<true, true, true>(row);
    if (has_peaks && row + lag < count) advance.template operator()<true, false, false>(row);
    if (row >= 0 && row < count) advance.template operator()<false, true, false>(row);
    if (row >= lag) advance.template operator()<false, false, true>(row);
  }
}

// Some rows, each longer than a vector, and where their results go.
template <class C, class T>
struct Pipeline {
  int64_t count, length;
  RowsOf<C, T> result;
  bool streams;

  // The rows from one stage to the next.
  int64_t lag() const {
    return !kIsEmulated && length <= kShortRowVectors * kLanes<C> ? kShortRowLag : 1;
  }

  // The first stage prefetches `ahead`.
  void run(const auto& stages, const auto&... ahead) const {
    lag() > 1 ? flow</*Short=*/!kIsEmulated>(count, length, result, streams, stages, ahead...)
              : flow<false>(count, length, result, streams, stages, ahead...);
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
