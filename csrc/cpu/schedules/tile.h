// A tile: a few lines that a kernel handles together, while they are in cache.
//
// Kernels see a tile as strips of vectors, and so are written once for both orientations:
//   rows     A strip is a line. Its lanes share one statistic.
//   columns  A strip is as many lines as a vector has lanes, each with its own statistic.
//            Other dims arrive this way, and so do narrow rows, transposed.
// Strips are used where they lie if they can be, and are otherwise packed in scratch.
#pragma once

#include "cpu/memory/packing.h"
#include "cpu/memory/prefetch.h"
#include "cpu/schedules/tile_loops.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class Compute, bool Rows>
struct Tile {
  using C = Compute;
  template <class T = C>
  using View = CPU_CAPABILITY::View<C, Rows, T>;
  using Loops = std::conditional_t<Rows, RowLoops<C>, ColumnLoops<C>>;
  static constexpr bool kRows = Rows;
  static constexpr int64_t lanes = kLanes<C>;

  const Plan& plan;
  int64_t number;        // Among the tiles of the call.
  const Dims& index;     // With `first` added in the line dim, the index of the first line.
  int64_t first, count;  // The lines of each block.
  int64_t blocks;
  int64_t begin, length;  // The elements of each line.

  // ---- Parts of this tile.

  Tile elements(int64_t from, int64_t size) const {
    return {plan, number, index, first, count, blocks, begin + from, size};
  }
  Tile after(const Tile& front) const { return elements(front.length, length - front.length); }
  Tile lines(int64_t from, int64_t size) const {
    return {plan, number, index, first + from, size, blocks, begin, length};
  }

  // ---- Geometry.

  // Whether the lines go in chunks.
  bool is_chunked() const { return plan.chunks.parts() > 1; }
  int64_t block_strips() const { return Rows ? count : ceil_div(count, lanes); }
  int64_t strips() const { return blocks * block_strips(); }
  // Entries of a PerLine array. Columns that do not fill their last vector repeat some lines.
  int64_t slots() const { return Rows ? strips() : strips() * lanes; }
  Loops loops() const {
    if constexpr (Rows) {
      return {strips(), length, plan.is_short};
    } else {
      return {strips(), length, blocks == 1 ? count / lanes : strips()};
    }
  }

  // The tile's layout in scratch. Short rows lie end to end, and long ones start on a vector. An
  // odd pitch spreads columns over the cache's sets.
  int64_t pitch() const {
    if (!Rows) return (strips() | (length > kCacheWays)) * lanes;
    return plan.is_short ? length : (length + lanes - 1) & -lanes;
  }
  int64_t buffer_size() const { return (Rows ? strips() : length) * pitch(); }
  View<> in(C* buffer) const { return {buffer, pitch()}; }

  // Where the tile's lines lie in an operand.
  struct Place {
    int64_t origin, block_stride, line_stride;

    int64_t operator()(int64_t block, int64_t line) const {
      return origin + block * block_stride + line * line_stride;
    }
  };
  Place place(const Operand& operand) const {
    const int64_t* strides = operand.strides.data();
    Place place{first * strides[plan.line_dim] + begin * operand.step, 0, strides[plan.line_dim]};
    for (size_t dim = 0; dim < index.size(); ++dim) place.origin += index[dim] * strides[dim];
    if (blocks > 1) place.block_stride = strides[plan.block_dim];
    return place;
  }

  // ---- Statistics, one a line.

  template <size_t N = 1>
  static Statistics<C, Rows, N> per_line(const C* statistics) {
    return {statistics};
  }

  // body(slot, block, line) for each slot.
  void each_slot(const auto& body) const {
    const int64_t padded = Rows ? count : block_strips() * lanes;
    const int64_t whole = Rows ? count : count & -lanes;
    const int64_t overlap = count < lanes ? 0 : padded - count;
    for (int64_t block = 0, slot = 0, end = blocks, top = count - 1; block < end; ++block) {
      for (int64_t i = 0; i < whole; ++i) body(slot++, block, i);
      for (int64_t i = whole; i < padded; ++i) body(slot++, block, std::min(i - overlap, top));
    }
  }

