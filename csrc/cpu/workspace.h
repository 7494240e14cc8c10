// What a tile's rows leave between their sums and their results, in the pipeline.
#pragma once

#include "pipeline.h"
#include "tile.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
class Workspace {
 public:
  // Terms are kept for a `result`, if there is one and there is room. With `overlaps`, each row is
  // written while the next is summed.
  Workspace(const Tile<C, true>& tile, bool overlaps, const Operand* result)
      : segments_(Segments<C>::of_row(tile.length, tile.tiling.segment_bytes)),
        rows_(overlaps ? 1 : tile.count),
        pitch_(ceil_div(segments_.count, kLanes<C>) * kLanes<C>),
        overlaps_(overlaps),
        borrowed_(result && segments_.count > 1 ? tile.borrow(*result) : std::nullopt),
        kept_size_(result && !borrowed_ ? room_for_terms(tile) : 0),
        memory_(1, 2 * rows_ * pitch_ + kept_size_) {}

  template <class T>
  Pipeline<C, T> pipeline(int passes, const Tile<C, true>& chunk) {
    return {.passes = passes,
            .count = chunk.count,
            .segments = segments_.of(chunk.length),
            .summaries = summaries(overlaps_ ? 0 : chunk.begin / segments_.size),
            .kept = kept(chunk.begin)};
  }

  // Afterwards, the summary of a row's first segment holds for the whole row.
  void merge_rows(Merge<C> merge) {
    for (int64_t row = 0; row < rows_ && segments_.count > 1; ++row) {
      merge(summaries().partials(row, segments_.count));
    }
  }

  Summaries<C> summaries(int64_t first = 0) {
    return {memory_[0] + first, memory_[0] + rows_ * pitch_ + first, overlaps_ ? 0 : pitch_};
  }

 private:
  int64_t room_for_terms(const Tile<C, true>& tile) const {
    const int64_t size = overlaps_ ? segments_.slots() * segments_.pitch() : tile.buffer_size();
    return size * sizeof(C) <= kMaxKeptBytes ? size : 0;
  }

  std::optional<Kept<C>> kept(int64_t begin) {
    if (borrowed_) return Kept<C>{borrowed_->data + begin, borrowed_->pitch, 1, 0};
    if (kept_size_ == 0) return std::nullopt;
    C* const room = memory_[0] + 2 * rows_ * pitch_;
    if (overlaps_) return Kept<C>{room, 0, 0, segments_.pitch()};
    return Kept<C>{room + begin, kept_size_ / rows_, 1, 0};
  }

  Segments<C> segments_;
  int64_t rows_, pitch_;
  bool overlaps_;
  std::optional<Strands<C, true>> borrowed_;
  int64_t kept_size_;
  Scratch<C> memory_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
