// A tile: a few lines that a kernel handles together, while they are in cache.
//
// Kernels see a tile as `strands()` runs of `width()` contiguous elements, and so are written once
// for both orientations:
//   rows     A strand is a line, read where it lies if it can be. Its lanes share one statistic.
//   columns  A strand interleaves as many lines as a vector has lanes, in scratch. Each lane has
//   its
//            own statistic. Narrow rows and every other dim arrive this way.
#pragma once

#include "kernels.h"
#include "patch.h"
#include "scratch.h"
#include "sweep.h"
#include "tiling.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
struct Strands {
  C* data;
  int64_t pitch;

  SOFTMAX_EXT_INLINE C* operator[](int64_t strand) const { return data + strand * pitch; }
};

// reader(strands)(strand)(at) loads a vector, and writer(strands)(strand)(at, vector) stores one.
template <class C>
SOFTMAX_EXT_INLINE inline auto reader(Strands<C> strands) {
  return [strands](int64_t strand) SOFTMAX_EXT_INLINE {
    return [data = strands[strand]](int64_t at) SOFTMAX_EXT_INLINE { return load<C>(data + at); };
  };
}

template <class T>
SOFTMAX_EXT_INLINE inline auto writer(Strands<T> strands) {
  return [strands](int64_t strand) SOFTMAX_EXT_INLINE {
    return [data = strands[strand]](int64_t at, auto vector)
               SOFTMAX_EXT_INLINE { store(data + at, vector); };
  };
}

// Prefetches a span of memory, a little at each call.
struct Lookahead {
  uintptr_t address = 0, bytes_a_call = 0;

  SOFTMAX_EXT_INLINE void operator()() {
    __builtin_prefetch(reinterpret_cast<void*>(address));
    __builtin_prefetch(reinterpret_cast<void*>(address + bytes_a_call / 2));
    address += bytes_a_call;
  }
};

template <class Compute, bool Rows>
struct Tile {
  using C = Compute;
  static constexpr bool kRows = Rows;
  static constexpr int64_t lanes = kLanes<C>;

  const Tiling& tiling;
  const Dims& index;     // With `first` added in the line dim, the index of the first line.
  int64_t first, count;  // The lines of each block.
  int64_t blocks;
  int64_t begin, length;  // The elements of each line.

  // ---- Parts of this tile.

  Tile elements(int64_t from, int64_t size) const {
    return {tiling, index, first, count, blocks, begin + from, size};
  }
  Tile lines(int64_t from, int64_t size) const {
    return {tiling, index, first + from, size, blocks, begin, length};
  }

  // ---- Geometry.

  int64_t block_strands() const { return Rows ? count : (count + lanes - 1) / lanes; }
  int64_t strands() const { return blocks * block_strands(); }
  int64_t width() const { return Rows ? length : length * lanes; }
  // Entries of a PerLine array. Columns that do not fill their last vector repeat some lines.
  int64_t slots() const { return Rows ? strands() : strands() * lanes; }

  // Columns are padded, since strands a power of two apart would share their cache sets.
  int64_t pitch() const { return Rows ? (length + lanes - 1) & -lanes : (length | 1) * lanes; }
  int64_t buffer_size() const { return strands() * pitch(); }
  Strands<C> in(C* buffer) const { return {buffer, pitch()}; }

  // For each lane of the vector at `at`, the number of its element within this tile.
  SOFTMAX_EXT_INLINE Vec<C> position(int64_t at) const {
    return Rows ? Vec<C>(at) + lane_numbers<C>() : Vec<C>(at / lanes);
  }

  // Where the tile's lines lie under some strides.
  struct Place {
    int64_t origin, block_stride, line_stride;

    int64_t operator()(int64_t block, int64_t line) const {
      return origin + block * block_stride + line * line_stride;
    }
  };
  Place place(const Dims& strides) const {
    Place place{first * strides[tiling.line_dim], 0, strides[tiling.line_dim]};
    for (size_t dim = 0; dim < index.size(); ++dim) place.origin += index[dim] * strides[dim];
    if (blocks > 1) place.block_stride = strides[tiling.block_dim];
    return place;
  }

  // ---- Statistics, one a line.

  // body(slot, block, line) for each slot.
  template <class Body>
  SOFTMAX_EXT_INLINE void each_slot(const Body& body) const {
    const int64_t padded = Rows ? count : block_strands() * lanes;
    const int64_t whole = Rows ? count : count & -lanes;
    const int64_t overlap = count < lanes ? 0 : padded - count;
    for (int64_t block = 0, slot = 0; block < blocks; ++block) {
      for (int64_t i = 0; i < padded; ++i) {
        body(slot++, block, i < whole ? i : std::min(i - overlap, count - 1));
      }
    }
  }

