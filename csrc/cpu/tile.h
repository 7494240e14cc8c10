// A tile: a few lines that a kernel handles together, while they are in cache.
//
// Kernels see a tile as strands of vectors, and so are written once for both orientations:
//   rows     A strand is a line. Its lanes share one statistic.
//   columns  A strand is as many lines as a vector has lanes, each with its own statistic.
//            Other dims arrive this way, and so do narrow rows, transposed.
// Strands are used where they lie if they can be, and are otherwise staged in scratch.
#pragma once

#include "kernels.h"
#include "patch.h"
#include "scratch.h"
#include "strands.h"
#include "sweep.h"
#include "tiling.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class Compute, bool Rows>
struct Tile {
  using C = Compute;
  using Values = Strands<C, Rows>;
  using Sweep = std::conditional_t<Rows, RowSweep<C>, ColumnSweep<C>>;
  static constexpr bool kRows = Rows;
  static constexpr int64_t lanes = kLanes<C>;

  const Tiling& tiling;
  int64_t number;        // Among the tiles of the call.
  const Dims& index;     // With `first` added in the line dim, the index of the first line.
  int64_t first, count;  // The lines of each block.
  int64_t blocks;
  int64_t begin, length;  // The elements of each line.

  // ---- Parts of this tile.

  Tile elements(int64_t from, int64_t size) const {
    return {tiling, number, index, first, count, blocks, begin + from, size};
  }
  Tile lines(int64_t from, int64_t size) const {
    return {tiling, number, index, first + from, size, blocks, begin, length};
  }

  // ---- Geometry.

  // Whether the lines go in chunks.
  bool is_chunked() const { return tiling.chunks.parts() > 1; }
  int64_t block_strands() const { return Rows ? count : (count + lanes - 1) / lanes; }
  int64_t strands() const { return blocks * block_strands(); }
  // Entries of a PerLine array. Columns that do not fill their last vector repeat some lines.
  int64_t slots() const { return Rows ? strands() : strands() * lanes; }
  Sweep sweep() const {
    if constexpr (Rows) {
      return {strands(), length, tiling.is_short};
    } else {
      return {strands(), length, blocks == 1 ? count / lanes : strands()};
    }
  }

  // The tile's layout in scratch. Short rows lie end to end, and long ones start on a vector. An
  // odd pitch spreads columns over the cache's sets.
  int64_t pitch() const {
    if (!Rows) return (strands() | (length > kCacheWays)) * lanes;
    return tiling.is_short ? length : (length + lanes - 1) & -lanes;
  }
  int64_t buffer_size() const { return (Rows ? strands() : length) * pitch(); }
  Values in(C* buffer) const { return {buffer, pitch()}; }

  // Where the tile's lines lie in an operand.
  struct Place {
    int64_t origin, block_stride, line_stride;

    int64_t operator()(int64_t block, int64_t line) const {
      return origin + block * block_stride + line * line_stride;
    }
  };
  SOFTMAX_EXT_INLINE Place place(const Operand& operand) const {
    const int64_t* strides = operand.strides.data();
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
    for (int64_t block = 0, slot = 0, end = blocks, top = count - 1; block < end; ++block) {
      for (int64_t i = 0; i < whole; ++i) body(slot++, block, i);
      for (int64_t i = whole; i < padded; ++i) body(slot++, block, std::min(i - overlap, top));
    }
  }

  // result[slot] = formula(slot), a vector of slots at a time.
  template <class Formula>
  SOFTMAX_EXT_INLINE void derive(C* result, const Formula& formula,
                                 const auto&... lookaheads) const {
    for (int64_t slot = 0, end = slots(); slot < end; slot += lanes) {
      if constexpr (!Rows) (lookaheads.template touch<1>(slot / lanes, 0), ...);
      store(result + slot, formula(slot));
    }
  }

  void fill(C* statistic, C value) const {
    derive(statistic, [=](int64_t) { return Vec<C>(value); });
  }

  // The sum of a statistic over the lines. It clears the slots that repeat a line.
  double total(C* statistic) const {
    const int64_t padded = slots() / blocks, first_repeat = count < lanes ? count : count & -lanes;
    for (int64_t block = 0; padded > count && block < blocks; ++block) {
      std::fill_n(statistic + block * padded + first_repeat, padded - count, C(0));
    }
    std::fill_n(statistic + slots(), 2 * kLanes<double>, C(0));
    constexpr int64_t step = 2 * kLanes<double>;
    Vec<double> sum(0);
    for (int64_t slot = 0, end = slots(); slot < end;) {
      Vec<double> block(0);
      for (const int64_t block_end = std::min(end, slot + kSumBlock * step); slot < block_end;
           slot += step) {
        block = block +
                (load<double>(statistic + slot) + load<double>(statistic + slot + kLanes<double>));
      }
      sum = sum + block;
    }
    return fold_lanes<1>(sum, Add())[0];
  }

