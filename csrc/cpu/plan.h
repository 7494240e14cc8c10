// Every choice about how a call runs. Kernels only carry the plan out.
//   line     the elements that are normalised together
//   tile     a few lines that fit the cache. A tile of short dims repeats them in blocks
//   strip    one row of a tile, or as many of its columns as a vector has lanes
//   chunk    a part of a tile's long lines, with statistics of its own
//   segment  the same for one row in the pipeline
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/tuning.h"

namespace softmax_ext::cpu {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct InstructionSet {
  int64_t vector_bytes;
  bool can_stream = false;
  // at::vec has only loops over lanes, which are so slow to compile that there are only tiles.
  bool is_emulated = false;

  // The most vectors of a strip that is held in registers. Longer columns gain nothing, and longer
  // lines that lie end to end are rows.
  constexpr int64_t register_vectors(bool rows, int64_t element_bytes) const {
    return std::min(kMaxRegisterVectors,
                    rows ? kMaxRegisterBytes / vector_bytes : vector_bytes / element_bytes - 1);
  }
};

// `total` items in `parts` nearly equal parts, which start at multiples of `granule`.
class Split {
 public:
  Split() = default;
  explicit Split(int64_t total) : total_(total), size_(total) {}
  // A part has at least `granule` items, unless `total` is less, and fewer than most + granule.
  Split(int64_t total, int64_t most, int64_t granule = 1) : Split(total) {
    if (total <= most) return;
    size_ = ceil_div(ceil_div(total, ceil_div(total, most)), granule) * granule;
    parts_ = ceil_div(total - granule + 1, size_);
  }

  // Parts of just `size` items, and a last one of more than `least`.
  static Split exactly(int64_t total, int64_t size, int64_t least) {
    Split split(total);
    split.size_ = size, split.parts_ = (total - least - 1) / size + 1;
    return split;
  }

  int64_t total() const { return total_; }
  int64_t parts() const { return parts_; }
  int64_t begin(int64_t part) const { return part * size_; }
  int64_t size(int64_t part) const { return part + 1 < parts_ ? size_ : total_ - begin(part); }
  int64_t largest() const { return std::max(size(0), size(parts_ - 1)); }

 private:
  int64_t total_ = 1, size_ = 1, parts_ = 1;
};

enum class Schedule { kInRegisters, kInTiles, kPipelined };

// Where a softmax's exponentials wait for the sum of their line. Otherwise they are computed again.
// A ring holds the segments of one row of the pipeline.
enum class Kept { kNowhere, kInResult, kInScratch, kInRing };

struct Plan {
  Schedule schedule{};
  bool is_double = false;   // The compute type, which is otherwise float.
  bool rows = false;        // A vector holds elements of one line, and not one of many lines.
  bool is_short = false;    // Rows are a few vectors long, and take simpler loops.
  bool may_pack = true;     // Operands go through scratch if their dtype or strides need it.
  c10::ScalarType dtype{};  // In which the loops meet them.
  bool streams = false;     // The result goes around the cache.
  bool prefetches = false;  // Tiles do. The pipeline always does.
  Kept kept{};

  // A tile takes consecutive lines from `line_dim`, and may repeat them in blocks, for consecutive
  // indices of `block_dim`. One of those two dims is then short, and is taken whole.
  int64_t line_dim = 0, block_dim = -1, tiles = 1;
  Split lines, blocks;
  Split chunks, segments;      // Of a line. Only the pipeline has segments.
  bool shares_chunks = false;  // Threads share the chunks of each tile, for want of tiles.
};

// The op, the options, the length and the inner size alone decide the order of additions. So
// results depend neither on the number of lines or threads, nor on the layout of the inputs.
Plan make_plan(const Softmax& call, InstructionSet instructions);
// `gradient` is the result of the backward pass, or null.
Plan make_plan(const Loss& loss, const Operand* gradient, InstructionSet instructions);

// This thread's latest, which tests ask for.
const Plan& last_plan();

}  // namespace softmax_ext::cpu
