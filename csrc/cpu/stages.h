// The inner loop for plain rows, in which three segments advance together: a later one is scanned
// for its peak, one is summed, and an earlier one is written. So loads, arithmetic and stores
// overlap, and nothing waits for lanes to be folded.
#pragma once

#include "outlet.h"
#include "segments.h"
#include "sweep.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A kernel's stages replace those of these members that they need. f(at) is a segment's vector at
// an element.
template <class C>
struct Stages {
  static constexpr bool kHasPeaks = false, kKeepsTerms = false;
  static constexpr auto kZeros = [](int64_t) { return Vec<C>(0); };

  // f, whose peak is wanted.
  auto logits(Segment) const { return kZeros; }
  // f, which is summed, and may be a Pair.
  auto terms(Segment, Vec<C> /*peak*/) const { return kZeros; }
  // Takes (at, term).
  auto keep(Segment) const { return kDiscard({}); }
  // One number for the sum of the terms, which is merged with those of the row's other segments.
  SOFTMAX_EXT_INLINE Vec<C> summary(Vec<C> sum) const { return sum; }
  // What result() needs of that.
  SOFTMAX_EXT_INLINE Vec<C> statistic(Vec<C> summary) const { return summary; }
  // f, which is written.
  auto result(Segment, Vec<C> /*peak*/, Vec<C> /*statistic*/) const { return kZeros; }
};

enum Stage { kScans = 1, kSums = 2, kWrites = 4 };

// Three segments of one length, and what is known of them.
template <class C>
struct Step {
  int64_t length;
  Vec<C> fresh;  // See RowSweep::fresh_lanes.
  Segment later, now, earlier;
  Vec<C> peak, earlier_peak, earlier_statistic;
};

template <class C>
struct Findings {
  Vec<C> later_peak, summary;
};

// Takes the active stages through their segments, and calls prefetch<N>(at) for each N vectors.
// A peak is never -inf, so that a segment of only -inf has terms of 0.
template <int Active, bool Short, class C, class Kernel>
SOFTMAX_EXT_INLINE inline Findings<C> advance(const Kernel& stages, const Step<C>& step,
                                              auto& outlet, const auto& prefetch) {
  constexpr bool scans = (Active & kScans) && Kernel::kHasPeaks;
  constexpr bool sums = Active & kSums, writes = Active & kWrites;
  constexpr int64_t lanes = kLanes<C>, stride = kUnroll * lanes;
  const auto logits = stages.logits(step.later);
  const auto term = stages.terms(step.now, step.peak);
  const auto keep = stages.keep(step.now);
  const auto make = stages.result(step.earlier, step.earlier_peak, step.earlier_statistic);
  using Sum = decltype(term(0));

  Vec<C> peak(std::numeric_limits<C>::lowest());
  const auto lead = [&]<int N>(int64_t at) SOFTMAX_EXT_INLINE {
    prefetch.template operator()<N>(at);
    if (scans) peak = Larger()(peak, unrolled<N, lanes>(at, logits, kDiscard({}), Larger()));
  };
  const auto visit = [&]<int N>(int64_t at, Sum& sum) SOFTMAX_EXT_INLINE {
    lead.template operator()<N>(at);
    if (writes) outlet.template put<N>(at, make);
    if (sums) sum = sum + unrolled<N, lanes>(at, term, keep, Add());
  };

  // The first vector and the last, which overlaps the one before, and then those between.
  const int64_t last = step.length - lanes, strides_end = lanes + (last - 1) / stride * stride;
  Sum sum{};
  lead.template operator()<1>(0), lead.template operator()<1>(last);
  if (writes) outlet.begin(make);
  if (sums) {
    const Sum head = term(0), tail = term(last);
    keep(0, head), keep(last, tail);
    sum = head + (tail & step.fresh);
  }
  int64_t at = lanes;
  while (!Short && at < strides_end) {
    Sum block{};
    const int64_t end = sums ? std::min(strides_end, at + kSumBlock * stride) : strides_end;
    do {
      visit.template operator()<kUnroll>(at, block);
    } while ((at += stride) < end);
    sum = sum + block;
  }
  for (; at < last; at += lanes) visit.template operator()<1>(at, sum);
  if (writes) outlet.end(make);
  each_part([](Vec<C>& part) SOFTMAX_EXT_INLINE { part = folded(part, Add()); }, sum);
  return {folded(peak, Larger()), stages.summary(sum)};
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
