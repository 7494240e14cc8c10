// Seeded draws.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <random>

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t below(int64_t limit) { return engine_() % limit; }
  bool one_in(int64_t times) { return below(times) == 0; }
  double fraction() { return (engine_() >> 11) * 0x1p-53; }
  double centred() { return 2 * fraction() - 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  // From 1 to `most`, at every magnitude alike. The kernels' thresholds lie at 2^k and 3 * 2^k, so
  // half of the draws fall on or beside those.
  int64_t size(int64_t most) {
    int64_t size = std::pow(most + 1, fraction());
    if (one_in(2)) {
      const int64_t threshold = pick<int64_t>({2, 3}) << std::ilogb(size) >> 1;
      size = threshold + below(3) - 1;
    }
    return std::clamp<int64_t>(size, 1, most);
  }

 private:
  std::mt19937_64 engine_;
};
