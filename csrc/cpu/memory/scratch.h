// A thread's working memory.
#pragma once

#include <c10/util/SmallBuffer.h>

#include "cpu/simd/vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A tile's buffers. The first two are for an op's inputs, or for what it makes of them. Names that
// share a buffer never meet in one call.
enum Buffer { kFirst, kSecond, kMask, kScales, kBuffers };
inline constexpr Buffer kBias = kSecond, kWeights = kMask, kResult = kMask;

// `count` buffers of `size` elements, each on a cache line.
template <class C>
class Scratch {
 public:
  [[gnu::noinline]] Scratch(int64_t count, int64_t size)
      : size_(count ? (size + kAlignment - 1) & -kAlignment : 0),
        memory_(count * size_ + kAlignment) {}

  C* operator[](int64_t buffer) {
    const auto misalignment = reinterpret_cast<uintptr_t>(memory_.data()) % kCacheLineBytes;
    return memory_.data() + kAlignment - misalignment / sizeof(C) + buffer * size_;
  }

 private:
  static constexpr int64_t kAlignment = kCacheLineBytes / sizeof(C);
  int64_t size_;
  c10::SmallBuffer<C, kStackScratchBytes / sizeof(C)> memory_;
};

// One number for each line of a tile, with room for loops to finish on a whole step: four rows, or
// two vectors.
template <class C>
using PerLine = C[kMaxTileLines + kUnroll + 2 * kLanes<C>];

// The statistics of a line: its peak, and then the op's sums.
enum { kPeak, kSum };

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
