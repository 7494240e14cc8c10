// A line's peak and its sum of exponentials, which softmax, log-softmax and the loss share.
#pragma once

#include <cmath>

#include "elementary.h"
#include "traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

enum { kPeak, kSum };

// The largest of logits(strand)(at) in each line, which also go to keep(strand). A peak is never
// -inf, so that subtracting it from a line of only -inf gives no NaN.
template <class Tile, class Logits, class Keep, class C = typename Tile::C>
SOFTMAX_EXT_INLINE inline void find_peaks(const Tile& tile, C* peaks, const Logits& logits,
                                          const Keep& keep) {
  const Vec<C> lowest(std::numeric_limits<C>::lowest());
  for (int64_t strand = 0, end = tile.strands(), width = tile.width(); strand < end; ++strand) {
    const Vec<C> peak = fold_line<C>(width, lowest, Larger(), logits(strand), keep(strand), [] {});
    tile.set(peaks, strand, peak, Larger());
  }
}

template <class Tile, class C>
void find_peaks(const Tile& tile, C* peaks, Strands<C> logits) {
  find_peaks(tile, peaks, reader(logits), [](int64_t) { return kDiscard; });
}

// Stores exp(x - peak), and sums it.
template <class Tile, class C>
void exponentiate(const Tile& tile, Strands<C> logits, Strands<C> result, const C* peaks, C* sums,
                  Lookahead lookahead) {
  for (int64_t strand = 0, end = tile.strands(), width = tile.width(); strand < end; ++strand) {
    const auto exponential =
        [x = logits[strand], peak = tile.get(peaks, strand)](int64_t at)
            SOFTMAX_EXT_INLINE { return exp_nonpositive(load<C>(x + at) - peak); };
    tile.set(sums, strand,
             fold_line<C>(width, Vec<C>(0), Add(), exponential, writer(result)(strand), lookahead),
             Add());
  }
}

// Sums exp(x - peak) without the 1 of one maximal element, which would swallow a small remainder.
// A line of only -inf gives -1.
template <class Tile, class C>
void sum_all_but_peak(const Tile& tile, Strands<C> logits, const C* peaks, C* rests,
                      Lookahead lookahead) {
  PerLine<C> ties;
  for (int64_t strand = 0, end = tile.strands(), width = tile.width(); strand < end; ++strand) {
    const auto terms = [x = logits[strand], peak = tile.get(peaks, strand)](int64_t at)
                           SOFTMAX_EXT_INLINE {
                             const Vec<C> gap = load<C>(x + at) - peak;
                             const auto below = cast_bits<Vec<C>>(cast_bits<Bits<C>>(gap) != 0);
                             return Pair<C>{exp_nonpositive(gap) & below, ~below & Vec<C>(1)};
                           };
    const Pair<C> sums = fold_line<C>(width, Pair<C>{0, 0}, Add(), terms, kDiscard, lookahead);
    tile.set(rests, strand, sums.first, Add());
    tile.set(ties, strand, sums.second, Add());
  }
  tile.derive(rests, [&](int64_t slot) {
    return load<C>(ties + slot) - Vec<C>(1) + load<C>(rests + slot);
  });
}

// The chunk with the line's peak.
template <class C>
int64_t top_chunk(const Partials<C>& partials) {
  int64_t top = 0;
  for (int64_t chunk = 1; chunk < partials.chunks; ++chunk) {
    if (partials(chunk, kPeak) > partials(top, kPeak)) top = chunk;
  }
  return top;
}

// Gives every chunk the whole line's peak and result of sum_all_but_peak.
template <class C>
void merge_all_but_peak(const Partials<C>& partials) {
  const int64_t top = top_chunk(partials);
  const C peak = partials(top, kPeak);
  Wide<C> rest = partials(top, kSum);
  for (int64_t chunk = 0; chunk < partials.chunks; ++chunk) {
    if (chunk == top) continue;
    rest += (Wide<C>(partials(chunk, kSum)) + 1) * std::exp(partials(chunk, kPeak) - peak);
  }
  for (int64_t chunk = 0; chunk < partials.chunks; ++chunk) {
    partials(chunk, kPeak) = peak;
    partials(chunk, kSum) = rest;
  }
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
