// How a call's lines are cut into tiles.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "threads.h"
#include "tuning.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whether so many whole tiles keep all the threads busy to the end, or nearly.
inline bool share_evenly(int64_t tiles) {
  const int64_t threads = thread_count();
  return tiles % threads == 0 || tiles > kTilesPerThread * threads;
}

// `total` items in `parts` nearly equal parts, which start at multiples of `granule`.
class Split {
 public:
  Split() = default;
  // A part has at least `granule` items, unless `total` is less, and fewer than most + granule.
  Split(int64_t total, int64_t most, int64_t granule) : total_(total), size_(total) {
    if (total <= most) return;
    size_ = ceil_div(ceil_div(total, ceil_div(total, most)), granule) * granule;
    parts_ = ceil_div(total - granule + 1, size_);
  }

  int64_t total() const { return total_; }
  int64_t parts() const { return parts_; }
  int64_t begin(int64_t part) const { return part * size_; }
  int64_t size(int64_t part) const { return part + 1 < parts_ ? size_ : total_ - begin(part); }
  int64_t largest() const { return std::max(size(0), size(parts_ - 1)); }

 private:
  int64_t total_ = 1, size_ = 1, parts_ = 1;
};

// A tile takes consecutive lines from `line_dim`, and may repeat them in blocks, for consecutive
// indices of `block_dim`. One of those two dims is then short, and is taken whole. Long lines are
// cut into chunks.
struct Tiling {
  bool rows;  // A vector holds elements of one line. Otherwise it holds one element of many lines.

  bool is_short;         // See RowSweep.
  bool streams = false;  // The result goes around the cache.
  int64_t line_dim, block_dim;
  Split lines, blocks, chunks;
  int64_t buffers, segment_bytes;  // See Work.
  int64_t tiles = 1;

  bool is_pipelined() const { return segment_bytes > 0; }
};

// What a kernel asks of its tiles.
struct Work {
  int64_t buffers;          // Of scratch. None means that it works in place.
  bool is_light = false;    // It has too little arithmetic to hide a wait for memory.
  bool only_bands = false;  // It takes short strands as bands in every pass, and never sweeps them.
  // The rest is for the pipeline, which alone can work in place.
  int64_t segment_bytes = 0;
  bool has_statistics = false;      // It has a PerLine, which bounds the lines of a tile.
  const Operand* result = nullptr;  // Which may be streamed.
  int64_t inputs = 1;               // Of the result's size.
};

// The work, the length and the inner size alone decide the order of additions. So results depend
// neither on the number of lines or threads, nor on the layout of `source`, which is read.
template <class C>
Tiling choose_tiling(const Shape& shape, const Operand& source, Work work);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
