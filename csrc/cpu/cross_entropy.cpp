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
    sum_all_but_peak(tile, logits, stats[kPeak], stats[kSum], tile.lookahead(input, 1));
    if (!targets.are_spread()) {
      for (C* zeros : {stats[kMass], stats[kGaps]})
        tile.derive(zeros, [](int64_t) { return Vec<C>(0); });
      return;
    }
    targets.with_spread(tile, scratch, [&](const auto& spread) {
      tile.sum(stats[kMass], spread);
      tile.sum(stats[kGaps], [=, peaks = +stats[kPeak]](int64_t strand) SOFTMAX_EXT_INLINE {
        return [x = logits(strand), peak = Tile::get(peaks, strand),
                spread = spread(strand)](int64_t at) SOFTMAX_EXT_INLINE {
          const Vec<C> mass = spread(at);
          return (mass * (peak - x(at))) & (mass != Vec<C>(0));
        };
      });
    });
  }

  void merge(const Partials<C>& partials) const {
    const Vec<C> peak = partials.largest(kPeak);
    partials.set(kGaps, [&](int64_t chunk) {
      const Vec<C> mass = partials(chunk, kMass);
      return partials(chunk, kGaps) +
             ((mass * (peak - partials(chunk, kPeak))) & (mass != Vec<C>(0)));
    });
    partials.share_sum(kMass);
    partials.share_sum(kGaps);
    merge_all_but_peak(partials);
  }
};

template <class Tile, class C>
void find_losses(const CrossEntropy& call, const Targets<C>& targets, const Tile& tile,
                 bool ignored, Scratch<C>& scratch) {
  const Operand& input = call.loss.input;
  typename LossStatistics<Tile>::Stats stats;
  if (!ignored) {
    reduce(tile, scratch, LossStatistics<Tile>{input, targets}, stats);
    tile.derive(stats[kSum],
                [&](int64_t slot) { return log1p_nonnegative(load<C>(stats[kSum] + slot)); });
  }

  const auto losses = line_values<C>(tile, call.losses),
             weights = line_values<C>(tile, call.weights);
  const auto peaks = line_values<C>(tile, call.loss.peaks),
             log_sums = line_values<C>(tile, call.loss.log_sums);
  const auto target_at = tile.place(call.loss.target), line_at = tile.place(input);
  const bool classes = targets.are_classes();
  with_floats(input.data, input.dtype, [&](const auto* logits) {
    tile.each_slot([&](int64_t slot, int64_t block, int64_t line) SOFTMAX_EXT_INLINE {
      const auto point = classes ? targets.point(target_at(block, line))
                                 : typename Targets<C>::Point{false, -1, 1, 0, 0};
      C peak = 0, log_sum = 0, loss = 0;
      if (!point.ignored) {
        peak = stats[kPeak][slot], log_sum = stats[kSum][slot];
        loss = stats[kGaps][slot] + stats[kMass][slot] * log_sum;
        if (point.element >= 0 && point.mass != 0) {
          const C logit = load_one<C>(logits + line_at(block, line) + point.element * input.step);
          loss += point.mass * ((peak - logit) + log_sum);
        }
      }
      losses(block, line) = loss, weights(block, line) = point.weight;
      peaks(block, line) = peak, log_sums(block, line) = log_sum;
    });
  });
}

template <class C>
void run_in(const CrossEntropy& call) {
  const Targets<C> targets(call.loss);
  traverse<C>(call.loss.shape, call.loss.input, {targets.are_spread() ? kLossBuffers : 1},
              [&](const auto& tile, Scratch<C>& scratch) {
                targets.each_part(tile, [&](const auto& part, bool ignored) {
                  find_losses(call, targets, part, ignored, scratch);
                });
              });
}

}  // namespace

void run(const CrossEntropy& call) {
  call.loss.peaks.dtype == c10::kDouble ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
