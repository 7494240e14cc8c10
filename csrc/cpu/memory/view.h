// Values as the inner loops address them.
//
// A strip is one row, or as many columns as a vector has lanes. A source is anything for which
// source(strip)(at) gives the strip's value at an element: memory, a statistic, or a formula.
#pragma once

#include "cpu/memory/scratch.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

struct Strip {
  int64_t number;
  int64_t begin = 0;     // Rows: the element from which `at` counts.
  bool is_last = false;  // Columns that do not fill their last vector need to know.
};

// Strips in a tensor or in scratch, in the dtype that they have there.
template <class C, bool Rows, class T = C>
struct View {
  T* data = nullptr;
  int64_t pitch = 0;    // Rows: from one strip to the next. Columns: from one element to the next.
  int64_t overlap = 0;  // Columns: the lanes that the last strip shares with the one before.

  T* address(Strip strip, int64_t at) const {
    if (Rows) return data + strip.number * pitch + strip.begin + at;
    return data + strip.number * kLanes<C> - (strip.is_last ? overlap : 0) + at * pitch;
  }

  // Stores vectors side by side.
  void put(Strip strip, int64_t at, const auto& vectors) const {
    store(address(strip, at), vectors);
  }

  auto operator()(Strip strip) const {
    return [first = address(strip, 0), step = Rows ? 1 : pitch](int64_t at) {
      return load<C>(first + at * step);
    };
  }
};

// A view whose stores may go around the cache.
template <class View>
struct Streamed : View {
  bool streams;

  void put(Strip strip, int64_t at, const auto& vectors) const {
    streams ? store<true>(this->address(strip, at), vectors) : View::put(strip, at, vectors);
  }
};

// N numbers for each line, in the lanes of a strip's lines.
template <class C, bool Rows, size_t N = 1>
struct Statistics {
  const C* data;

  Vecs<C, N> of(Strip strip) const {
    return tabulate<N>([&](size_t i) {
      const C* statistic = data + i * std::extent_v<PerLine<C>>;
      return Rows ? Vec<C>(statistic[strip.number]) : load<C>(statistic + strip.number * kLanes<C>);
    });
  }

  auto operator()(Strip strip) const {
    return [values = of(strip)](int64_t) { return values; };
  }
};

// The source that is `value` everywhere.
auto constant(auto value) {
  return [=](Strip) { return [=](int64_t) { return value; }; };
}

// The source of formula(the value of each source).
auto lift(auto formula, auto... sources) {
  return [=](Strip strip) {
    return [formula, ... values = sources(strip)](int64_t at) { return formula(values(at)...); };
  };
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
