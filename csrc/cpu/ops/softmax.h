// Softmax and log-softmax, as formulas over vectors. Every schedule runs an op through these steps:
//   load        one vector of each input -> values. If those are logits, the schedule finds each
//               line's peak, and hands the later steps their Exponentials instead
//   summarize   values -> kSums terms, each of which the schedule sums along the line
//   fold        makes the peak and the sums of each chunk of a long line hold for all of it
//   normalizer  a line's sums -> what finish needs of them, which is found once a line
//   finish      values, normalizer -> the result
#pragma once

#include "cpu/schedules/partials.h"
#include "cpu/simd/elementary.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
struct Exponentials {
  Vec<C> gap, term;  // logit - peak, and exp(gap). The compiler drops the one that is not used.

  static Exponentials of(Vec<C> logit, Vec<C> peak) {
    return {logit - peak, exp_nonpositive(logit - peak)};
  }
};

template <class C>
struct SoftmaxOp {
  static constexpr size_t kSums = 1;
  static constexpr bool kHasPeak = true;
  static constexpr bool kKeepsTerms = true;  // finish needs only the terms, so they may be kept.
  bool safe = false;

  static Vec<C> load(auto options, Vec<C> input) { return options.logit(input); }

  static Vecs<C, 1> summarize(Exponentials<C> x) { return {x.term}; }

  // Each chunk keeps its own peak, and gets the line's sum relative to that.
  SOFTMAX_EXT_LOOP static void fold(const Partials<C>& partials) {
    const Vec<C> peak = partials.largest(kPeak);
    const auto weight = [&](int64_t chunk) {
      return exp_nonpositive(partials(chunk, kPeak) - peak);
    };
    const Vec<C> sum =
        partials.sum([&](int64_t chunk) { return partials(chunk, kSum) * weight(chunk); });
    partials.set(kSum, [&](int64_t chunk) { return sum / weight(chunk); });
  }

  Vecs<C, 1> normalizer(Vecs<C, 1> sums) const {
    const Vec<C> factor = Vec<C>(1) / sums[0];
    return {safe ? if_equal(sums[0], Vec<C>(0), Vec<C>(0), factor) : factor};
  }

  static Vec<C> finish(Exponentials<C> x, Vecs<C, 1> factor) { return x.term * factor[0]; }
};

// The log of a line's sum is log1p of the rest: the sum without the 1 of one maximal element, which
// would swallow a small remainder.
template <class C>
struct LogSoftmaxOp {
  static constexpr size_t kSums = 2;
  static constexpr bool kHasPeak = true, kKeepsTerms = false;
  bool safe = false;

  static Vec<C> load(auto options, Vec<C> input) { return options.logit(input); }

  // The terms below the peak, and all of them.
  static Vecs<C, 2> summarize(Exponentials<C> x) {
    // As integers, which leaves the multipliers to the exponential.
    const auto is_peak = bit_cast<Bits<C>>(bit_cast<Bits<C>>(x.gap) == 0);
    return {bit_cast<Vec<C>>(bit_cast<Bits<C>>(x.term) & ~is_peak), x.term};
  }

  // Those sums differ by the number of maximal elements, and chunks are short enough to tell it. A
  // line of only -inf gives -1.
  static Vec<C> rest(Vecs<C, 2> sums) {
    // Each sum errs by less than 28 eps of the number of elements.
    static_assert(2 * kChunkBytes / sizeof(C) * 56 * std::numeric_limits<C>::epsilon() < 0.5);
    const Vec<C> rounder(kRounder<C> + kRounder<C> / 2);
    const Vec<C> ties = (sums[1] - sums[0] + rounder) - rounder;
    return ties - Vec<C>(1) + sums[0];
  }

  // Every chunk gets the line's peak, and the sums of a line that has one maximal element.
  SOFTMAX_EXT_LOOP static void fold(const Partials<C>& partials) {
    const Vec<C> peak = partials.largest(kPeak), one(1);
    // The chunks that hold the peak each leave out a 1, and all but one of those return.
    const Vec<C> tops =
        partials.sum([&](int64_t chunk) { return (partials(chunk, kPeak) == peak) & one; });
    const Vec<C> whole = (tops - one) + partials.sum([&](int64_t chunk) {
      const Vec<C> own_peak = partials(chunk, kPeak),
                   own = rest({partials(chunk, kSum), partials(chunk, kSum + 1)});
      return if_equal(own_peak, peak, own, (own + one) * exp_nonpositive(own_peak - peak));
    });
    partials.share(kPeak, peak), partials.share(kSum, whole), partials.share(kSum + 1, whole + one);
  }

  Vecs<C, 1> normalizer(Vecs<C, 2> sums) const {
    const Vec<C> log_sum = log1p_nonnegative(rest(sums));
    return {safe ? if_equal(log_sum, Vec<C>(-kInfinity<C>), Vec<C>(0), log_sum) : log_sum};
  }

  static Vec<C> finish(Exponentials<C> x, Vecs<C, 1> log_sum) { return x.gap - log_sum[0]; }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