  // An operand that has one element a line, as a statistic: where it lies, or else `buffer`.
  C* statistic_for(const Operand& operand, C* buffer) const {
    const Place lines = place(operand);
    const bool fits = lines.line_stride == 1 && blocks == 1 && count % lanes == 0;
    return fits ? static_cast<C*>(operand.data) + lines.origin : buffer;
  }

  C* read_lines(const Operand& operand, C* buffer) const {
    C* const statistic = statistic_for(operand, buffer);
    if (statistic != buffer) return statistic;
    if (const Place lines = place(operand); lines.line_stride == 0 && lines.block_stride == 0) {
      fill(buffer, static_cast<const C*>(operand.data)[lines.origin]);
    } else {
      pair_lines(operand, buffer, [](const C& element, C& slot) { slot = element; });
    }
    return buffer;
  }

  void write_lines(const Operand& operand, C* statistic) const {
    if (statistic == statistic_for(operand, nullptr)) return;
    pair_lines(operand, statistic, [](C& element, const C& slot) { element = slot; });
  }

  // Sums formula(strand)(at) over each line.
  template <class Formula, class Keep = decltype(kDiscard), class... Lookaheads>
  SOFTMAX_EXT_INLINE void sum(C* sums, const Formula& formula, const Keep& keep = kDiscard,
                              const Lookaheads&... lookaheads) const {
    sweep().fold(sums, Vec<C>(0), Add(), formula, keep, lookaheads...);
  }

  // ---- Memory.

  // Whether the operand's own memory can serve as strands.
  bool in_place(const Operand& operand) const {
    return operand.dtype == c10::CppTypeToScalarType<C>::value && blocks == 1 &&
           (Rows ? operand.step == 1 : operand.strides[tiling.line_dim] == 1 && count >= lanes);
  }

  SOFTMAX_EXT_INLINE Values own(const Operand& operand) const {
    const Place lines = place(operand);
    return {static_cast<C*>(operand.data) + lines.origin + begin * operand.step,
            Rows ? lines.line_stride : operand.step, Rows ? 0 : -count & (lanes - 1)};
  }

  // Room for the tile's values in the memory of a result that it will later write, if there is any.
  SOFTMAX_EXT_INLINE std::optional<Values> borrow(const Operand& result) const {
    // Whole columns do better in scratch, whose pitch suits the cache. Columns that overlap cannot
    // be updated where they lie.
    if (in_place(result) && !tiling.streams && (Rows || (is_chunked() && count % lanes == 0))) {
      return own(result);
    }
    // A chunk of transposed rows that is one span of memory holds them untransposed as well.
    const bool is_span =
        Rows && is_chunked() && result.step == count && result.strides[tiling.line_dim] == 1;
    if (!is_span || result.dtype != c10::CppTypeToScalarType<C>::value) return std::nullopt;
    return Values{own(result).data, length};
  }

  // The operand's values, where they lie or in `buffer`. With `shared`, rows that are all the same
  // are staged once.
  SOFTMAX_EXT_INLINE Values read(const Operand& operand, C* buffer, bool shared = false) const {
    if (in_place(operand)) return own(operand);
    if (shared && Rows && blocks == 1 && operand.strides[tiling.line_dim] == 0) {
      lines(0, 1).move(gather<C>, operand, buffer);
      return {buffer};
    }
    move(gather<C>, operand, buffer);
    return in(buffer);
  }

  // Has body(values) fill the operand's own memory, or else `buffer`, which is then copied there.
  SOFTMAX_EXT_INLINE void write_through(const Operand& operand, C* buffer, const auto& body) const {
    const bool direct = in_place(operand);
    body(direct ? own(operand) : in(buffer));
    if (!direct) move(scatter<C>, operand, buffer);
  }

  // Writes formula(strand)(at) to the operand. `buffer` may be one that the formula reads.
  template <class Formula, class... Lookaheads>
  SOFTMAX_EXT_INLINE void write(const Operand& operand, C* buffer, const Formula& formula,
                                const Lookaheads&... lookaheads) const {
    write_through(operand, buffer, [&](Values values) SOFTMAX_EXT_INLINE {
      sweep().map(formula, values, lookaheads...);
    });
  }

  void fill_zeros(const Operand& operand, C* buffer) const {
    if (!Rows || operand.step != 1 || blocks > 1) {
      return write(operand, buffer, [](Strand) { return [](int64_t) { return Vec<C>(0); }; });
    }
    const int64_t bytes = c10::elementSize(operand.dtype);
    const Place lines = place(operand);
    for (int64_t line = 0; line < count; ++line) {
      std::memset(static_cast<char*>(operand.data) + (lines(0, line) + begin) * bytes, 0,
                  length * bytes);
    }
  }

