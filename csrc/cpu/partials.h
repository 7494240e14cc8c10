// The statistics of the chunks of some long lines, while they are merged. A lane is a line.
#pragma once

#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
struct Partials {
  C* data;
  int64_t chunks, statistics, slots;
  int64_t lines;  // How many lanes are in use.

  Vec<C> operator()(int64_t chunk, int64_t statistic) const {
    return Vec<C>::loadu(at(chunk, statistic), lines);
  }

  // Gives each chunk's statistic the value formula(chunk).
  template <class Formula>
  void set(int64_t statistic, const Formula& formula) const {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto values = cast_bits<Native<C>>(formula(chunk));
      std::memcpy(at(chunk, statistic), &values,
                  lines == kLanes<C> ? sizeof(values) : lines * sizeof(C));
    }
  }

  Vec<C> largest(int64_t statistic) const {
    Vec<C> result = (*this)(0, statistic);
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      result = clamp_min(result, (*this)(chunk, statistic));
    }
    return result;
  }

  // Kahan's sum of term(chunk), in order, since there may be millions of chunks.
  template <class Term>
  Vec<C> sum(const Term& term) const {
    Vec<C> total(0), excess(0);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Vec<C> corrected = term(chunk) - excess, next = total + corrected;
      // An infinite total has no excess, and must not turn into NaN.
      excess = ((next - total) - corrected) & (next.abs() < Vec<C>(kInfinity<C>));
      total = next;
    }
    return total;
  }

  // Gives every chunk the sum of a statistic over all of them.
  void share_sum(int64_t statistic) const {
    const Vec<C> total = sum([&](int64_t chunk) { return (*this)(chunk, statistic); });
    set(statistic, [&](int64_t) { return total; });
  }

 private:
  C* at(int64_t chunk, int64_t statistic) const {
    return data + (chunk * statistics + statistic) * slots;
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
