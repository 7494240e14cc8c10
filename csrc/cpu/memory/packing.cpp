#include "cpu/memory/packing.h"

#include "cpu/memory/registers.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// The most runs that are interleaved and taken apart in registers.
template <class C>
constexpr int64_t kMaxInterleaved = std::max(kRegisterVectors<C, true>, kRegisterVectors<C, false>);

template <class C>
[[gnu::noinline]] void copy_strips(int64_t count, int64_t length, ShortColumns<C> to,
                                   ShortColumns<C> from) {
  each_short_strip<C, false, kMaxInterleaved<C>>(count, length, [=]<size_t N>(Strip strip) {
    write_strip(to, strip, length, read_strip<N>(from, strip, length));
  });
}

// Where the vectors of a square are packed.
template <class C>
using Offsets = std::array<int64_t, kBlock<C>>;

// The ways to move data, which with `Packs` goes from `memory` to `packed`, and otherwise back.
template <bool Packs, class C, class T>
struct Move {
  static constexpr int64_t lanes = kLanes<C>;

  template <size_t N = 1>
  static void vectors(T* memory, C* packed) {
    const auto from = [](const auto* source) {
      return tabulate<N>([&](size_t i) { return load<C>(source + i * lanes); });
    };
    Packs ? store(packed, from(memory)) : store(memory, from(packed));
  }

  // The whole vectors among `count` neighbours.
  static void run(T* memory, C* packed, int64_t count) {
    int64_t u = 0;
    for (; u + 2 * lanes <= count; u += 2 * lanes) vectors<2>(memory + u, packed + u);
    if (u + lanes <= count) vectors(memory + u, packed + u);
  }

  // Lane `u` of the vector at offsets[v] is memory[u * stride + v].
  static void transposed(T* memory, int64_t stride, C* packed, const Offsets<C>& offsets) {
    constexpr int block = kBlock<C>;
    const Square<C> square = transpose_blocks(tabulate<block>([&](int i) {
      return Packs ? load_blocks<C>(memory + i * stride, block * stride)
                   : load<C>(packed + offsets[i]);
    }));
    unroll<block>([&](int i) {
      Packs ? store(packed + offsets[i], square[i])
            : store_blocks(memory + i * stride, block * stride, square[i]);
    });
  }

  // `count` vectors of each of `width` runs, whose elements alternate in memory.
  static void interleaved_runs(T* memory, View<C, false> packed, int64_t width, int64_t count) {
    C converted[kConvertedVectors * lanes], *runs = converted;
    if constexpr (std::is_same_v<C, T>) runs = memory;
    const int64_t to_convert = runs == converted ? width * count * lanes : 0;
    if (!Packs) copy_strips<C>(count, width, {{runs}, true}, {packed});
    run(memory, converted, to_convert);
    if (Packs) copy_strips<C>(count, width, {packed}, {{runs}, true});
  }

  // One vector, lane by lane. In scratch, lanes from `count` on repeat the last element.
  static void strided(T* memory, int64_t stride, C* packed, int64_t count = lanes) {
    const auto element = [&](int64_t u) { return memory + std::min(u, count - 1) * stride; };
    if constexpr (!Packs) {
      T converted[lanes];
      store(converted, load<C>(packed));
      for (int64_t u = 0; u < count; ++u) memory[u * stride] = converted[u];
    } else if (stride == 2 && count == lanes) {
      // The second vector ends on the last element.
      const auto pick = [](int u) { return 2 * u + (2 * u >= lanes); };
      store(packed, pick_lanes(load<C>(memory), load<C>(memory + lanes - 1), pick));
    } else if constexpr (sizeof(T) == 2 && sizeof(C) == 4 && !kInstructionSet.is_emulated) {
      // They are widened together.
      const auto bits = native_from_lanes<uint16_t, lanes>([&](int u) { return element(u)->x; });
      store(packed, load<C>(bit_cast<std::array<T, lanes>>(bits).data()));
    } else {
      store(packed, from_lanes<C>([&](int u) { return load_one<C>(element(u)); }));
    }
  }
};

