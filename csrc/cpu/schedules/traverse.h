// Spreads tiles over threads, and long lines over chunks.
#pragma once

#include <memory>

#include "cpu/schedules/partials.h"
#include "cpu/schedules/tile.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class Tile>
using Visit = c10::function_ref<void(const Tile&, Scratch<typename Tile::C>&)>;

// body(i, scratch) for each i below `count`, which stands for a tile no larger than `largest`.
template <class Tile, class C = typename Tile::C>
void in_parallel(int64_t count, const Tile& largest, bool backwards, const auto& body) {
  const Plan& plan = largest.plan;
  // A tile in chunks leaves the scratch to them.
  const bool needs_scratch = largest.length == plan.chunks.largest() &&
                             (plan.may_pack || plan.schedule != Schedule::kPipelined);
  const auto task = [&](int64_t begin, int64_t end) {
    const FlushSubnormals mode;
    Scratch<C> scratch(kBuffers, needs_scratch ? largest.buffer_size() : 0);
    for (int64_t i = begin; i < end; ++i) body(backwards ? begin + end - 1 - i : i, scratch);
    if (plan.streams) finish_streaming();
  };
  if (count == 1 || (plan.shares_chunks && largest.length == plan.chunks.total()))
    return task(0, count);
  parallel_for(count, ceil_div(kThreadGrain, largest.blocks * largest.count * largest.length),
               task);
}

// Visits tiles of whole lines that cover the shape.
template <class Tile>
void each_tile(const Shape& shape, const Plan& plan, Visit<Tile> visit) {
  const Tile largest{plan, 0,           shape.sizes, 0, plan.lines.largest(), plan.blocks.largest(),
                     0,    shape.length};
  in_parallel(plan.tiles, largest, /*backwards=*/false, [&](int64_t number, auto& scratch) {
    Dims index = shape.sizes;
    Tile tile{plan, number, index, 0, 1, 1, 0, shape.length};
    for (int64_t dim = std::ssize(index) - 1; dim >= 0; --dim) {
      const Split* split = dim == plan.line_dim    ? &plan.lines
                           : dim == plan.block_dim ? &plan.blocks
                                                   : nullptr;
      const int64_t parts = split ? split->parts() : shape.sizes[dim], part = number % parts;
      number /= parts;
      index[dim] = split ? split->begin(part) : part;
      if (split) (dim == plan.line_dim ? tile.count : tile.blocks) = split->size(part);
    }
    visit(tile, scratch);
  });
}

// The same in the plan's compute type and orientation.
void traverse(const Shape& shape, const Plan& plan, const auto& visit) {
  const auto in = [&]<class C>(C) {
    plan.rows ? each_tile<Tile<C, true>>(shape, plan, visit)
              : each_tile<Tile<C, false>>(shape, plan, visit);
  };
  plan.is_double ? in(double()) : in(float());
}

template <class Tile>
void each_chunk(const Tile& tile, Scratch<typename Tile::C>& scratch,
                std::type_identity_t<Visit<Tile>> visit, bool backwards = false) {
  const Split& chunks = tile.plan.chunks;
  if (chunks.parts() == 1) return visit(tile, scratch);
  in_parallel(chunks.parts(), tile.elements(0, chunks.largest()), backwards,
              [&](int64_t part, auto& own) {
    visit(tile.elements(chunks.begin(part), chunks.size(part)), own);
  });
}

// `count` statistics of a tile's long lines, which are found chunk by chunk and then folded.
template <class Tile, class C = typename Tile::C>
class ChunkStatistics {
 public:
  ChunkStatistics(const Tile& tile, Scratch<C>& scratch, int64_t count,
                  c10::function_ref<void(const Tile&, Scratch<C>&, PerLine<C>*)> summarize,
                  c10::function_ref<void(const Partials<C>&)> fold)
      : chunks_(tile.plan.chunks),
        count_(count),
        slots_(tile.slots()),
        all_(new C[chunks_.parts() * count * slots_]) {
    each_chunk(tile, scratch, [&](const Tile& chunk, Scratch<C>& scratch) {
      PerLine<C> statistics[kMaxStatistics];
      summarize(chunk, scratch, statistics);
      for (int64_t i = 0; i < count; ++i) std::copy_n(statistics[i], slots_, of(chunk, i));
    });
    for (int64_t slot = 0; slot < slots_; slot += kLanes<C>) {
      fold({&all_[slot], chunks_.parts(), count * slots_, slots_,
            std::min(kLanes<C>, slots_ - slot)});
    }
  }

  // What the fold has left for a chunk.
  void recall(const Tile& chunk, PerLine<C>* statistics) const {
    for (int64_t i = 0; i < count_; ++i) std::copy_n(of(chunk, i), slots_, statistics[i]);
  }

 private:
  static constexpr int64_t kMaxStatistics = 5;

  C* of(const Tile& chunk, int64_t statistic) const {
    return &all_[(chunk.begin / chunks_.size(0) * count_ + statistic) * slots_];
  }

  const Split& chunks_;
  int64_t count_, slots_;
  std::unique_ptr<C[]> all_;
};

// Where a tile's exponentials wait between its two passes, as the plan has it.
template <class C, bool Rows>
class KeptExponentials {
 public:
  [[gnu::noinline]] KeptExponentials(const Tile<C, Rows>& tile, const Operand& result)
      : result_(result),
        pitch_(tile.plan.kept == Kept::kInRing
                   ? ceil_div(tile.plan.segments.largest(), kLanes<C>) * kLanes<C>
                   : tile.pitch()),
        memory_(1, size_for(tile)) {}

  View<C, Rows> operator()(const Tile<C, Rows>& chunk) {
    if (chunk.plan.kept != Kept::kInResult)
      return {memory_[0] + chunk.begin * (Rows ? 1 : pitch_), pitch_};
    const View<C, Rows> own = chunk.own(result_);
    // Transposed rows wait untransposed.
    return chunk.in_place(result_) ? own : View<C, Rows>{own.data, chunk.length};
  }

 private:
  int64_t size_for(const Tile<C, Rows>& tile) const {
    const Plan& plan = tile.plan;
    // A slot to spare lets a segment's terms go where those of another have just been read.
    const int64_t slots = plan.is_short ? 2 * kShortRowLag : plan.segments.parts() + 1;
    if (plan.kept == Kept::kInRing) return slots * pitch_;
    return plan.kept == Kept::kInScratch && tile.is_chunked() ? tile.buffer_size() : 0;
  }

  const Operand& result_;
  int64_t pitch_;
  Scratch<C> memory_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
