// The pipeline's loops. Three segments of rows advance together, so that loads, arithmetic and
// stores overlap, and nothing waits for lanes to be folded. With one segment a row:
//   scan for the peak   row 0   row 1   row 2   row 3
//   summarize                   row 0   row 1   row 2   row 3
//   finish                              row 0   row 1   row 2   row 3
#pragma once

#include "cpu/memory/aligned_writer.h"
#include "cpu/schedules/steps.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// An op, the source of its values, and where its terms wait: in a view of rows, or nowhere.
template <class Operation, class Values, class Terms>
struct Stages {
  using Op = Operation;
  static constexpr bool kKeeps = !std::is_same_v<Terms, Discard>;
  Op op;
  Values values;
  Terms kept;
};
// Clang deduces an aggregate's arguments only from version 17.
template <class... Parts>
Stages(Parts...) -> Stages<Parts...>;

// Three segments of one length, and what is known of them.
template <class Op, class C>
struct InFlight {
  int64_t length;
  Vec<C> tail;  // See tail_mask.
  Strip later, now, earlier;
  Strip kept_now, kept_earlier;
  Vec<C> peak, earlier_peak;
  decltype(Op().normalizer({})) earlier_normalizer;
};

// Takes the segments through the passes, and calls prefetch<N>(at) for each N vectors. Returns the
// later one's peak, which is never -inf, and the middle one's sums.
template <int Passes, bool Short, class Stages, class Op, class C>
auto advance(const Stages& stages, const InFlight<Op, C>& flight, auto& writer,
             const auto& prefetch) {
  constexpr bool sums = Passes & kSummarize, writes = Passes & kFinish;
  constexpr int64_t lanes = kLanes<C>, stride = kUnroll * lanes;
  const auto values = [&](Strip segment, Vec<C> peak) {
    return [value = stages.values(segment), peak](int64_t at) {
      if constexpr (Op::kHasPeak) {
        return Exponentials<C>::of(value(at), peak);
      } else {
        return value(at);
      }
    };
  };
  // The segments of other passes may lie outside the tile.
  const Strip inside = sums ? flight.now : writes ? flight.earlier : flight.later;
  const auto logits = stages.values(Passes & kScan ? flight.later : inside);
  const auto now = values(inside, flight.peak),
             earlier = values(writes ? flight.earlier : inside, flight.earlier_peak);
  const auto term = [&](int64_t at) { return Op::summarize(now(at)); };
  const auto make = [&](int64_t at) {
    if constexpr (Stages::kKeeps) {
      return Op::finish({.term = stages.kept(flight.kept_earlier)(at)}, flight.earlier_normalizer);
    } else {
      return Op::finish(earlier(at), flight.earlier_normalizer);
    }
  };
  using Sums = Vecs<C, Op::kSums>;

  Vec<C> peak(std::numeric_limits<C>::lowest());
  const auto lead = [&]<int N>(int64_t at) {
    prefetch.template operator()<N>(at);
    if constexpr ((Passes & kScan) && Op::kHasPeak) {
      peak = Larger()(peak, fold_vectors<N, C>({}, at, logits, Discard(), Larger()));
    }
  };
  const auto visit = [&]<int N>(int64_t at, Sums& sum) {
    lead.template operator()<N>(at);
    if constexpr (writes) writer.template put<N>(at, make);
    if constexpr (sums)
      sum = Add()(sum, fold_vectors<N, C>(flight.kept_now, at, term, stages.kept, Add()));
  };

  // The first vector and the last, which overlaps the one before, and then those between.
  const int64_t last = flight.length - lanes, strides_end = lanes + (last - 1) / stride * stride;
  Sums sum{};
  lead.template operator()<1>(0), lead.template operator()<1>(last);
  if constexpr (writes) writer.begin(make);
  if constexpr (sums) {
    const std::array<Sums, 1> head{term(0)}, tail{term(last)};
    keep(stages.kept, flight.kept_now, 0, head), keep(stages.kept, flight.kept_now, last, tail);
    sum = Add()(head[0], tail[0] & flight.tail);
  }
  int64_t at = lanes;
  while (!Short && at < strides_end) {
    Sums block{};
    const int64_t end = sums ? std::min(strides_end, at + kSumBlock * stride) : strides_end;
    do {
      visit.template operator()<kUnroll>(at, block);
    } while ((at += stride) < end);
    sum = Add()(sum, block);
  }
  for (; at < last; at += lanes) visit.template operator()<1>(at, sum);
  if constexpr (writes) writer.end(make);
  return std::pair(fold_lanes(peak, Larger()), sum_lanes(sum));
}