  // result[slot] = formula(slot), a vector of slots at a time.
  template <class Formula>
  SOFTMAX_EXT_INLINE void derive(C* result, const Formula& formula) const {
    for (int64_t slot = 0, end = slots(); slot < end; slot += lanes) {
      store(result + slot, formula(slot));
    }
  }

  SOFTMAX_EXT_INLINE static Vec<C> get(const C* statistic, int64_t strand) {
    return Rows ? Vec<C>(statistic[strand]) : load<C>(statistic + strand * lanes);
  }

  template <class Fold>
  SOFTMAX_EXT_INLINE static void set(C* statistic, int64_t strand, Vec<C> partial,
                                     const Fold& fold) {
    if constexpr (Rows) {
      statistic[strand] = fold_lanes(partial, fold);
    } else {
      store(statistic + strand * lanes, partial);
    }
  }

  // Sums formula(strand)(at) over each line.
  template <class Formula>
  SOFTMAX_EXT_INLINE void sum(C* sums, const Formula& formula) const {
    for (int64_t strand = 0, end = strands(), size = width(); strand < end; ++strand) {
      set(sums, strand, fold_line<C>(size, Vec<C>(0), Add(), formula(strand), kDiscard, [] {}),
          Add());
    }
  }

  // ---- Memory.

  bool in_place(const Operand& operand) const {
    return Rows && operand.step == 1 && blocks == 1 &&
           operand.dtype == c10::CppTypeToScalarType<C>::value;
  }

  // The operand's own memory if kernels can work there, and otherwise `buffer`.
  Strands<C> home(const Operand& operand, C* buffer) const {
    if (!in_place(operand)) return in(buffer);
    const Place lines = place(operand.strides);
    return {static_cast<C*>(operand.data) + lines.origin + begin, lines.line_stride};
  }

  // The operand's values, at home(). With `shared`, rows that are all the same are staged once.
  Strands<C> read(const Operand& operand, C* buffer, bool shared = false) const {
    if (in_place(operand)) return home(operand, buffer);
    if (shared && Rows && blocks == 1 && operand.strides[tiling.line_dim] == 0) {
      lines(0, 1).move(gather<C>, operand, buffer);
      return {buffer, 0};
    }
    move(gather<C>, operand, buffer);
    return in(buffer);
  }

  // Writes formula(strand)(at) to the operand. `buffer` may be one that the formula reads.
  template <class Formula>
  SOFTMAX_EXT_INLINE void write(const Operand& operand, C* buffer, const Formula& formula) const {
    if (Rows && operand.step == 1 && blocks == 1) {
      const Place lines = place(operand.strides);
      with_floats(operand.data, operand.dtype, [&]<class T>(T* data) {
        map(Strands<T>{data + lines.origin + begin, lines.line_stride}, formula);
      });
    } else {
      map(in(buffer), formula);
      move(scatter<C>, operand, buffer);
    }
  }

  void fill_zeros(const Operand& operand, C* buffer) const {
    write(operand, buffer, [](int64_t) { return [](int64_t) { return Vec<C>(0); }; });
  }

  template <class T, class Formula>
  SOFTMAX_EXT_INLINE void map(Strands<T> result, const Formula& formula) const {
    for (int64_t strand = 0, end = strands(), size = width(); strand < end; ++strand) {
      sweep<C>(size, formula(strand), writer(result)(strand));
    }
  }

  // Prefetches what follows this tile in the operand, if the tile is one span of its memory.
  Lookahead lookahead(const Operand& operand) const {
    const Place lines = place(operand.strides);
    const int64_t bytes = c10::elementSize(operand.dtype);
    const int64_t span = blocks * count * length;
    const int64_t extent =
        lines(blocks - 1, count - 1) - lines.origin + (length - 1) * operand.step + 1;
    const int64_t start = lines.origin + begin * operand.step;
    const auto address = reinterpret_cast<uintptr_t>(operand.data) + start * bytes;
    if (extent != span) return {address, 0};
    return {address + span * bytes, static_cast<uintptr_t>(kUnroll * lanes * bytes)};
  }

 private:
  void move(void (*direction)(const Patch&, const Staging<C>&), const Operand& operand,
            C* buffer) const {
    const Place lines = place(operand.strides);
    const int64_t bytes = c10::elementSize(operand.dtype);
    for (int64_t block = 0; block < blocks; ++block) {
      void* data =
          static_cast<char*>(operand.data) + (lines(block, 0) + begin * operand.step) * bytes;
      C* staged = buffer + block * block_strands() * pitch();
      if constexpr (Rows) {
        direction({data, operand.dtype, length, operand.step, count, lines.line_stride},
                  {staged, 0, 1, pitch()});
      } else {
        direction({data, operand.dtype, count, lines.line_stride, length, operand.step},
                  {staged, pitch(), 0, lanes});
      }
    }
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
