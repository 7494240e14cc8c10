#include "patch.h"

#include <algorithm>

#include "transpose.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// The ways to move data, in each direction: a whole vector, a transposed square, interleaved pairs,
// and a vector one lane at a time.
template <class C, class T>
struct Read {
  static constexpr bool kMayTouchGaps = true;

  SOFTMAX_EXT_INLINE static void straight(T* memory, C* staged) { store(staged, load<C>(memory)); }
  SOFTMAX_EXT_INLINE static void two_straight(T* memory, C* staged) {
    store(staged, load<C>(memory), load<C>(memory + kLanes<C>));
  }

  SOFTMAX_EXT_INLINE static void square(T* memory, int64_t stride, C* staged, int64_t pitch,
                                        int64_t count) {
    const Square<C> vectors = load_transposed<C>(memory, stride);
#pragma GCC unroll 4
    for (int v = 0; v < kBlock<C>; ++v) {
      if (v < count) store(staged + v * pitch, vectors[v]);
    }
  }

  SOFTMAX_EXT_INLINE static void pairs(T* memory, C* staged, int64_t pitch) {
    const Vec<C> low = load<C>(memory), high = load<C>(memory + kLanes<C>);
    store(staged, pick_lanes(low, high, [](int u) { return 2 * u; }));
    store(staged + pitch, pick_lanes(low, high, [](int u) { return 2 * u + 1; }));
  }

  // Lanes from `count` on repeat the last element.
  SOFTMAX_EXT_INLINE static void strided(T* memory, int64_t stride, C* staged, int64_t count) {
    store(staged, from_lanes<C>([&](int64_t u) SOFTMAX_EXT_INLINE {
      return load_one<C>(memory + std::min(u, count - 1) * stride);
    }));
  }
};

template <class C, class T>
struct Write {
  static constexpr bool kMayTouchGaps = false;

  SOFTMAX_EXT_INLINE static void straight(T* memory, C* staged) { store(memory, load<C>(staged)); }
  SOFTMAX_EXT_INLINE static void two_straight(T* memory, C* staged) {
    store(memory, load<C>(staged), load<C>(staged + kLanes<C>));
  }

  SOFTMAX_EXT_INLINE static void square(T* memory, int64_t stride, C* staged, int64_t pitch,
                                        int64_t count) {
    Square<C> vectors;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kBlock<C>; ++v) {
      vectors[v] = load<C>(staged + std::min(v, count - 1) * pitch);
    }
    store_transposed<C>(memory, stride, vectors);
  }

  SOFTMAX_EXT_INLINE static void pairs(T* memory, C* staged, int64_t pitch) {
    const Vec<C> first = load<C>(staged), second = load<C>(staged + pitch);
    store(memory, pick_lanes(first, second, [](int i) { return i / 2 + i % 2 * kLanes<C>; }));
    store(memory + kLanes<C>,
          pick_lanes(first, second, [](int i) { return (kLanes<C> + i) / 2 + i % 2 * kLanes<C>; }));
  }

  SOFTMAX_EXT_INLINE static void strided(T* memory, int64_t stride, C* staged, int64_t count) {
    T converted[kLanes<C>];
    store(converted, load<C>(staged));
    for (int64_t u = 0; u < count; ++u) memory[u * stride] = converted[u];
  }
};

