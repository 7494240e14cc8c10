// The inner loop for plain rows, in which three of them advance together: a later row is scanned
// for its peak, one is summed, and an earlier one is written. So loads, arithmetic and stores
// overlap, and nothing waits for a row's lanes to be folded.
//
// The stages are a class with these members, where f(at) gives a row's vector at an element:
//   logits(row)                 f, whose peak is wanted; not every kernel has one
//   terms(row, peak)            f, which is summed, and may give a Pair
//   keep(row)                   takes (at, term)
//   statistic(sum)              what result() needs of the sum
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

// The rows between one stage and the next.
template <class C>
int64_t pipeline_lag(int64_t length) {
  return length <= kShortRowVectors * kLanes<C> ? kMaxLag : 1;
}

// The first stage prefetches `ahead`.
template <bool Short, class C, class T, class Stages>
__attribute__((noinline)) void pipeline(const Stages stages, const int64_t count,
                                        const int64_t length, const RowsOf<C, T> result,
                                        const bool streams, const auto... ahead) {
  using Sum = decltype(stages.terms(0, Vec<C>())(0));
  constexpr bool has_peaks = requires { stages.logits(0); };
  constexpr int64_t lanes = kLanes<C>, step = kUnroll * lanes, ring = 4 * kMaxLag;
  const int64_t lag = Short ? kMaxLag : 1, last = length - lanes;
  const int64_t steps_end = lanes + (last - 1) / step * step;
  const Vec<C> fresh = RowSweep<C>::fresh_lanes(length);
  Vec<C> peaks[ring], statistics[ring];
  Outlet<C, T> outlet(result.data, result.pitch, count, length, streams);
  const auto lines_to_write = streams ? Lookahead<C>::none(peaks) : result.lookahead();

  const auto advance = [&](int64_t row, auto scans, auto sums, auto writes) SOFTMAX_EXT_INLINE {
    const int64_t later = row + lag, earlier = row - lag;
    const auto term = stages.terms(row, peaks[row & (ring - 1)]);
    const auto keep = stages.keep(row);
    const auto make =
        stages.result(earlier, peaks[earlier & (ring - 1)], statistics[earlier & (ring - 1)]);
    Vec<C> peak(-kInfinity<C>);
    const auto lead = [&]<int N>(int64_t at) SOFTMAX_EXT_INLINE {
      if (has_peaks ? bool(scans) : bool(sums))
        (ahead.template touch<N, kL1>(has_peaks ? later : row, at), ...);
      if constexpr (has_peaks) {
        if (scans)
          peak =
              Larger()(peak, unrolled<N, lanes>(at, stages.logits(later), kDiscard({}), Larger()));
      }
    };
    const auto visit = [&]<int N>(int64_t at, Sum& sum) SOFTMAX_EXT_INLINE {
      lead.template operator()<N>(at);
      if (writes)
        lines_to_write.template touch<N, kL1>(earlier, at), outlet.template put<N>(at, make);
      if (sums) sum = sum + unrolled<N, lanes>(at, term, keep, Add());
    };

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
  constexpr std::true_type on;
  constexpr std::false_type off;
  for (int64_t row = -lag; row < count + lag; ++row) {
    for (; row >= lag && row + lag < count; ++row) advance(row, on, on, on);
    if (has_peaks && row + lag < count) advance(row, on, off, off);
    if (row >= 0 && row < count) advance(row, off, on, off);
    if (row >= lag) advance(row, off, off, on);
  }
  if (streams) finish_streaming();
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
