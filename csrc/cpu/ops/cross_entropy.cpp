// Cross-entropy, forward: sum(t * (peak - x)) + sum(t) * log_sum, where no term is negative. It
// loads, summarizes and folds as log-softmax does, and is finished with one number a line.
#include "cpu/ops/targets.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// After log-softmax's statistics, those of the spread mass t: sum(t), and sum(t * (peak - x)).
enum { kMass = kSum + 2, kGaps, kStatistics };

// No mass adds nothing, even at a logit of -inf.
template <class C>
Vec<C> weighted(Vec<C> mass, Vec<C> value) {
  return if_equal(mass, Vec<C>(0), Vec<C>(0), mass * value);
}

template <class C>
void fold_spread(const Partials<C>& partials) {
  const Vec<C> peak = partials.largest(kPeak);
  partials.share(kGaps, partials.sum([&](int64_t chunk) {
    return partials(chunk, kGaps) + weighted(partials(chunk, kMass), peak - partials(chunk, kPeak));
  }));
  partials.share_sum(kMass);
}

template <class C>
void summarize_pipelined(const Loss& loss, const Tile<C, true>& tile, Scratch<C>& scratch,
                         PerLine<C>* statistics) {
  using Op = LogSoftmaxOp<C>;
  with_element_type<Tile<C, true>, /*IsPipelined=*/true>(tile.plan, [&]<class T>() {
    SegmentStatistics<Op, T, C> segments(tile, /*overlaps=*/false);
    each_chunk(tile, scratch, [&](const auto& chunk, Scratch<C>& scratch) {
      const auto input = chunk.template read<T>(loss.input, scratch[kFirst]);
      run_pipeline<kSummarize>(segments.pipeline(chunk), 0, chunk.count,
                               Stages{Op(), logits_of(input), Discard()}, ahead_in(input));
    });
    segments.fold(tile);
    const auto folded = segments.pipeline(tile);
    for (int64_t i = 0; i < kMass; ++i) {
      for (int64_t row = 0; row < tile.count; ++row)
        statistics[i][row] = folded.statistic(i, row, 0);
    }
  });
}

template <class Tile, class C>
void summarize(const Loss& loss, const Targets<C>& targets, const Tile& tile, Scratch<C>& scratch,
               PerLine<C>* statistics) {
  if constexpr (Tile::kRows && !kInstructionSet.is_emulated) {
    if (tile.plan.schedule == Schedule::kPipelined)
      return summarize_pipelined(loss, tile, scratch, statistics);
  }
  const auto in_tiles = [&](const Tile& chunk, Scratch<C>& scratch, PerLine<C>* statistics) {
    const auto logits = load_logits(chunk, loss.input, Load(), scratch, statistics + kPeak);
    const auto values = exponentials(logits, chunk.per_line(statistics[kPeak]));
    chunk.sum(statistics + kSum, summarized<LogSoftmaxOp<C>>(values), Discard(),
              chunk.next(loss.input));
    if (!loss.is_spread()) return;
    const auto terms = [](Vec<C> mass, Exponentials<C> x) {
      return std::array{mass, weighted(mass, x.gap.neg())};
    };
    chunk.sum(statistics + kMass, lift(terms, targets.spread(chunk, scratch), values), Discard(),
              targets.next_probabilities(chunk));
  };
  if (!tile.is_chunked()) return in_tiles(tile, scratch, statistics);
  ChunkStatistics<Tile>(tile, scratch, loss.is_spread() ? kStatistics : kMass, in_tiles,
                        [&](const Partials<C>& partials) {
    if (loss.is_spread()) fold_spread(partials);
    LogSoftmaxOp<C>::fold(partials);
  }).recall(tile, statistics);
}