// Some rows, or a chunk of each, and where their results go.
template <class C, class T>
struct Pipeline {
  int64_t count;
  Split segments;
  // Of each segment. With a `row_pitch` of 0, each row takes the place of the last.
  C* statistics;
  int64_t statistic_pitch, row_pitch;
  View<C, true, T> result{};
  bool streams = false;
  Kept kept{};

  C& statistic(int64_t which, int64_t row, int64_t segment) const {
    return statistics[which * statistic_pitch + row * row_pitch + segment];
  }

  template <class Op>
  void fold(int64_t row) const {
    constexpr int64_t lanes = kLanes<C>;
    const int64_t parts = segments.parts();
    if (parts > 1)
      Op::fold(
          {&statistic(0, row, 0), ceil_div(parts, lanes), lanes, statistic_pitch, lanes, parts});
  }
};

template <class C, class T>
Prefetch<C, T> ahead_in(View<C, true, T> rows) {
  constexpr int64_t bytes = sizeof(T);
  return {reinterpret_cast<uintptr_t>(rows.data) + kPipelineAheadBytes, rows.pitch * bytes, bytes};
}

// With both passes, a row is finished while the next is summarized, each segment beside the one
// below it. `row` counts the rows that are summarized, if any are. The first pass prefetches
// `ahead`.
template <int Passes, class C, class T, class Stages, class Op = typename Stages::Op>
SOFTMAX_EXT_LOOP void run_pipeline(const Pipeline<C, T> pipeline, int64_t row, const int64_t end,
                                   const Stages stages, const auto... ahead) {
  constexpr bool sums = Passes & kSummarize, writes = Passes & kFinish;
  constexpr int64_t lag = sums && writes;
  const Split segments = pipeline.segments;
  const auto result = pipeline.result;
  const bool keeps_in_result = pipeline.kept == Kept::kInResult,
             keeps_in_ring = pipeline.kept == Kept::kInRing;
  const int64_t parts = segments.parts(), size = segments.size(0), slots = parts + 1;
  const bool is_end_to_end = result.pitch == segments.total();
  const auto lines_to_write = keeps_in_result || (writes && !pipeline.streams)
                                  ? ahead_in(result)
                                  : Prefetch<C, T>::none(pipeline.statistics);
  AlignedWriter<C, T> writer(pipeline.streams);

  InFlight<Op, C> flight;
  bool is_scanned = false;
  for (int64_t slot = row * parts % slots; row < end; ++row) {
    for (int64_t part = 0; part < parts; ++part) {
      const bool ends_row = part + 1 == parts, is_final = ends_row && row + 1 == end;
      const int64_t begin = part * size, next_slot = slot + 1 < slots ? slot + 1 : 0;
      flight.length = segments.size(part);
      flight.tail = tail_mask<C>(flight.length);
      flight.later = flight.now = {row, begin};
      flight.earlier = {row - lag, begin};
      flight.kept_now = keeps_in_ring ? Strip{slot} : flight.now;
      flight.kept_earlier = keeps_in_ring ? Strip{lag ? next_slot : slot} : flight.earlier;
      slot = next_slot;

      // A segment is scanned in the turn before, unless their lengths differ.
      if (sums && Op::kHasPeak && !is_scanned) {
        flight.peak = advance<kScan, false>(stages, flight, writer, []<int>(int64_t) {}).first;
      }
      is_scanned = !is_final && segments.size(ends_row ? 0 : part + 1) == flight.length;
      if (is_scanned) flight.later = ends_row ? Strip{row + 1} : Strip{row, begin + size};

      if (writes) {
        const auto earlier = [&](int64_t i) {
          return Vec<C>(pipeline.statistic(i, row - lag, part));
        };
        flight.earlier_peak = earlier(kPeak);
        flight.earlier_normalizer =
            stages.op.normalizer(tabulate<Op::kSums>([&](size_t i) { return earlier(kSum + i); }));
        writer.start_run(result.address(flight.earlier, 0), flight.length,
                         !ends_row || (is_end_to_end && !is_final));
      }
      // Prefetch for the first pass, and for the last, whose row has left L1 by then. L1 has no
      // room to do both for two inputs.
      const int64_t lead = Op::kHasPeak, written = keeps_in_result ? row : row - lag;
      const Strip front = parts > 1 ? Strip{row, begin + lead * size} : Strip{row + lead};
      const auto prefetch = [&]<int N>(int64_t at) {
        if (sums) (ahead.template touch<N, kL1>(front.number, front.begin + at), ...);
        if constexpr (writes && Stages::kKeeps) {
          ahead_in(stages.kept)
              .template touch<N, kL1>(flight.kept_earlier.number, flight.kept_earlier.begin + at);
        } else if (writes && (!sums || sizeof...(ahead) == 1)) {
          (ahead.template touch<N, kL1>(row - lag, begin + at), ...);
        }
        lines_to_write.template touch<N, kL1>(written, begin + at);
      };
      const auto [later_peak, found] =
          advance<(sums ? kScan : 0) | Passes, false>(stages, flight, writer, prefetch);
      if (sums) {
        pipeline.statistic(kPeak, row, part) = first_lane(std::exchange(flight.peak, later_peak));
        for (size_t i = 0; i < Op::kSums; ++i)
          pipeline.statistic(kSum + i, row, part) = first_lane(found[i]);
      }
    }
    if (lag) pipeline.template fold<Op>(row);
  }
}

