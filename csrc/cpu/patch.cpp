#include "patch.h"

#include <algorithm>

#include "bands.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

struct Same {
  SOFTMAX_EXT_INLINE auto operator()(const auto&, const auto& band) const { return band; }
};

// The most runs that are woven and unwoven in registers.
template <class C>
constexpr int64_t kWidestWeave = std::max(kLargestBand<C, true>, kLargestBand<C, false>);

template <class C>
void copy_bands(int64_t count, int64_t length, Bands<C, false> to, Bands<C, false> from) {
  map_bands<Same, kWidestWeave<C>>(count, length, to, kNoLookaheads<C>, from);
}

// Moves the whole vectors among `count` neighbours.
template <class Move, class C, class T>
SOFTMAX_EXT_INLINE inline void run(T* memory, C* staged, int64_t count) {
  int64_t u = 0;
  for (; u + 2 * kLanes<C> <= count; u += 2 * kLanes<C>) Move::two_straight(memory + u, staged + u);
  if (u + kLanes<C> <= count) Move::straight(memory + u, staged + u);
}

// Where the vectors of a square are staged.
template <class C>
using Offsets = std::array<int64_t, kBlock<C>>;

// The ways to move data, in each direction: a whole vector, a transposed square, interleaved runs,
// and a vector one lane at a time.
template <class C, class T>
struct Read {
  SOFTMAX_EXT_INLINE static void straight(T* memory, C* staged) { store(staged, load<C>(memory)); }
  SOFTMAX_EXT_INLINE static void two_straight(T* memory, C* staged) {
    store(staged, load<C>(memory), load<C>(memory + kLanes<C>));
  }

  SOFTMAX_EXT_INLINE static void square(T* memory, int64_t stride, C* staged,
                                        const Offsets<C>& offsets) {
    const Square<C> vectors = load_transposed<C>(memory, stride);
#pragma GCC unroll 4
    for (int v = 0; v < kBlock<C>; ++v) store(staged + offsets[v], vectors[v]);
  }

  static void woven(T* memory, C* staged, int64_t pitch, int64_t width, int64_t vectors) {
    if constexpr (std::is_same_v<C, T>) {
      copy_bands<C>(vectors, width, {{staged, pitch}}, end_to_end(memory));
    } else {
      C converted[kConvertedVectors * kLanes<C>];
      run<Read>(memory, converted, width * vectors * kLanes<C>);
      copy_bands<C>(vectors, width, {{staged, pitch}}, end_to_end(converted));
    }
  }

  // Lanes from `count` on repeat the last element.
  SOFTMAX_EXT_INLINE static void strided(T* memory, int64_t stride, C* staged, int64_t count) {
    if (stride == 2 && count == kLanes<C>) {
      // The second vector ends on the last element.
      const auto pick = [](int u) { return 2 * u + (2 * u >= kLanes<C>); };
      return store(staged, pick_lanes(load<C>(memory), load<C>(memory + kLanes<C> - 1), pick));
    }
    const auto element = [&](int64_t u) SOFTMAX_EXT_INLINE {
      return memory + std::min(u, count - 1) * stride;
    };
    if constexpr (sizeof(T) == 2 && sizeof(C) == 4 && !kIsEmulated) {
      // They are widened together.
      const auto bits = native_from_lanes<uint16_t, kLanes<C>>(
          [&](int u) SOFTMAX_EXT_INLINE { return element(u)->x; });
      store(staged, load<C>(cast_bits<std::array<T, kLanes<C>>>(bits).data()));
    } else {
      store(staged,
            from_lanes<C>([&](int u) SOFTMAX_EXT_INLINE { return load_one<C>(element(u)); }));
    }
  }
};

template <class C, class T>
struct Write {
  SOFTMAX_EXT_INLINE static void straight(T* memory, C* staged) { store(memory, load<C>(staged)); }
  SOFTMAX_EXT_INLINE static void two_straight(T* memory, C* staged) {
    store(memory, load<C>(staged), load<C>(staged + kLanes<C>));
  }

  SOFTMAX_EXT_INLINE static void square(T* memory, int64_t stride, C* staged,
                                        const Offsets<C>& offsets) {
    Square<C> vectors;
#pragma GCC unroll 4
    for (int v = 0; v < kBlock<C>; ++v) vectors[v] = load<C>(staged + offsets[v]);
    store_transposed<C>(memory, stride, vectors);
  }

  static void woven(T* memory, C* staged, int64_t pitch, int64_t width, int64_t vectors) {
    if constexpr (std::is_same_v<C, T>) {
      copy_bands<C>(vectors, width, end_to_end(memory), {{staged, pitch}});
    } else {
      C converted[kConvertedVectors * kLanes<C>];
      copy_bands<C>(vectors, width, end_to_end(converted), {{staged, pitch}});
      run<Write>(memory, converted, width * vectors * kLanes<C>);
    }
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
  const bool is_ragged = patch.along % lanes != 0;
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
  const auto by_vectors = [&](const auto& body) SOFTMAX_EXT_INLINE {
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
  } else if (stride == 1 && patch.blocks > 1) {
    // Blocks are many and small, so they make the inner loop.
    each_across(data, staging.data, [&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      each_vector(memory, staged, [&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
        for (int64_t i = 0; i < patch.blocks; ++i) {
          Move::straight(memory + i * patch.block_stride, staged + i * staging.block_pitch);
        }
      });
    });
  } else if (stride == 1) {
    each_run([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      run<Move>(memory, staged, patch.along);
      if (is_ragged) Move::straight(memory + patch.along - lanes, staged + staged_last);
    });
  } else if (patch.across_stride == 1 && stride == across && across <= kWidestWeave<C>) {
    const int64_t vectors = patch.along / lanes;
    const int64_t most = std::is_same_v<C, T> ? vectors : kConvertedVectors / across;
    each_block([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      for (int64_t i = 0; i < vectors; i += most) {
        Move::woven(memory + i * lanes * across, staged + i * lanes, pitch, across,
                    std::min(most, vectors - i));
      }
      if (is_ragged)
        Move::woven(memory + (patch.along - lanes) * across, staged + staged_last, pitch, across,
                    1);
    });
  } else if (patch.across_stride == 1 && across >= block) {
    by_vectors([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      for (int64_t next = 0; next < across; next += block) {
        const int64_t v = std::min(next, across - block);
        Move::square(memory + v, stride, staged + v * pitch,
                     tabulate<block>([&](int64_t i) { return i * pitch; }));
      }
    });
  } else if (const int64_t size = across * patch.blocks;
             patch.block_stride == 1 && patch.across_stride == patch.blocks && size >= block) {
    // Together the blocks make a small matrix for each lane, which is read as one run.
    for (int64_t next = 0; next < size; next += block) {
      const int32_t v = std::min(next, size - block), columns = patch.blocks;
      const auto offsets = tabulate<block>([&](int32_t i) SOFTMAX_EXT_INLINE {
        return (v + i) / columns * pitch + (v + i) % columns * staging.block_pitch;
      });
      each_vector(data + v, staging.data, [&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
        Move::square(memory, stride, staged, offsets);
      });
    }
  } else if (stride < patch.across_stride) {
    // Runs with gaps, each in the order of memory.
    each_run([&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
      each_vector(memory, staged, [&](T* memory, C* staged) SOFTMAX_EXT_INLINE {
        Move::strided(memory, stride, staged, lanes);
      });
    });
  } else {
    by_vectors([&](T* memory, C* staged)
                   SOFTMAX_EXT_INLINE { lane_by_lane(memory, staged, lanes); });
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
