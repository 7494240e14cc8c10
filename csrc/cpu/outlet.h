// Writes runs to memory in aligned vectors, which never straddle two cache lines and can be
// streamed.
#pragma once

#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A run's vectors are shifted back to where they are aligned. Its first is then a seam, which also
// ends the run before.
//
// make(at) gives the run's vector at an element, and may read it where it will be written. A run is
// longer than a vector. It is aimed at and begun, then put at each multiple of a vector between its
// first and its last, and then ended.
template <class C, class T>
class Outlet {
 public:
  explicit Outlet(bool streams) : streams_(streams) {}

  // With `is_followed`, the next run starts where this one ends.
  SOFTMAX_EXT_INLINE void aim(T* run, int64_t length, bool is_followed) {
    run_ = run, length_ = length, back_ = misalignment(run);
    follows_ = std::exchange(is_followed_, is_followed);
  }

  SOFTMAX_EXT_INLINE void begin(const auto& make) {
    head_ = make(0);
    const Vec<C> before = std::exchange(tail_, make(length_ - lanes));
    if (follows_) write(run_ - back_, splice(before, head_, lanes - back_));
  }

  template <int N>
  SOFTMAX_EXT_INLINE void put(int64_t at, const auto& make) const {
    [&]<int... I>(std::integer_sequence<int, I...>) SOFTMAX_EXT_INLINE {
      write(run_ + at - back_, make(at - back_ + I * lanes)...);
    }(std::make_integer_sequence<int, N>());
  }

  SOFTMAX_EXT_INLINE void end(const auto& make) const {
    if (const int64_t at = (length_ - 1) & -lanes; at - back_ + lanes <= length_) put<1>(at, make);
    if (!follows_) write_ends(run_, head_, 0, lanes - back_);
    T* const end = run_ + length_;
    if (!is_followed_) write_ends(end - lanes, tail_, lanes - misalignment(end), lanes);
  }

 private:
  static constexpr int64_t lanes = kLanes<C>;

  static int64_t misalignment(T* element) {
    return reinterpret_cast<uintptr_t>(element) / sizeof(T) % lanes;
  }

  SOFTMAX_EXT_INLINE void write(T* target, auto... vectors) const {
    streams_ ? store<true>(target, vectors...) : store(target, vectors...);
  }

  // Only some lanes are new. The others may be stored again, but not over what is streamed.
  SOFTMAX_EXT_INLINE void write_ends(T* target, Vec<C> vector, int64_t from, int64_t to) const {
    if (!streams_) return store(target, vector);
    if (to - from == lanes) return store<true>(target, vector);
    T elements[lanes];
    store(elements, vector);
    for (int64_t i = from; i < to; ++i) target[i] = elements[i];
  }

  T* run_ = nullptr;
  int64_t length_ = 0, back_ = 0;
  bool streams_, follows_ = false, is_followed_ = false;
  Vec<C> head_, tail_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
