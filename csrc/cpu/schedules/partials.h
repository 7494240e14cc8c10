// The statistics of the chunks of some long lines, while they are folded. A lane is a line, or
// else all the lanes hold segments of one row, and a vector of those counts as a chunk.
#pragma once

#include "cpu/memory/scratch.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
struct Partials {
  C* data;
  int64_t chunks, chunk_pitch, statistic_pitch;
  int64_t lines;         // How many lanes may be touched.
  int64_t segments = 0;  // Of the one row. Each statistic then has room for whole vectors.

  Vec<C> operator()(int64_t chunk, int64_t statistic) const {
    return Vec<C>::loadu(at(chunk, statistic), lines);
  }

  // Gives each chunk's statistic the value formula(chunk).
  template <class Formula>
  void set(int64_t statistic, const Formula& formula) const {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto values = bit_cast<Native<C>>(formula(chunk));
      std::memcpy(at(chunk, statistic), &values,
                  lines == kLanes<C> ? sizeof(values) : lines * sizeof(C));
    }
  }

  Vec<C> largest(int64_t statistic) const {
    Vec<C> result(-kInfinity<C>);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      result = Larger()(result, used(chunk, (*this)(chunk, statistic), -kInfinity<C>));
    }
    return segments ? fold_lanes(result, Larger()) : result;
  }

  // Kahan's sum of term(chunk), in order, since there may be millions of chunks.
  template <class Term>
  Vec<C> sum(const Term& term) const {
    Vec<C> total(0), excess(0);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Vec<C> corrected = used(chunk, term(chunk), 0) - excess, next = total + corrected;
      // An infinite total has no excess, and must not turn into NaN.
      excess = ((next - total) - corrected) & (next.abs() < Vec<C>(kInfinity<C>));
      total = next;
    }
    return segments ? fold_lanes(total, Add()) : total;
  }

  // Gives every chunk the same statistic.
  void share(int64_t statistic, Vec<C> value) const {
    set(statistic, [&](int64_t) { return value; });
  }

  void share_sum(int64_t statistic) const {
    share(statistic, sum([&](int64_t chunk) { return (*this)(chunk, statistic); }));
  }

 private:
  C* at(int64_t chunk, int64_t statistic) const {
    return data + chunk * chunk_pitch + statistic * statistic_pitch;
  }

  // The values, with `padding` in the lanes beyond the last segment.
  Vec<C> used(int64_t chunk, Vec<C> values, C padding) const {
    if (!segments || chunk + 1 < chunks) return values;
    const Vec<C> left(segments - chunk * kLanes<C>);
    return select(lane_numbers<C>() < left, values, Vec<C>(padding));
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
