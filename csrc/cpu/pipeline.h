// The order in which the segments of some rows go through their stages.
#pragma once

#include <optional>

#include "stages.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Makes each segment's peak and sum hold for the whole row.
template <class C>
using Merge = void (*)(const Partials<C>&);

// Some rows, or a chunk of each, and where their results go.
template <class C, class T>
struct Pipeline {
  int passes;  // kSums, kWrites or both. Only whole rows can have both.
  int64_t count;
  Segments<C> segments;
  Summaries<C> summaries;
  RowsOf<C, T> result{};
  bool streams = false;
  Merge<C> merge = nullptr;
  std::optional<Kept<C>> kept{};

  bool keeps_in_result() const { return kept && static_cast<void*>(kept->data) == result.data; }
  bool is_short() const { return passes == (kSums | kWrites) && are_short<C>(segments.length); }
};

// A row is written while the next is summed, each segment beside the one below it. The ring has a
// slot to spare, so a segment's terms go where the last step has just read.
//
// `row` counts the rows that are summed, if any are. Everything comes by value, so that stores
// cannot alias it.
template <int Active, class C, class T, class Kernel, class... Lookaheads>
__attribute__((noinline)) void flow(const Pipeline<C, T> pipeline, int64_t row, const int64_t end,
                                    const Kernel stages, const Lookaheads... ahead) {
  constexpr bool sums = Active & kSums, writes = Active & kWrites;
  constexpr int64_t lag = sums && writes;
  const Segments<C> segments = pipeline.segments;
  const auto [peaks, summaries, pitch] = pipeline.summaries;
  const int64_t parts = segments.count, size = segments.size, slots = segments.slots();
  const bool is_end_to_end = pipeline.result.pitch == segments.length;
  const bool keeps_in_result = pipeline.keeps_in_result();
  const auto lines_to_write = keeps_in_result || (writes && !pipeline.streams)
                                  ? pipeline.result.lookahead()
                                  : Lookahead<C>::none(peaks);
  Outlet<C, T> outlet(pipeline.streams);

  Step<C> step;
  bool is_scanned = false;
  for (int64_t slot = row * parts % slots; row < end; ++row) {
    for (int64_t part = 0; part < parts; ++part) {
      const bool ends_row = part + 1 == parts, is_final = ends_row && row + 1 == end;
      const int64_t begin = part * size, next_slot = slot + 1 < slots ? slot + 1 : 0;
      step.length = segments.size_of(part);
      step.fresh = RowSweep<C>::fresh_lanes(step.length);
      step.later = step.now = {row, begin, slot};
      step.earlier = {row - lag, begin, lag ? next_slot : slot};
      slot = next_slot;

      // A segment is scanned by the step before, unless their lengths differ.
      if (sums && Kernel::kHasPeaks && !is_scanned) {
        step.peak = advance<kScans, false>(stages, step, outlet, []<int>(int64_t) {}).later_peak;
      }
      is_scanned = !is_final && segments.size_of(ends_row ? 0 : part + 1) == step.length;
      if (is_scanned) step.later = ends_row ? Segment{row + 1} : Segment{row, begin + size};

      if (writes) {
        const int64_t index = step.earlier.row * pitch + part;
        step.earlier_peak = Vec<C>(peaks[index]);
        step.earlier_statistic = stages.statistic(Vec<C>(summaries[index]));
        outlet.aim(pipeline.result.first(step.earlier), step.length,
                   !ends_row || (is_end_to_end && !is_final));
      }
      // The first stage is followed in memory, and so is the last, whose rows have left L1. Beside
      // two inputs, there is no room for that.
      const int64_t lead = Kernel::kHasPeaks, written = keeps_in_result ? row : row - lag;
      const Segment front = parts > 1 ? Segment{row, begin + lead * size} : Segment{row + lead};
      const auto prefetch = [&]<int N>(int64_t at) SOFTMAX_EXT_INLINE {
        if (sums) (ahead.template touch<N, kL1>(front.row, front.begin + at), ...);
        if constexpr (writes && Kernel::kKeepsTerms) {
          RowsOf<C, C>{stages.keep(step.earlier).data}.lookahead().template touch<N, kL1>(0, at);
        } else if (writes && (!sums || sizeof...(ahead) == 1)) {
          (ahead.template touch<N, kL1>(step.earlier.row, begin + at), ...);
        }
        lines_to_write.template touch<N, kL1>(written, begin + at);
      };
      const Findings<C> found =
          advance<(sums ? kScans : 0) | Active, false>(stages, step, outlet, prefetch);
      if (sums) {
        peaks[row * pitch + part] = first_lane(std::exchange(step.peak, found.later_peak));
        summaries[row * pitch + part] = first_lane(found.summary);
      }
    }
    if (lag && parts > 1) pipeline.merge(pipeline.summaries.partials(row, parts));
  }
}

