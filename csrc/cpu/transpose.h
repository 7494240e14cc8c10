// Transposes between vectors and short runs of memory.
//
// A vector is treated as 128-bit blocks. Loads and stores move whole blocks to their places, which
// leaves only shuffles inside a block, the cheapest kind on every instruction set.
#pragma once

#include <array>

#include "vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
inline constexpr int kBlock = 16 / sizeof(C);

template <class C>
using Square = std::array<Vec<C>, kBlock<C>>;

// Within each block, alternates groups of `Group` lanes from one half of `a` and of `b`.
template <int Group, int Half, class C>
SOFTMAX_EXT_INLINE inline Vec<C> zip(Vec<C> a, Vec<C> b) {
  const auto pick = [](int lane) {
    const int i = lane % kBlock<C>, group = i / Group;
    return lane - i + Half * kBlock<C> / 2 + group / 2 * Group + i % Group + group % 2 * kLanes<C>;
  };
  return pick_lanes(a, b, pick);
}

template <class C>
SOFTMAX_EXT_INLINE inline Square<C> transpose_blocks(const Square<C>& v) {
  if constexpr (kBlock<C> == 2) {
    return {zip<1, 0>(v[0], v[1]), zip<1, 1>(v[0], v[1])};
  } else {
    const Vec<C> a = zip<1, 0>(v[0], v[1]), b = zip<1, 1>(v[0], v[1]);
    const Vec<C> c = zip<1, 0>(v[2], v[3]), d = zip<1, 1>(v[2], v[3]);
    return {zip<2, 0>(a, c), zip<2, 1>(a, c), zip<2, 0>(b, d), zip<2, 1>(b, d)};
  }
}

// results[i] is the fold of the lanes of vectors[i]. Together they take fewer shuffles than apart.
template <class C, class Fold>
SOFTMAX_EXT_INLINE inline void fold_each(C* results, const std::array<Vec<C>, 4>& vectors,
                                         const Fold& fold) {
  const auto pair = [&](int i) SOFTMAX_EXT_INLINE {
    return fold(zip<1, 0>(vectors[i], vectors[i + 1]), zip<1, 1>(vectors[i], vectors[i + 1]));
  };
  const auto finish = [&](C* target, Vec<C> blocks) SOFTMAX_EXT_INLINE {
    const Native<C> folded = fold_lanes<kBlock<C>>(blocks, fold);
    std::memcpy(target, &folded, kBlock<C> * sizeof(C));
  };
  const Vec<C> low = pair(0), high = pair(2);
  if constexpr (kBlock<C> == 2) {
    finish(results, low), finish(results + 2, high);
  } else {
    finish(results, fold(zip<2, 0>(low, high), zip<2, 1>(low, high)));
  }
}

// `Blocks` runs of kBlock elements, `stride` apart, side by side.
template <class C, int Blocks, class T>
SOFTMAX_EXT_INLINE inline auto join_runs(const T* source, int64_t stride) {
  constexpr int bytes = kBlock<C> * sizeof(T);
  if constexpr (bytes <= 8) {
    using Run = std::conditional_t<bytes == 8, uint64_t,
                                   std::conditional_t<bytes == 4, uint32_t, uint16_t>>;
    const auto run = [&](int i) SOFTMAX_EXT_INLINE {
      Run bits;
      std::memcpy(&bits, source + i * stride, bytes);
      return bits;
    };
    return [&]<int... I>(std::integer_sequence<int, I...>) SOFTMAX_EXT_INLINE {
      return Native<Run, Blocks>{run(I)...};
    }(std::make_integer_sequence<int, Blocks>());
  } else if constexpr (Blocks == 1) {
    Native<T, kBlock<C>> run;
    std::memcpy(&run, source, bytes);
    return run;
  } else {
    const auto low = join_runs<C, Blocks / 2>(source, stride);
    const auto high = join_runs<C, Blocks / 2>(source + Blocks / 2 * stride, stride);
    return shuffle<Blocks * kBlock<C>>(low, high, [](int lane) { return lane; });
  }
}

// Lane `u` of vector `v` is source[u * stride + v].
template <class C, class T>
SOFTMAX_EXT_INLINE inline Square<C> load_transposed(const T* source, int64_t stride) {
  Square<C> square;
#pragma GCC unroll 4
  for (int i = 0; i < kBlock<C>; ++i) {
    const auto runs = join_runs<C, kLanes<C> / kBlock<C>>(source + i * stride, kBlock<C> * stride);
    square[i] = load<C>(cast_bits<std::array<T, kLanes<C>>>(runs).data());
  }
  return transpose_blocks(square);
}

// The inverse of load_transposed. It writes in the order of rising addresses.
template <class C, class T>
SOFTMAX_EXT_INLINE inline void store_transposed(T* target, int64_t stride,
                                                const Square<C>& vectors) {
  const Square<C> square = transpose_blocks(vectors);
  T runs[kBlock<C>][kLanes<C>];
#pragma GCC unroll 4
  for (int i = 0; i < kBlock<C>; ++i) store(runs[i], square[i]);
#pragma GCC unroll 16
  for (int u = 0; u < kLanes<C>; ++u) {
    std::memcpy(target + u * stride, &runs[u % kBlock<C>][u - u % kBlock<C>],
                kBlock<C> * sizeof(T));
  }
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