template <bool Packs, class C, class T>
SOFTMAX_EXT_LOOP void move(T* data, const Strided tensor, const Packed<C> scratch) {
  using Move = CPU_CAPABILITY::Move<Packs, C, T>;
  constexpr int64_t lanes = kLanes<C>, block = kBlock<C>;
  const int64_t across = tensor.across, stride = tensor.along_stride, pitch = scratch.pitch;
  const int64_t last = tensor.along - lanes;
  const int64_t packed_last = scratch.overlaps ? last : (tensor.along - 1) & -lanes;
  const bool is_ragged = tensor.along % lanes != 0;

  // Loops, each of which wraps a body(memory, packed) and is one itself.
  const auto each_block = [&](auto body) {
    return [&, body](T* memory, C* packed) {
      for (int64_t i = 0; i < tensor.blocks; ++i)
        body(memory + i * tensor.block_stride, packed + i * scratch.block_pitch);
    };
  };
  const auto each_run = [&](auto body) {
    return [&, body](T* memory, C* packed) {
      for (int64_t v = 0; v < across; ++v)
        body(memory + v * tensor.across_stride, packed + v * pitch);
    };
  };
  const auto each_vector = [&](auto body) {
    return [&, body](T* memory, C* packed) {
      for (int64_t u = 0; u < last; u += lanes) body(memory + u * stride, packed + u);
      body(memory + last * stride, packed + packed_last);
    };
  };
  const auto start = [&](const auto& loops) { loops(data, scratch.data); };
  const auto strided = [&](T* memory, C* packed) { Move::strided(memory, stride, packed); };

  if (tensor.along < lanes) {
    return start(each_block(each_run(
        [&](T* memory, C* packed) { Move::strided(memory, stride, packed, tensor.along); })));
  }
  if (stride == 0) {
    return start(each_block(
        each_run(each_vector([](T* memory, C* packed) { Move::strided(memory, 0, packed); }))));
  }
  if (stride == 1 && tensor.blocks > 1) {
    // Blocks are many and small, so they make the inner loop.
    return start(each_run(
        each_vector(each_block([](T* memory, C* packed) { Move::vectors(memory, packed); }))));
  }
  if (stride == 1) {
    return start(each_run([&](T* memory, C* packed) {
      Move::run(memory, packed, tensor.along);
      if (is_ragged) Move::vectors(memory + last, packed + packed_last);
    }));
  }
  // Conversions to and from float64 go lane by lane anyway.
  if constexpr (!kInstructionSet.is_emulated && (sizeof(C) == 8) == (sizeof(T) == 8)) {
    if (tensor.across_stride == 1 && stride == across && across <= kMaxInterleaved<C>) {
      const int64_t vectors = tensor.along / lanes;
      const int64_t most = std::is_same_v<C, T> ? vectors : kConvertedVectors / across;
      return start(each_block([&](T* memory, C* packed) {
        for (int64_t i = 0; i < vectors; i += most) {
          Move::interleaved_runs(memory + i * lanes * across, {packed + i * lanes, pitch}, across,
                                 std::min(most, vectors - i));
        }
        if (is_ragged)
          Move::interleaved_runs(memory + last * across, {packed + packed_last, pitch}, across, 1);
      }));
    }
    if (tensor.across_stride == 1 && across >= block) {
      const auto offsets = tabulate<block>([&](int64_t i) { return i * pitch; });
      return start(each_block(each_vector([&](T* memory, C* packed) {
        for (int64_t next = 0; next < across; next += block) {
          const int64_t v = std::min(next, across - block);
          Move::transposed(memory + v, stride, packed + v * pitch, offsets);
        }
      })));
    }
    const int32_t columns = tensor.blocks, size = across * columns;
    if (tensor.block_stride == 1 && tensor.across_stride == columns && size >= block) {
      // Together the blocks make a small matrix for each lane, which is read as one run.
      for (int32_t next = 0; next < size; next += block) {
        const int32_t v = std::min<int32_t>(next, size - block);
        const auto offsets = tabulate<block>([&](int32_t i) {
          return (v + i) / columns * pitch + (v + i) % columns * scratch.block_pitch;
        });
        start(each_vector(
            [&](T* memory, C* packed) { Move::transposed(memory + v, stride, packed, offsets); }));
      }
      return;
    }
  }
  // Whichever follows the order of memory.
  stride < tensor.across_stride ? start(each_block(each_run(each_vector(strided))))
                                : start(each_block(each_vector(each_run(strided))));
}

}  // namespace

template <class C>
void pack(const Strided& strided, const Packed<C>& packed) {
  const auto from = [&](auto* data) { move<true>(data, strided, packed); };
  if (strided.dtype == c10::kBool) return from(static_cast<bool*>(strided.data));
  with_floats(strided.data, strided.dtype, from);
}

template <class C>
void unpack(const Strided& strided, const Packed<C>& packed) {
  with_floats(strided.data, strided.dtype, [&](auto* data) { move<false>(data, strided, packed); });
}

template void pack(const Strided&, const Packed<float>&);
template void pack(const Strided&, const Packed<double>&);
template void unpack(const Strided&, const Packed<float>&);
template void unpack(const Strided&, const Packed<double>&);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