// The sum of a statistic over a tile's lines. It clears the slots that repeat a line.
template <class Tile, class C>
double total(const Tile& tile, C* statistic) {
  const int64_t count = tile.count, slots = tile.slots(), padded = slots / tile.blocks;
  const int64_t first_repeat = count < kLanes<C> ? count : count & -kLanes<C>;
  for (int64_t block = 0; padded > count && block < tile.blocks; ++block) {
    std::fill_n(statistic + block * padded + first_repeat, padded - count, C(0));
  }
  constexpr int64_t step = 2 * kLanes<double>;
  std::fill_n(statistic + slots, step, C(0));
  Vec<double> sum(0);
  for (int64_t slot = 0; slot < slots;) {
    Vec<double> block(0);
    for (const int64_t end = std::min(slots, slot + kSumBlock * step); slot < end; slot += step) {
      block = block + (load<double>(statistic + slot) + load<double>(statistic + slot + step / 2));
    }
    sum = sum + block;
  }
  return first_lane(fold_lanes(sum, Add()));
}

template <class Tile, class C>
LossTotals finish(const CrossEntropy& call, const Targets<C>& targets, const Tile& tile,
                  Scratch<C>& scratch, PerLine<C>* statistics) {
  const Loss& loss = call.loss;
  Points<C> points;
  targets.find_points(tile, points);
  PerLine<C> logits, losses;
  targets.find_logits(tile, points, scratch, logits);
  C* const peaks = tile.statistic_for(loss.peaks, statistics[kPeak]);
  C* const log_sums = tile.statistic_for(loss.log_sums, statistics[kSum]);
  const auto next_targets = tile.next(loss.target);
  tile.each_vector_of_slots(
      [&, statistics, peaks, log_sums, confidence = Vec<C>(targets.confidence),
       is_spread = loss.is_spread()](int64_t slot) {
    const auto at = [slot](const C* statistic) { return load<C>(statistic + slot); };
    const Vec<C> counted = points.counted(slot), peak = at(statistics[kPeak]);
    const Vec<C> log_sum =
        LogSoftmaxOp<C>().normalizer({at(statistics[kSum]), at(statistics[kSum + 1])})[0];
    store(peaks + slot, peak & counted);
    store(log_sums + slot, log_sum & counted);
    const Vec<C> point = weighted((at(points.weight) * confidence) & points.present(slot),
                                  (peak - at(logits)) + log_sum);
    // Even with no spread mass, a line that has no distribution gives NaN.
    const Vec<C> spread =
        is_spread ? at(statistics[kGaps]) + at(statistics[kMass]) * log_sum : Vec<C>(0) * log_sum;
    store(losses + slot, (spread + point) & counted);
  },
      next_targets, next_targets.second_half(), tile.next(loss.peaks), tile.next(loss.log_sums));
  if (call.losses) tile.write_lines(*call.losses, losses);
  tile.write_lines(loss.peaks, peaks);
  tile.write_lines(loss.log_sums, log_sums);
  return {total(tile, losses), total(tile, points.weight)};
}

}  // namespace

void run(const CrossEntropy& call) {
  const Loss& loss = call.loss;
  const Plan plan = make_plan(loss, nullptr, kInstructionSet);
  c10::SmallVector<LossTotals> totals(plan.tiles);
  traverse(loss.shape, plan, [&]<class Tile, class C>(const Tile& tile, Scratch<C>& scratch) {
    const Targets<C> targets(loss);
    targets.each_part(tile, [&](const Tile& part, bool ignored) {
      PerLine<C> statistics[kStatistics];
      if (ignored) {
        for (C* statistic : statistics) part.fill(statistic, 0);
      } else {
        summarize(loss, targets, part, scratch, statistics);
      }
      totals[tile.number] += finish(call, targets, part, scratch, statistics);
    });
  });
  // In pairs, since there may be millions of tiles.
  for (int64_t gap = 1; gap < plan.tiles; gap *= 2) {
    for (int64_t i = 0; i + gap < plan.tiles; i += 2 * gap) totals[i] += totals[i + gap];
  }
  *call.totals = totals[0];
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
