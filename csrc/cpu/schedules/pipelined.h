// The schedule for longer rows that hide nothing. They go in segments, which fit the L1 cache
// however long a row is.
#pragma once

#include "cpu/schedules/pipeline_loops.h"
#include "cpu/schedules/traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Holds the statistics of a tile's segments between its two passes.
template <class Op, class T, class C>
class SegmentStatistics {
 public:
  // With `overlaps`, each row is finished while the next is summarized.
  SegmentStatistics(const Tile<C, true>& tile, bool overlaps)
      : pitch_(ceil_div(tile.plan.segments.parts(), kLanes<C>) * kLanes<C>),
        overlaps_(overlaps),
        memory_(kSum + Op::kSums, (overlaps ? 1 : tile.count) * pitch_) {}

  // For the tile, or for one of its chunks, which begins on a segment.
  Pipeline<C, T> pipeline(const Tile<C, true>& part) {
    const Split& all = part.plan.segments;
    const Split own =
        part.length == all.total() ? all : Split::exactly(part.length, all.size(0), kLanes<C>);
    return {part.count, own, memory_[0] + part.begin / all.size(0), memory_[1] - memory_[0],
            overlaps_ ? 0 : pitch_};
  }

  void fold(const Tile<C, true>& tile) {
    for (int64_t row = 0; row < tile.count; ++row) pipeline(tile).template fold<Op>(row);
  }

 private:
  int64_t pitch_;
  bool overlaps_;
  Scratch<C> memory_;
};

template <class C, class T, class Stages, class Op = typename Stages::Op>
void run_passes(int passes, bool is_short, const Pipeline<C, T>& pipeline, const Stages& stages,
                const auto&... ahead) {
  // The terms of short rows are always kept, if they can be.
  if constexpr (Stages::kKeeps == Op::kKeepsTerms) {
    if (is_short) return run_short_pipeline(pipeline, stages, ahead...);
  }
  const int64_t count = pipeline.count;
  const bool overlaps = passes == (kSummarize | kFinish);
  if (passes & kSummarize)
    run_pipeline<kSummarize>(pipeline, 0, overlaps ? 1 : count, stages, ahead...);
  if (overlaps) pipeline.template fold<Op>(0);
  if (overlaps && count > 1)
    run_pipeline<kSummarize | kFinish>(pipeline, 1, count, stages, ahead...);
  if (passes & kFinish)
    run_pipeline<kFinish>(pipeline, overlaps ? count - 1 : 0, count, stages, ahead...);
}

template <class Op, class T, bool HasOptions, class C>
void run_pipelined(const Softmax& call, const Tile<C, true>& whole, Scratch<C>& scratch) {
  const Plan& plan = whole.plan;
  SegmentStatistics<Op, T, C> statistics(whole, /*overlaps=*/!whole.is_chunked());
  KeptExponentials kept(whole, call.result);

  const auto pass = [&](int passes, const Tile<C, true>& tile, Scratch<C>& scratch) {
    const auto read = [&](const Operand& operand, Buffer buffer) {
      return tile.template read<T>(operand, scratch[buffer], /*shared=*/true);
    };
    // Kept terms are finished without the input.
    const auto result = tile.template own<T>(call.result);
    const auto source =
        passes == kFinish && plan.kept != Kept::kNowhere ? result : read(call.source, kFirst);
    const auto options =
        read_options<HasOptions, /*Hides=*/false, T, !Op::kHasPeak>(tile, call.load, scratch);
    const auto run = [&](auto values, auto terms, const auto&... ahead) {
      const auto into = [&](View<C, true, T> view) {
        Pipeline<C, T> pipeline = statistics.pipeline(tile);
        pipeline.result = view, pipeline.streams = plan.streams, pipeline.kept = plan.kept;
        run_passes(passes, plan.is_short, pipeline, Stages{Op{call.load.safe}, values, terms},
                   ahead...);
      };
      passes == kSummarize ? into(result)
                           : tile.template write_through<T>(call.result, scratch[kResult], into);
    };
    if constexpr (!Op::kHasPeak) {
      const auto grad = read(*call.grad, kSecond);
      run(loaded<Op>(options, grad, source), Discard(), ahead_in(grad), ahead_in(source));
    } else if constexpr (HasOptions) {
      // Such rows are short enough that their terms are always kept.
      const auto& bias = call.load.mask;
      run(loaded<Op>(options, source), kept(tile), ahead_in(source),
          bias && tile.in_place(*bias) ? ahead_in(tile.template own<T>(*bias))
                                       : Prefetch<C, T>::none(&plan));
    } else {
      if constexpr (Op::kKeepsTerms) {
        if (plan.kept != Kept::kNowhere)
          return run(loaded<Op>(options, source), kept(tile), ahead_in(source));
      }
      run(loaded<Op>(options, source), Discard(), ahead_in(source));
    }
  };

  if (!whole.is_chunked()) return pass(kSummarize | kFinish, whole, scratch);
  each_chunk(whole, scratch, [&](const auto& chunk, auto& own) { pass(kSummarize, chunk, own); });
  statistics.fold(whole);
  each_chunk(whole, scratch, [&](const auto& chunk, auto& own) { pass(kFinish, chunk, own); },
             /*backwards=*/true);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
