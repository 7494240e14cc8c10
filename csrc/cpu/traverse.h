// Spreads tiles over threads, and long lines over chunks.
//
// A kernel that normalises lines is a class with these members:
//   Stats, kBuffers                     its array of PerLine statistics, and its scratch buffers
//   reduce(tile, scratch, stats)        fills the statistics, and returns the strands that it holds
//   merge(partials)                     makes each chunk's statistics hold for the whole line
//   reload(tile, scratch)               returns again what reduce() held for a chunk
//   finish(tile, scratch, held, stats)  writes the result
#pragma once

#include <memory>

#include "partials.h"
#include "threads.h"
#include "tile.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// body(i, scratch) for each i below `count`, where each i stands for about `elements` elements.
template <class C, class Body>
void in_parallel(int64_t count, int64_t elements, int64_t buffers, int64_t buffer_size,
                 bool streams, const Body& body, bool backwards = false) {
  const auto task = [&](int64_t begin, int64_t end) {
    const FlushSubnormals mode;
    Scratch<C> scratch(buffers, buffer_size);
    for (int64_t i = begin; i < end; ++i) body(backwards ? begin + end - 1 - i : i, scratch);
    if (streams) finish_streaming();
  };
  if (count == 1) return task(0, 1);
  parallel_for(count, ceil_div(kThreadGrain, elements), task);
}

template <class C, bool Rows, class Body>
void each_tile(const Shape& shape, const Tiling& tiling, const Body& body) {
  const auto visit = [&](int64_t number, Scratch<C>& scratch) {
    Dims index = shape.sizes;
    Tile<C, Rows> tile{tiling, number, index, 0, 1, 1, 0, shape.length};
    for (int64_t dim = std::ssize(index) - 1; dim >= 0; --dim) {
      const Split* split = dim == tiling.line_dim    ? &tiling.lines
                           : dim == tiling.block_dim ? &tiling.blocks
                                                     : nullptr;
      const int64_t parts = split ? split->parts() : shape.sizes[dim], part = number % parts;
      number /= parts;
      index[dim] = split ? split->begin(part) : part;
      if (split) (dim == tiling.line_dim ? tile.count : tile.blocks) = split->size(part);
    }
    body(tile, scratch);
  };
  const Tile<C, Rows> largest{
      tiling, 0, shape.sizes, 0, tiling.lines.largest(), tiling.blocks.largest(), 0, shape.length};
  const int64_t elements = largest.blocks * largest.count * shape.length;
  if (tiling.chunks.parts() == 1) {
    in_parallel<C>(tiling.tiles, elements, tiling.buffers, largest.buffer_size(), tiling.streams,
                   visit);
  } else if (share_evenly(tiling.tiles)) {
    in_parallel<C>(tiling.tiles, elements, 0, 0, tiling.streams, visit);
  } else {
    // Too few to share out evenly. The threads share each tile's chunks instead.
    const FlushSubnormals mode;
    Scratch<C> unused(0, 0);
    for (int64_t number = 0; number < tiling.tiles; ++number) visit(number, unused);
  }
}

// body(tile, scratch) for tiles of whole lines that cover the shape.
template <class C, class Body>
void traverse(const Shape& shape, const Tiling& tiling, const Body& body) {
  tiling.rows ? each_tile<C, true>(shape, tiling, body) : each_tile<C, false>(shape, tiling, body);
}

// body(chunk, scratch) for each chunk of a tile. Long lines get `buffers` of their own.
template <class Tile, class C, class Body>
void each_chunk(const Tile& tile, Scratch<C>& scratch, int64_t buffers, const Body& body,
                bool backwards = false) {
  const Split& chunks = tile.tiling.chunks;
  if (chunks.parts() == 1) return body(tile, scratch);
  const Tile largest = tile.elements(0, chunks.largest());
  in_parallel<C>(chunks.parts(), largest.slots() * largest.length, buffers, largest.buffer_size(),
                 tile.tiling.streams, [&](int64_t part, Scratch<C>& own) {
    body(tile.elements(chunks.begin(part), chunks.size(part)), own);
  }, backwards);
}

// The statistics of a tile's long lines, found chunk by chunk and then merged.
template <class Tile, class Kernel, class C = typename Tile::C>
class ChunkStatistics {
 public:
  using Stats = typename Kernel::Stats;

  ChunkStatistics(const Tile& tile, Scratch<C>& scratch, const Kernel& kernel)
      : chunks_(tile.tiling.chunks),
        slots_(tile.slots()),
        all_(new C[chunks_.parts() * kCount * slots_]) {
    each_chunk(tile, scratch, Kernel::kBuffers, [&](const Tile& chunk, Scratch<C>& scratch) {
      Stats stats;
      kernel.reduce(chunk, scratch, stats);
      for (int64_t i = 0; i < kCount; ++i) std::copy_n(stats[i], slots_, of(chunk) + i * slots_);
    });
    for (int64_t slot = 0; slot < slots_; slot += kLanes<C>) {
      kernel.merge(Partials<C>{&all_[slot], chunks_.parts(), kCount * slots_, slots_,
                               std::min(kLanes<C>, slots_ - slot)});
    }
  }

  void recall(const Tile& chunk, Stats& stats) {
    for (int64_t i = 0; i < kCount; ++i) std::copy_n(of(chunk) + i * slots_, slots_, stats[i]);
  }

 private:
  static constexpr int64_t kCount = std::extent_v<Stats>;
  C* of(const Tile& chunk) { return &all_[chunk.begin / chunks_.size(0) * kCount * slots_]; }

  const Split& chunks_;
  int64_t slots_;
  std::unique_ptr<C[]> all_;
};

// Finds the statistics of a tile's lines, however long.
template <class Tile, class Kernel>
void reduce(const Tile& tile, Scratch<typename Tile::C>& scratch, const Kernel& kernel,
            typename Kernel::Stats& stats) {
  if (!tile.is_chunked()) {
    kernel.reduce(tile, scratch, stats);
  } else {
    ChunkStatistics(tile, scratch, kernel).recall(tile, stats);
  }
}

// Finds the statistics of a tile's lines, and writes the result.
template <class Tile, class Kernel>
void normalise(const Tile& tile, Scratch<typename Tile::C>& scratch, const Kernel& kernel) {
  if (!tile.is_chunked()) {
    typename Kernel::Stats stats;
    kernel.finish(tile, scratch, kernel.reduce(tile, scratch, stats), stats);
    return;
  }
  ChunkStatistics merged(tile, scratch, kernel);
  // Backwards, since the last chunks are the ones still in cache.
  each_chunk(tile, scratch, Kernel::kBuffers,
             [&](const Tile& chunk, auto& scratch) {
    typename Kernel::Stats stats;
    merged.recall(chunk, stats);
    kernel.finish(chunk, scratch, kernel.reload(chunk, scratch), stats);
  },
             /*backwards=*/true);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