  // Prefetches the operand's part of the tile or chunk that probably comes next, or with `tiles` of
  // 0, of this one.
  SOFTMAX_EXT_INLINE Lookahead<C> lookahead(const Operand& operand, int64_t tiles = 1) const {
    // A call of one tile has nothing to wait for, and may be so small that this would show.
    if (tiling.tiles == 1 && !is_chunked()) return no_lookahead();
    const Place lines = place(operand);
    const int64_t bytes = c10::elementSize(operand.dtype);
    const int64_t start = lines.origin + begin * operand.step;
    const auto address = reinterpret_cast<uintptr_t>(operand.data) + start * bytes;
    // A chunk's result is written long after this pass.
    if (tiles == 0 && is_chunked()) return no_lookahead();
    if (Rows ? operand.step == 1 : lines.line_stride == 1 && blocks == 1) {
      return {address + tiles * distance_to_next(operand) * bytes,
              (Rows ? lines.line_stride : lanes) * bytes, operand.step * bytes};
    }
    // A transposed tile that is one span of memory is fetched as if it were not transposed.
    const int64_t span =
        lines(blocks - 1, count - 1) - lines.origin + (length - 1) * operand.step + 1;
    if (span != blocks * count * length) return no_lookahead();
    const uintptr_t next = address + tiles * span * bytes;
    if (Rows) return {next, length * bytes, bytes};
    return {next, 0, 0, blocks * count * bytes / strands()};
  }

  // Prefetches what follows the last pass of normalise() over this tile or chunk. That is the chunk
  // before, unless it is still in cache, and otherwise the same part of the next tile.
  SOFTMAX_EXT_INLINE Lookahead<C> lookbeyond(const Operand& operand) const {
    if (!is_chunked()) return lookahead(operand);
    const int64_t total = tiling.chunks.total(), size = tiling.chunks.size(0);
    if (begin > 0 && slots() * total * sizeof(C) > kCachedTileBytes) {
      return elements(-2 * size, size).lookahead(operand);
    }
    Lookahead<C> next = elements(-begin, total).lookahead(operand);
    if (next.element_bytes > 0)
      next.address += begin * operand.step * c10::elementSize(operand.dtype);
    return next;
  }

  Lookahead<C> no_lookahead() const { return Lookahead<C>::none(&tiling); }

 private:
  // In elements, to the next chunk, or the next lines, or the first lines at the next index.
  int64_t distance_to_next(const Operand& operand) const {
    if (begin + length < tiling.chunks.total()) return length * operand.step;
    const int64_t dim = tiling.line_dim, line = index[dim] + first;
    const bool wraps = dim > 0 && line + count == tiling.lines.total();
    return (wraps ? operand.strides[dim - 1] - line * operand.strides[dim]
                  : count * operand.strides[dim]) -
           begin * operand.step;
  }

  template <class Copy>
  void pair_lines(const Operand& operand, C* __restrict statistic, const Copy& copy) const {
    const Place lines = place(operand);
    C* __restrict data = static_cast<C*>(operand.data);
    if (lines.line_stride == 1 && slots() == count) {
      for (int64_t line = 0, end = count; line < end; ++line) {
        copy(data[lines.origin + line], statistic[line]);
      }
    } else {
      each_slot([&](int64_t slot, int64_t block, int64_t line) {
        copy(data[lines(block, line)], statistic[slot]);
      });
    }
  }

  void move(void (*direction)(const Patch&, const Staging<C>&), const Operand& operand,
            C* buffer) const {
    const Place lines = place(operand);
    const int64_t start = lines.origin + begin * operand.step;
    const int64_t block_pitch = block_strands() * (Rows ? pitch() : lanes);
    void* data = static_cast<char*>(operand.data) + start * c10::elementSize(operand.dtype);
    if constexpr (Rows) {
      if (operand.step == 1 && blocks == 1 && lines.line_stride == pitch() && length == pitch()) {
        // Rows that lie end to end on both sides are one run.
        return direction({data, operand.dtype, count * length, 1, 1, 0, 1, 0},
                         {buffer, 0, 0, true});
      }
      direction({data, operand.dtype, length, operand.step, count, lines.line_stride, blocks,
                 lines.block_stride},
                {buffer, pitch(), block_pitch, true});
    } else {
      direction({data, operand.dtype, count, lines.line_stride, length, operand.step, blocks,
                 lines.block_stride},
                {buffer, pitch(), block_pitch, false});
    }
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