// The same for short rows, whose stages are further apart.
template <class C, class T, class Kernel, class... Lookaheads>
__attribute__((noinline)) void flow_short(const Pipeline<C, T> pipeline, const Kernel stages,
                                          const Lookaheads... ahead) {
  constexpr int64_t lag = kShortRowLag, ring = 4 * lag;
  const int64_t count = pipeline.count, length = pipeline.segments.length;
  const Vec<C> fresh = RowSweep<C>::fresh_lanes(length);
  const bool is_end_to_end = pipeline.result.pitch == length;
  Vec<C> peaks[ring], statistics[ring];  // Of the rows under way.
  const auto lines_to_write =
      pipeline.streams ? Lookahead<C>::none(peaks) : pipeline.result.lookahead();
  Outlet<C, T> outlet(pipeline.streams);

  const auto take = [&]<int Active>(int64_t row) SOFTMAX_EXT_INLINE {
    const auto whole = [](int64_t row) { return Segment{row, 0, row & (2 * lag - 1)}; };
    const auto of = [](Vec<C>* values, int64_t row) -> Vec<C>& { return values[row & (ring - 1)]; };
    const int64_t later = row + lag, earlier = row - lag;
    const Step<C> step{length,         fresh,          whole(later),       whole(row),
                       whole(earlier), of(peaks, row), of(peaks, earlier), of(statistics, earlier)};
    if (Active & kWrites) {
      outlet.aim(pipeline.result.first(step.earlier), length, is_end_to_end && earlier + 1 < count);
    }
    const Findings<C> found =
        advance<Active, true>(stages, step, outlet, [&]<int N>(int64_t at) SOFTMAX_EXT_INLINE {
      if (Active & (Kernel::kHasPeaks ? kScans : kSums)) {
        (ahead.template touch<N, kL1>(Kernel::kHasPeaks ? later : row, at), ...);
      }
      if (Active & kWrites) lines_to_write.template touch<N, kL1>(earlier, at);
    });
    if (Kernel::kHasPeaks && (Active & kScans)) of(peaks, later) = found.later_peak;
    if (Active & kSums) of(statistics, row) = stages.statistic(found.summary);
  };

  // While the pipeline fills and empties, its stages go one by one.
  for (int64_t row = -lag; row < count + lag; ++row) {
    for (; row >= lag && row + lag < count; ++row) {
      take.template operator()<kScans | kSums | kWrites>(row);
    }
    if (Kernel::kHasPeaks && row + lag < count) take.template operator()<kScans>(row);
    if (row >= 0 && row < count) take.template operator()<kSums>(row);
    if (row >= lag) take.template operator()<kWrites>(row);
  }
}

// The stage that comes first prefetches `ahead`.
template <class C, class T>
void run_long(const Pipeline<C, T>& pipeline, const auto& stages, const auto&... ahead) {
  const int64_t count = pipeline.count, parts = pipeline.segments.count;
  if (pipeline.passes == kSums) return flow<kSums>(pipeline, 0, count, stages, ahead...);
  if (pipeline.passes == kWrites) return flow<kWrites>(pipeline, 0, count, stages, ahead...);
  flow<kSums>(pipeline, 0, 1, stages, ahead...);
  if (parts > 1) pipeline.merge(pipeline.summaries.partials(0, parts));
  if (count > 1) flow<kSums | kWrites>(pipeline, 1, count, stages, ahead...);
  flow<kWrites>(pipeline, count - 1, count, stages, ahead...);
}

template <class C, class T>
void run_any(const Pipeline<C, T>& pipeline, const auto& stages, const auto&... ahead) {
  if constexpr (!kIsEmulated) {
    if (pipeline.is_short()) return flow_short(pipeline, stages, ahead...);
  }
  run_long(pipeline, stages, ahead...);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
