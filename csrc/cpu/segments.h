// Plain rows as the pipeline sees them: in segments, which fit the L1 cache however long a row is.
#pragma once

#include "partials.h"
#include "strands.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

struct Segment {
  int64_t row, begin = 0;
  int64_t slot = 0;  // In a ring of segments.
};

// A row of one segment must not be cut into chunks, which would each take it for their own.
static_assert(kChunkBytes == 2 * kSegmentBytes && kKeptSegmentBytes <= kSegmentBytes);

// Whether rows are so short that they take the pipeline's simpler loop.
template <class C>
bool are_short(int64_t length) {
  return !kIsEmulated && length <= kShortRowVectors * kLanes<C>;
}

// How a row, or a chunk that begins on a segment, is cut. Each segment is longer than a vector.
template <class C>
struct Segments {
  int64_t length, count, size;

  static Segments of_row(int64_t length, int64_t bytes) {
    const int64_t size = bytes / sizeof(C);
    return length <= 2 * size ? Segments{length, 1, length} : Segments{0, 0, size}.of(length);
  }
  Segments of(int64_t chunk_length) const {
    if (chunk_length == length) return *this;
    return {chunk_length, (chunk_length - kLanes<C> - 1) / size + 1, size};
  }

  int64_t size_of(int64_t part) const { return part + 1 < count ? size : length - part * size; }
  // Of a ring that holds their terms until they are written.
  int64_t slots() const { return are_short<C>(length) ? 2 * kShortRowLag : count + 1; }
  // Whole vectors that hold any of them.
  int64_t pitch() const { return (size + kLanes<C>)&-kLanes<C>; }
};

// Rows in a tensor or in scratch, in the dtype that they have there.
template <class C, class T>
struct RowsOf {
  using Compute = C;
  T* data;
  int64_t pitch;

  SOFTMAX_EXT_INLINE T* first(Segment segment) const {
    return data + segment.row * pitch + segment.begin;
  }

  SOFTMAX_EXT_INLINE auto operator()(Segment segment) const {
    return [first = first(segment)](int64_t at) SOFTMAX_EXT_INLINE { return load<C>(first + at); };
  }

  Lookahead<C> lookahead() const {
    constexpr int64_t bytes = sizeof(T);
    return {reinterpret_cast<uintptr_t>(data) + kPipelineAheadBytes, pitch * bytes, bytes};
  }
};

// Where terms wait for their row's sum: in rows, or in the slots of a ring.
template <class C>
struct Kept {
  C* data;
  int64_t row_pitch, step, slot_pitch;

  SOFTMAX_EXT_INLINE typename Strands<C, true>::Cursor operator()(Segment segment) const {
    return {data + segment.row * row_pitch + segment.begin * step + segment.slot * slot_pitch};
  }
};

// The peak and the sum of each segment. With a pitch of 0, each row takes the place of the last.
template <class C>
struct Summaries {
  C *peaks, *sums;
  int64_t pitch;

  Partials<C> partials(int64_t row, int64_t segments) const {
    return Partials<C>::of_row(peaks + row * pitch, sums - peaks, segments);
  }
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
