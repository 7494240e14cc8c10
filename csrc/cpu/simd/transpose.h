// Transposes between vectors and short runs of memory.
//
// A vector is treated as 128-bit blocks. Loads and stores move whole blocks to their places, which
// leaves only shuffles inside a block, the cheapest kind on every instruction set.
#pragma once

#include "cpu/simd/vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
inline constexpr int kBlock = 16 / sizeof(C);

template <class C>
using Square = std::array<Vec<C>, kBlock<C>>;

// Within each block, alternates groups of `Group` lanes from one half of `a` and of `b`.
template <int Group, int Half, class C>
Vec<C> zip(Vec<C> a, Vec<C> b) {
  const auto pick = [](int lane) {
    const int i = lane % kBlock<C>, group = i / Group;
    return lane - i + Half * kBlock<C> / 2 + group / 2 * Group + i % Group + group % 2 * kLanes<C>;
  };
  return pick_lanes(a, b, pick);
}

template <class C>
Square<C> transpose_blocks(const Square<C>& v) {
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
void fold_each(C* results, const std::array<Vec<C>, 4>& vectors, const Fold& fold) {
  const auto pair = [&](int i) {
    return fold(zip<1, 0>(vectors[i], vectors[i + 1]), zip<1, 1>(vectors[i], vectors[i + 1]));
  };
  const auto finish = [&](C* target, Vec<C> blocks) {
    const Vec<C> folded = fold_lanes<kBlock<C>>(blocks, fold);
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
auto join_runs(const T* source, int64_t stride) {
  constexpr int bytes = kBlock<C> * sizeof(T);
  if constexpr (bytes <= 8) {
    using Run = std::conditional_t<bytes == 8, uint64_t,
                                   std::conditional_t<bytes == 4, uint32_t, uint16_t>>;
    const auto run = [&](int i) {
      Run bits;
      std::memcpy(&bits, source + i * stride, bytes);
      return bits;
    };
    return [&]<int... I>(std::integer_sequence<int, I...>) {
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

// The vector whose blocks lie `stride` apart.
template <class C, class T>
Vec<C> load_blocks(const T* source, int64_t stride) {
  const auto runs = join_runs<C, kLanes<C> / kBlock<C>>(source, stride);
  return load<C>(bit_cast<std::array<T, kLanes<C>>>(runs).data());
}

template <class C, class T>
void store_blocks(T* target, int64_t stride, Vec<C> vector) {
  T elements[kLanes<C>];
  store(elements, vector);
  unroll<kLanes<C> / kBlock<C>>([&](int i) {
    std::memcpy(target + i * stride, elements + i * kBlock<C>, kBlock<C> * sizeof(T));
  });
}

// In each block, lane `i` is element `I[i]` of the vectors' blocks laid end to end.
template <int... I, class C, size_t N>
Vec<C> pick_elements(const Vecs<C, N>& vectors) {
  constexpr int block = kBlock<C>;
  static constexpr int from[] = {I / block...}, place[] = {I % block...};
  if constexpr (((I / block == from[0] || I / block == from[block - 1]) && ...)) {
    return pick_lanes(vectors[from[0]], vectors[from[block - 1]], [](int lane) {
      const int i = lane % block;
      return lane - i + place[i] + (from[i] != from[0]) * kLanes<C>;
    });
  } else {
    const auto half = [&]<int First>() {
      return pick_lanes(vectors[from[First]], vectors[from[First + 1]], [](int lane) {
        const int second = lane % block / 2;
        return lane - lane % block + place[First + second] + second * kLanes<C>;
      });
    };
    return pick_lanes(half.template operator()<0>(), half.template operator()<2>(), [](int lane) {
      return lane - lane % block + lane % 2 * 2 + lane % block / 2 * kLanes<C>;
    });
  }
}

// Each block of lanes holds a matrix of its own, row after row, through all the vectors.
template <int Columns, class C, size_t N>
Vecs<C, N> transpose_matrices(const Vecs<C, N>& vectors) {
  constexpr int rows = N * kBlock<C> / Columns;
  return
      [&]<int... V, int... I>(std::integer_sequence<int, V...>, std::integer_sequence<int, I...>) {
    const auto result = [&]<int First>() {
      return pick_elements<(First + I) % rows * Columns + (First + I) / rows...>(vectors);
    };
    return std::array{result.template operator()<V * kBlock<C>>()...};
  }(std::make_integer_sequence<int, N>(), std::make_integer_sequence<int, kBlock<C>>());
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
