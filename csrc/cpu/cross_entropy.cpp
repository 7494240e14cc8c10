// Cross-entropy, forward: sum(t * (peak - x)) + sum(t) * log_sum, where no term is negative.
#include "statistics.h"
#include "targets.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// Of the spread mass t: sum(t), and sum(t * (peak - x)).
enum { kMass = kSum + 1, kGaps };

template <class Tile, class C = typename Tile::C>
struct LossStatistics {
  using Stats = PerLine<C>[4];
  static constexpr int64_t kBuffers = kLossBuffers;

  const Operand& input;
  const Targets<C>& targets;

  void reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    const auto logits = load_with_peaks(tile, input, scratch[kLogits], +stats[kPeak]);
    sum_all_but_peak(tile, logits, stats[kPeak], stats[kSum], tile.lookahead(input));
    if (!targets.are_spread()) return;
    const auto spread = targets.spread(tile, scratch);
    const auto terms = [=, peaks = +stats[kPeak]](Strand strand) SOFTMAX_EXT_INLINE {
      return [x = logits(strand), peak = statistic_of<Tile::kRows>(peaks, strand),
              spread = spread(strand)](int64_t at) SOFTMAX_EXT_INLINE {
        const Vec<C> mass = spread(at);
        return Pair<Vec<C>>{mass, (mass * (peak - x(at))) & (mass != Vec<C>(0))};
      };
    };
    tile.sweep().fold(Pair<C*>{stats[kMass], stats[kGaps]}, Pair<Vec<C>>{0, 0}, Add(), terms,
                      kDiscard, targets.next_probabilities(tile));
  }

  void merge(const Partials<C>& partials) const {
    if (targets.are_spread()) merge_spread(partials);
    merge_all_but_peak(partials);
  }

  void merge_spread(const Partials<C>& partials) const {
    const Vec<C> peak = partials.largest(kPeak);
    partials.set(kGaps, [&](int64_t chunk) {
      const Vec<C> mass = partials(chunk, kMass);
      return partials(chunk, kGaps) +
             ((mass * (peak - partials(chunk, kPeak))) & (mass != Vec<C>(0)));
    });
    partials.share_sum(kMass);
    partials.share_sum(kGaps);
  }
};

// The peaks and sums of plain rows, from the pipeline.
template <class C>
void summarise_rows(const Tile<C, true>& tile, const Operand& input, Scratch<C>& scratch,
                    PerLine<C>* stats) {
  Workspace<C> workspace(tile, /*overlaps=*/false, /*result=*/nullptr);
  each_chunk(tile, scratch, tile.tiling.buffers, [&](const auto& chunk, Scratch<C>& scratch) {
    with_row_type<C>(tile.tiling, input, [&]<class T>() {
      const RowsOf<C, T> logits = read_rows<T>(chunk, input, scratch[kLogits]);
      flow<kSums>(workspace.template pipeline<T>(kSums, chunk), 0, chunk.count,
                  RestStages<RowsOf<C, T>>{{}, logits}, logits.lookahead());
    });
  });
  workspace.merge_rows(merge_all_but_peak<C>);
  const auto [peaks, rests, pitch] = workspace.summaries();
  for (int64_t row = 0; row < tile.count; ++row) {
    stats[kPeak][row] = peaks[row * pitch], stats[kSum][row] = rests[row * pitch];
  }
}

template <class Tile, class C>
LossTotals find_losses(const CrossEntropy& call, const Targets<C>& targets, const Tile& tile,
                       bool ignored, Scratch<C>& scratch) {
  typename LossStatistics<Tile>::Stats stats;
  if (ignored) {
    for (C* statistic : stats) tile.fill(statistic, 0);
  } else if (!tile.tiling.is_pipelined()) {
    reduce(tile, scratch, LossStatistics<Tile>{call.loss.input, targets}, stats);
  } else if constexpr (Tile::kRows) {
    summarise_rows(tile, call.loss.input, scratch, stats);
  }
  Points<C> points;
  targets.find_points(tile, points);
  PerLine<C> logits, losses;
  targets.find_logits(tile, points, scratch, logits);
  C* const peaks = tile.statistic_for(call.loss.peaks, stats[kPeak]);
  C* const log_sums = tile.statistic_for(call.loss.log_sums, stats[kSum]);
  const auto next_targets = tile.lookahead(call.loss.target);
  tile.derive(losses,
              [&, peaks, log_sums, sharp = Vec<C>(targets.sharp),
               are_spread = targets.are_spread()](int64_t slot) {
    const auto at = [slot](const C* statistic) { return load<C>(statistic + slot); };
    const Vec<C> counted = points.counted(slot), peak = at(stats[kPeak]),
                 log_sum = log1p_nonnegative(at(stats[kSum]));
    store(peaks + slot, peak & counted);
    store(log_sums + slot, log_sum & counted);
    const Vec<C> mass = (at(points.weight) * sharp) & points.present(slot);
    const Vec<C> point =
        if_equal(mass, Vec<C>(0), Vec<C>(0), mass * ((peak - at(logits)) + log_sum));
    // Even with no spread mass, a line that has no distribution gives NaN.
    const Vec<C> spread =
        are_spread ? at(stats[kGaps]) + at(stats[kMass]) * log_sum : Vec<C>(0) * log_sum;
    return (spread + point) & counted;
  },
              next_targets, next_targets.second_half(), tile.lookahead(call.loss.peaks),
              tile.lookahead(call.loss.log_sums));
  if (call.losses) tile.write_lines(*call.losses, losses);
  tile.write_lines(call.loss.peaks, peaks);
  tile.write_lines(call.loss.log_sums, log_sums);
  return {tile.total(losses), tile.total(points.weight)};
}

template <class C>
void run_in(const CrossEntropy& call) {
  const Targets<C> targets(call.loss);
  const Tiling tiling = choose_tiling<C>(call.loss.shape, call.loss.input, targets.work());
  c10::SmallVector<LossTotals> tiles(tiling.tiles);
  traverse<C>(call.loss.shape, tiling, [&](const auto& tile, Scratch<C>& scratch) {
    targets.each_part(tile, [&](const auto& part, bool ignored) {
      tiles[tile.number] += find_losses(call, targets, part, ignored, scratch);
    });
  });
  // In pairs, since there may be millions of tiles.
  for (int64_t gap = 1; gap < tiling.tiles; gap *= 2) {
    for (int64_t i = 0; i + gap < tiling.tiles; i += 2 * gap) tiles[i] += tiles[i + gap];
  }
  *call.totals = tiles[0];
}

}  // namespace

void run(const CrossEntropy& call) {
  call.loss.peaks.dtype == c10::kDouble ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