// The patch and the staging come by value, so that stores cannot alias their fields.
template <class Move, class C, class T>
void move(T* data, const Patch patch, const Staging<C> staging) {
  constexpr int64_t lanes = kLanes<C>, block = kBlock<C>;
  const int64_t across = patch.across, stride = patch.along_stride, pitch = staging.pitch;
  const int64_t staged_last = staging.overlaps ? patch.along - lanes : (patch.along - 1) & -lanes;
  const auto each_block = [&](const auto& body) SOFTMAX_EXT_INLINE {
    for (int64_t i = 0; i < patch.blocks; ++i) {
      body(data + i * patch.block_stride, staging.data + i * staging.block_pitch);
    }
  };
  const auto each_across = [&](T* memory, C* staged, const auto& body) SOFTMAX_EXT_INLINE {
    for (int64_t v = 0; v < across; ++v) body(memory + v * patch.across_stride, staged + v * pitch);
  };
  const auto each_vector = [&](T* memory, C* staged, const auto& body) SOFTMAX_EXT_INLINE {
    const int64_t last = patch.along - lanes;
    for (int64_t u = 0; u < last; u += lanes) body(memory + u * stride, staged + u);
    body(memory + last * stride, staged + staged_last);
  };
  const auto each_run = [&](const auto& body) SOFTMAX_EXT_INLINE {
    each_block([&](T* memory, C* staged) SOFTMAX_EXT_INLINE { each_across(memory, staged, body); });
  };
  const auto in_bands = [&](const auto& body) SOFTMAX_EXT_INLINE {
    each_block([&](T* memory, C* staged) SOFTMAX_EXT_INLINE { each_vector(memory, staged, body); });
  };
  const auto lane_by_lane = [&](T* memory, C* staged, int64_t count) SOFTMAX_EXT_INLINE {
    each_across(memory, staged, [&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      Move::strided(memory, stride, staged, count);
    });
  };

  if (patch.along < lanes) {
    each_block([&](T* memory, C* staged)
                   SOFTMAX_EXT_INLINE { lane_by_lane(memory, staged, patch.along); });
  } else if (stride == 0) {
    each_run([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      each_vector(memory, staged, [](T* memory, C* staged) SOFTMAX_EXT_INLINE {
        Move::strided(memory, 0, staged, lanes);
      });
    });
  } else if (stride == 1) {
    each_run([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      int64_t u = 0;
      for (; u + 2 * lanes <= patch.along; u += 2 * lanes) {
        Move::two_straight(memory + u, staged + u);
      }
      if (u + lanes < patch.along) Move::straight(memory + u, staged + u);
      if (u < patch.along) Move::straight(memory + patch.along - lanes, staged + staged_last);
    });
  } else if (patch.across_stride == 1 && across == 2 && stride == 2) {
    in_bands([&](T* memory, C* staged) SOFTMAX_EXT_INLINE { Move::pairs(memory, staged, pitch); });
  } else if (patch.across_stride == 1 && across >= block) {
    in_bands([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      for (int64_t next = 0; next < across; next += block) {
        const int64_t v = std::min(next, across - block);
        Move::square(memory + v, stride, staged + v * pitch, pitch, block);
      }
    });
  } else if (patch.across_stride == 1 && (Move::kMayTouchGaps || stride == across)) {
    // A square is wider than the patch. Its excess lands on elements that come later, so it serves
    // until it would pass the block's end.
    const int64_t last_start = (patch.along - lanes) * stride + across - block;
    each_block([&](T* start, C* staged) SOFTMAX_EXT_INLINE {
      each_vector(start, staged, [&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
        if (memory - start <= last_start) {
          Move::square(memory, stride, staged, pitch, across);
        } else {
          lane_by_lane(memory, staged, lanes);
        }
      });
    });
  } else {
    in_bands([&](T* memory, C* staged) SOFTMAX_EXT_INLINE { lane_by_lane(memory, staged, lanes); });
  }
}

}  // namespace

template <class C>
void gather(const Patch& patch, const Staging<C>& staging) {
  const auto read = [&]<class T>(T* data) { move<Read<C, T>>(data, patch, staging); };
  if (patch.dtype == c10::kBool) return read(static_cast<bool*>(patch.data));
  with_floats(patch.data, patch.dtype, read);
}

template <class C>
void scatter(const Patch& patch, const Staging<C>& staging) {
  with_floats(patch.data, patch.dtype,
              [&]<class T>(T* data) { move<Write<C, T>>(data, patch, staging); });
}

template void gather(const Patch&, const Staging<float>&);
template void gather(const Patch&, const Staging<double>&);
template void scatter(const Patch&, const Staging<float>&);
template void scatter(const Patch&, const Staging<double>&);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
