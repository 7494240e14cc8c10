// A line's peak and its sum of exponentials, which softmax, log-softmax and the loss share.
#pragma once

#include "elementary.h"
#include "stages.h"
#include "traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// The largest of logits(strand)(at) in each line, which also go to keep(strand). A peak is never
// -inf, so that subtracting it from a line of only -inf gives no NaN.
template <class Tile, class Logits, class Keep, class C>
SOFTMAX_EXT_INLINE inline void find_peaks(const Tile& tile, C* peaks, const Logits& logits,
                                          const Keep& keep) {
  tile.sweep().fold(peaks, Vec<C>(std::numeric_limits<C>::lowest()), Larger(), logits, keep);
}

// The logits that lie in `input` and their peaks. Columns that crowd a few of the cache's sets
// would leave it before the next pass, so they are copied to `buffer` on the way.
template <class Tile, class C>
typename Tile::Values load_with_peaks(const Tile& tile, const Operand& input, C* buffer, C* peaks) {
  const auto logits = tile.read(input, buffer);
  if constexpr (!Tile::kRows) {
    const bool is_crowded =
        (logits.pitch * sizeof(C) + kCacheLineBytes) % kCrowdingBytes < 2 * kCacheLineBytes;
    if (logits.data != buffer && tile.length > kCacheWays && is_crowded) {
      find_peaks(tile, peaks, logits, tile.in(buffer));
      return tile.in(buffer);
    }
  }
  find_peaks(tile, peaks, logits, kDiscard);
  return logits;
}

// Stores exp(x - peak), and sums it.
template <class Tile, class C, class Values>
void exponentiate(const Tile& tile, Values logits, Values result, const C* peaks, C* sums,
                  const auto&... lookaheads) {
  const auto exponentials = [=](Strand strand) SOFTMAX_EXT_INLINE {
    return [x = logits(strand), peak = statistic_of<Tile::kRows>(peaks, strand)](int64_t at)
               SOFTMAX_EXT_INLINE { return exp_nonpositive(x(at) - peak); };
  };
  tile.sum(sums, exponentials, result, lookaheads...);
}

// The same for plain rows, as stages of the pipeline, whose last computes them again and scales
// them.
template <class Rows, class C = typename Rows::Compute>
struct ExponentialStages : Stages<C> {
  static constexpr bool kHasPeaks = true;
  Rows logits;

  SOFTMAX_EXT_INLINE auto terms(Segment segment, Vec<C> peak) const {
    return [x = logits(segment), peak](int64_t at)
               SOFTMAX_EXT_INLINE { return exp_nonpositive(x(at) - peak); };
  }
  SOFTMAX_EXT_INLINE auto result(Segment segment, Vec<C> peak, Vec<C> factor) const {
    return [term = terms(segment, peak), factor](int64_t at)
               SOFTMAX_EXT_INLINE { return term(at) * factor; };
  }
};

// Each chunk keeps its own peak, and gets the line's sum relative to that.
template <class C>
void merge_exponentials(const Partials<C>& partials) {
  const Vec<C> peak = partials.largest(kPeak);
  const auto weight = [&](int64_t chunk) { return exp_nonpositive(partials(chunk, kPeak) - peak); };
  const Vec<C> sum =
      partials.sum([&](int64_t chunk) { return partials(chunk, kSum) * weight(chunk); });
  partials.set(kSum, [&](int64_t chunk) { return sum / weight(chunk); });
}

// The sum of exp(x - peak) without the 1 of one maximal element, which would swallow a small
// remainder. It comes from two sums, of the terms below the peak and of them all, which differ by
// the number of maximal elements. Whole lines and chunks are short enough to tell it.
// A line of only -inf gives -1.
template <class C>
SOFTMAX_EXT_INLINE inline Vec<C> rest_from(const Pair<Vec<C>>& sums) {
  // Each sum errs by less than 28 eps of the number of elements.
  static_assert(2 * kChunkBytes / sizeof(C) * 56 * std::numeric_limits<C>::epsilon() < 0.5);
  const Vec<C> rounder(kRounder<C> + kRounder<C> / 2);
  const Vec<C> ties = (sums.second - sums.first + rounder) - rounder;
  return ties - Vec<C>(1) + sums.first;
}

// What a logit adds to those two sums.
template <class C>
SOFTMAX_EXT_INLINE inline Pair<Vec<C>> terms_of_rest(Vec<C> gap) {
  const Vec<C> term = exp_nonpositive(gap);
  const auto tie = cast_bits<Bits<C>>(cast_bits<Bits<C>>(gap) == 0);
  return {cast_bits<Vec<C>>(cast_bits<Bits<C>>(term) & ~tie), term};
}

template <class Tile, class C, class Values>
void sum_all_but_peak(const Tile& tile, Values logits, const C* peaks, C* rests,
                      const auto&... lookaheads) {
  const auto terms = [=](Strand strand) SOFTMAX_EXT_INLINE {
    return [x = logits(strand), peak = statistic_of<Tile::kRows>(peaks, strand)](int64_t at)
               SOFTMAX_EXT_INLINE { return terms_of_rest(x(at) - peak); };
  };
  PerLine<C> totals;
  tile.sweep().fold(Pair<C*>{rests, totals}, Pair<Vec<C>>{0, 0}, Add(), terms, kDiscard,
                    lookaheads...);
  tile.derive(rests, [&](int64_t slot) {
    return rest_from<C>({load<C>(rests + slot), load<C>(totals + slot)});
  });
}

// The same for plain rows, as the first two stages of the pipeline.
template <class Rows, class C = typename Rows::Compute>
struct RestStages : Stages<C> {
  static constexpr bool kHasPeaks = true;
  Rows logits;

  SOFTMAX_EXT_INLINE auto terms(Segment segment, Vec<C> peak) const {
    return [x = logits(segment), peak](int64_t at)
               SOFTMAX_EXT_INLINE { return terms_of_rest(x(at) - peak); };
  }
  SOFTMAX_EXT_INLINE Vec<C> summary(const Pair<Vec<C>>& sums) const { return rest_from(sums); }
};

// Gives every chunk the whole line's peak and result of sum_all_but_peak.
template <class C>
void merge_all_but_peak(const Partials<C>& partials) {
  const Vec<C> peak = partials.largest(kPeak), one(1);
  // The chunks that hold the peak have each left out a 1, and all but one of those return.
  const Vec<C> tops =
      partials.sum([&](int64_t chunk) { return (partials(chunk, kPeak) == peak) & one; });
  const Vec<C> rest = (tops - one) + partials.sum([&](int64_t chunk) {
    const Vec<C> own_peak = partials(chunk, kPeak), own = partials(chunk, kSum);
    return if_equal(own_peak, peak, own, (own + one) * exp_nonpositive(own_peak - peak));
  });
  partials.set(kPeak, [&](int64_t) { return peak; });
  partials.set(kSum, [&](int64_t) { return rest; });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
