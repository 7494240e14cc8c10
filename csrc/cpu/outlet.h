// Writes rows to memory in aligned vectors, which never straddle two cache lines and can be
// streamed.
#pragma once

#include <algorithm>

#include "tuning.h"
#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A row's vectors are shifted back to where they are aligned. Its first is then a seam, which also
// ends the row before.
//
// make(at) gives the row's vector at an element. A row is longer than a vector. It is begun, then
// put at each multiple of a vector between its first and its last, and then ended.
template <class C, class T>
class Outlet {
 public:
  Outlet(T* first, int64_t pitch, int64_t count, int64_t length, bool streams)
      : row_(first), pitch_(pitch), left_(count), length_(length), streams_(streams) {}

  SOFTMAX_EXT_INLINE void begin(const auto& make) {
    back_ = misalignment(row_);
    if (continues_) return write(row_ - back_, splice(tail_, make(0), lanes - back_));
    write_ends(row_, make(0), 0, lanes - back_);
  }

  template <int N>
  SOFTMAX_EXT_INLINE void put(int64_t at, const auto& make) const {
    at -= back_;
    if constexpr (N == 1) {
      write(row_ + at, make(at));
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < N; i += 2, at += 2 * lanes) write(row_ + at, make(at), make(at + lanes));
    }
  }

  SOFTMAX_EXT_INLINE void end(const auto& make) {
    if (const int64_t at = (length_ - 1) & -lanes; at - back_ + lanes <= length_) put<1>(at, make);
    tail_ = make(length_ - lanes);
    continues_ = --left_ > 0 && pitch_ == length_;
    if (!continues_)
      write_ends(row_ + length_ - lanes, tail_, lanes - misalignment(row_ + length_), lanes);
    row_ += pitch_;
  }

  // All of that, calling touch(at) before each step of kUnroll vectors.
  SOFTMAX_EXT_INLINE void write_row(const auto& make, const auto& touch) {
    begin(make);
    int64_t at = lanes;
    for (; at + kUnroll * lanes < length_; at += kUnroll * lanes) touch(at), put<kUnroll>(at, make);
    for (; at + lanes < length_; at += lanes) put<1>(at, make);
    end(make);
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

  T* row_;
  int64_t pitch_, left_, length_, back_ = 0;
  bool streams_, continues_ = false;
  Vec<C> tail_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