// The same for whole short rows, whose stages are further apart.
template <class C, class T, class Stages, class Op = typename Stages::Op>
SOFTMAX_EXT_LOOP void run_short_pipeline(const Pipeline<C, T> pipeline, const Stages stages,
                                         const auto... ahead) {
  constexpr int64_t lag = kShortRowLag, ring = 4 * lag;
  const int64_t count = pipeline.count, length = pipeline.segments.total();
  const Vec<C> tail = tail_mask<C>(length);
  const bool is_end_to_end = pipeline.result.pitch == length;
  // Of the rows under way.
  Vec<C> peaks[ring];
  decltype(stages.op.normalizer({})) normalizers[ring];
  const auto lines_to_write =
      pipeline.streams ? Prefetch<C, T>::none(peaks) : ahead_in(pipeline.result);
  AlignedWriter<C, T> writer(pipeline.streams);

  const auto take = [&]<int Passes>(int64_t row) {
    const int64_t later = row + lag, earlier = row - lag, slots = 2 * lag - 1, last = ring - 1;
    const InFlight<Op, C> flight{length,
                                 tail,
                                 {later},
                                 {row},
                                 {earlier},
                                 {row & slots},
                                 {earlier & slots},
                                 peaks[row & last],
                                 peaks[earlier & last],
                                 normalizers[earlier & last]};
    if (Passes & kFinish) {
      writer.start_run(pipeline.result.address({earlier}, 0), length,
                       is_end_to_end && earlier + 1 < count);
    }
    const auto [later_peak, sums] =
        advance<Passes, true>(stages, flight, writer, [&]<int N>(int64_t at) {
      if (Passes & (Op::kHasPeak ? kScan : kSummarize)) {
        (ahead.template touch<N, kL1>(Op::kHasPeak ? later : row, at), ...);
      }
      if (Passes & kFinish) lines_to_write.template touch<N, kL1>(earlier, at);
    });
    if (Op::kHasPeak && (Passes & kScan)) peaks[later & last] = later_peak;
    if (Passes & kSummarize) normalizers[row & last] = stages.op.normalizer(sums);
  };

  // While the pipeline fills and empties, its stages go one by one.
  for (int64_t row = -lag; row < count + lag; ++row) {
    for (; row >= lag && row + lag < count; ++row)
      take.template operator()<kScan | kSummarize | kFinish>(row);
    if (Op::kHasPeak && row + lag < count) take.template operator()<kScan>(row);
    if (row >= 0 && row < count) take.template operator()<kSummarize>(row);
    if (row >= lag) take.template operator()<kFinish>(row);
  }
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
