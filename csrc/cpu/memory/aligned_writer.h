// Writes runs to memory in aligned vectors, which never straddle two cache lines and can be
// streamed.
#pragma once

#include "cpu/simd/vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A run's vectors are shifted back to where they are aligned. Its first is then a seam, which also
// ends the run before.
//
// make(at) gives the run's vector at an element, and may read it where it will be written. A run is
// longer than a vector. It is started and begun, then put at each multiple of a vector between its
// first and its last, and then ended.
template <class C, class T>
class AlignedWriter {
 public:
  explicit AlignedWriter(bool streams) : streams_(streams) {}

  // With `is_followed`, the next run starts where this one ends.
  void start_run(T* run, int64_t length, bool is_followed) {
    run_ = run, length_ = length, back_ = misalignment(run);
    follows_ = std::exchange(is_followed_, is_followed);
  }

  void begin(const auto& make) {
    head_ = make(0);
    const Vec<C> before = std::exchange(tail_, make(length_ - lanes));
    if (follows_) write(run_ - back_, splice(before, head_, lanes - back_));
  }

  template <int N>
  void put(int64_t at, const auto& make) const {
    const int64_t first = at - back_;
    write(run_ + first, tabulate<N>([&](int64_t i) { return make(first + i * lanes); }));
  }

  void end(const auto& make) const {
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

  void write(T* target, const auto& vectors) const {
    streams_ ? store<true>(target, vectors) : store(target, vectors);
  }

  // Only some lanes are new. The others may be stored again, but not over what is streamed.
  void write_ends(T* target, Vec<C> vector, int64_t from, int64_t to) const {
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