  // body(slot) for each vector of slots.
  SOFTMAX_EXT_LOOP void each_vector_of_slots(const auto body, const auto... ahead) const {
    for (int64_t slot = 0, end = slots(); slot < end; slot += lanes) {
      if constexpr (!Rows) (ahead.template touch<1>(slot / lanes, 0), ...);
      body(slot);
    }
  }

  void fill(C* statistic, C value) const {
    each_vector_of_slots([=](int64_t slot) { store(statistic + slot, Vec<C>(value)); });
  }

  // An operand that has one element a line, as a statistic: where it lies, or else `buffer`.
  C* statistic_for(const Operand& operand, C* buffer) const {
    const Place lines = place(operand);
    const bool fits = lines.line_stride == 1 && blocks == 1 && count % lanes == 0;
    return fits ? static_cast<C*>(operand.data) + lines.origin : buffer;
  }

  [[gnu::noinline]] C* read_lines(const Operand& operand, C* buffer) const {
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

  // Sums each of the source's vectors over each line.
  void sum(PerLine<C>* sums, const auto& source, const auto& kept, const auto&... ahead) const {
    loops().fold(sums, decltype(source(Strip{})(0)){}, Add(), source, kept, ahead...);
  }

  // ---- Memory. T is the plan's dtype.

  // Whether the operand's own memory can serve as strips.
  bool in_place(const Operand& operand) const {
    return operand.dtype == plan.dtype && blocks == 1 &&
           (Rows ? operand.step == 1 : operand.strides[plan.line_dim] == 1 && count >= lanes);
  }

  template <class T = C>
  View<T> own(const Operand& operand) const {
    const Place lines = place(operand);
    return {static_cast<T*>(operand.data) + lines.origin, Rows ? lines.line_stride : operand.step,
            Rows ? 0 : -count & (lanes - 1)};
  }

  // The operand's values, where they lie or in `buffer`. With `shared`, rows that are all the same
  // are packed once.
  template <class T = C>
  [[gnu::noinline]] View<T> read(const Operand& operand, C* buffer, bool shared = false) const {
    if (in_place(operand)) return own<T>(operand);
    shared &= Rows && blocks == 1 && operand.strides[plan.line_dim] == 0;
    lines(0, shared ? 1 : count).move(pack<C>, operand, buffer);
    return {reinterpret_cast<T*>(buffer), shared ? 0 : pitch()};  // A plan that packs has T = C.
  }

  // Has body(view) fill the operand's own memory, or else `buffer`, which is then copied there.
  template <class T = C>
  void write_through(const Operand& operand, C* buffer, const auto& body) const {
    const bool direct = in_place(operand);
    body(direct ? own<T>(operand) : View<T>{reinterpret_cast<T*>(buffer), pitch()});
    if (!direct) move(unpack<C>, operand, buffer);
  }

  // Writes a source to the operand. `buffer` may be one that the source reads.
  template <class T = C, bool MayStream = false>
  void write(const Operand& operand, C* buffer, const auto& source, const auto&... ahead) const {
    write_through<T>(operand, buffer, [&](View<T> view) {
      if constexpr (MayStream) {
        loops().write(Streamed<View<T>>{view, plan.streams}, source, ahead...);
      } else {
        loops().write(view, source, ahead...);
      }
    });
  }

  void fill_zeros(const Operand& operand, C* buffer) const {
    if (!Rows || operand.step != 1 || blocks > 1)
      return write(operand, buffer, constant(Vec<C>(0)));
    const int64_t bytes = c10::elementSize(operand.dtype);
    const Place lines = place(operand);
    for (int64_t line = 0; line < count; ++line) {
      std::memset(static_cast<char*>(operand.data) + lines(0, line) * bytes, 0, length * bytes);
    }
  }

  // ---- Prefetching.

  // The operand's part of the tile or chunk that probably comes next, or with `tiles` of 0, of this
  // one.
  [[gnu::noinline]] Prefetch<C> next(const Operand& operand, int64_t tiles = 1) const {
    if (!plan.prefetches) return nothing();
    const Place lines = place(operand);
    const int64_t bytes = c10::elementSize(operand.dtype);
    const auto address = reinterpret_cast<uintptr_t>(operand.data) + lines.origin * bytes;
    if (Rows ? operand.step == 1 : lines.line_stride == 1 && blocks == 1) {
      return {address + tiles * distance_to_next(operand) * bytes,
              (Rows ? lines.line_stride : lanes) * bytes, operand.step * bytes};
    }
    // A transposed tile that is one span of memory is fetched as if it were not transposed.
    const int64_t span =
        lines(blocks - 1, count - 1) - lines.origin + (length - 1) * operand.step + 1;
    if (span != blocks * count * length) return nothing();
    const uintptr_t next = address + tiles * span * bytes;
    if (Rows) return {next, length * bytes, bytes};
    return {next, 0, 0, blocks * count * bytes / strips()};
  }

  // What follows the last pass over this tile or chunk. Chunks are finished backwards, so that is
  // the chunk before, unless it is still in cache, and otherwise the same part of the next tile.
  [[gnu::noinline]] Prefetch<C> after_finish(const Operand& operand) const {
    if (!is_chunked()) return next(operand);
    const int64_t total = plan.chunks.total(), size = plan.chunks.size(0);
    if (begin > 0 && slots() * total * sizeof(C) > kCachedTileBytes) {
      return elements(-2 * size, size).next(operand);
    }
    Prefetch<C> ahead = elements(-begin, total).next(operand);
    if (ahead.element_bytes > 0)
      ahead.address += begin * operand.step * c10::elementSize(operand.dtype);
    return ahead;
  }

  Prefetch<C> nothing() const { return Prefetch<C>::none(&plan); }

 private:
  // In elements, to the next chunk, or the next lines, or the first lines at the next index.
  int64_t distance_to_next(const Operand& operand) const {
    if (begin + length < plan.chunks.total()) return length * operand.step;
    const int64_t dim = plan.line_dim, line = index[dim] + first;
    const bool wraps = dim > 0 && line + count == plan.lines.total();
    return (wraps ? operand.strides[dim - 1] - line * operand.strides[dim]
                  : count * operand.strides[dim]) -
           begin * operand.step;
  }

  void pair_lines(const Operand& operand, C* __restrict statistic, const auto& copy) const {
    const Place lines = place(operand);
    C* __restrict data = static_cast<C*>(operand.data);
    if (lines.line_stride == 1 && slots() == count) {
      for (int64_t line = 0, end = count; line < end; ++line)
        copy(data[lines.origin + line], statistic[line]);
    } else {
      each_slot([&](int64_t slot, int64_t block, int64_t line) {
        copy(data[lines(block, line)], statistic[slot]);
      });
    }
  }

  [[gnu::noinline]] void move(void (*direction)(const Strided&, const Packed<C>&),
                              const Operand& operand, C* buffer) const {
    const Place lines = place(operand);
    void* data = static_cast<char*>(operand.data) + lines.origin * c10::elementSize(operand.dtype);
    Strided strided{data,  operand.dtype,     length, operand.step,
                    count, lines.line_stride, blocks, lines.block_stride};
    if (!Rows) {
      std::swap(strided.along, strided.across),
          std::swap(strided.along_stride, strided.across_stride);
    } else if (operand.step == 1 && blocks == 1 && lines.line_stride == length &&
               pitch() == length) {
      strided.along *= std::exchange(strided.across, 1);  // Rows that lie end to end are one run.
    }
    direction(strided, {buffer, pitch(), block_strips() * (Rows ? pitch() : lanes), Rows});
  }
};

// Calls body<T>() with the type of the plan's dtype. Outside the pipeline, only columns can be of
// 16 bits.
template <class Tile, bool IsPipelined = false, class C = typename Tile::C>
void with_element_type(const Plan& plan, const auto& body) {
  if constexpr (sizeof(C) == 4 && (IsPipelined || !Tile::kRows) && !kInstructionSet.is_emulated) {
    if (plan.dtype == c10::kBFloat16) return body.template operator()<c10::BFloat16>();
    if (plan.dtype == c10::kHalf) return body.template operator()<c10::Half>();
  }
  body.template operator()<C>();
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
