// Cross-entropy, backward: g * (softmax(x) * sum(t) - t), from the saved peaks and log-sums.
#include "statistics.h"
#include "targets.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// sum(t) for probability targets.
template <class Tile, class C = typename Tile::C>
struct SpreadMass {
  using Stats = PerLine<C>[1];
  static constexpr int64_t kBuffers = kLossBuffers;

  const Targets<C>& targets;

  void reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    tile.sum(stats[0], targets.spread(tile, scratch));
  }
  void merge(const Partials<C>& partials) const { partials.share_sum(0); }
};

template <class Tile, class C = typename Tile::C>
class Gradient {
 public:
  Gradient(const CrossEntropyBackward& call, const Targets<C>& targets, const Tile& tile)
      : call_(call), targets_(targets), tile_(tile) {}

  void write(C smoothing_mass, Scratch<C>& scratch) {
    grad_ = tile_.read_lines(call_.grad, buffers_[0]);
    peak_ = tile_.read_lines(call_.loss.peaks, buffers_[1]);
    log_sum_ = tile_.read_lines(call_.loss.log_sums, buffers_[2]);
    targets_.find_points(tile_, points_);
    if (!targets_.are_classes()) find_mass(scratch);
    find_factors(smoothing_mass);
    each_chunk(tile_, scratch, tile_.tiling.buffers, [&](const Tile& chunk, Scratch<C>& scratch) {
      if constexpr (Tile::kRows) {
        if (chunk.tiling.buffers == 0) return write_unstaged(chunk);
      }
      write_chunk(chunk, scratch);
    });
    if (targets_.are_classes() && !selects_points()) write_points(scratch);
  }

 private:
  // Whether the entries at the classes are written with the rest, or over it afterwards.
  bool selects_points() const { return Targets<C>::compares(tile_) && !targets_.are_spread(); }

  void find_mass(Scratch<C>& scratch) {
    if (tile_.is_chunked()) return reduce(tile_, scratch, SpreadMass<Tile>{targets_}, mass_);
    tile_.sum(mass_[0], staged_.emplace(targets_.spread(tile_, scratch)));
  }

  void find_factors(C smoothing_mass) {
    const Loss& loss = call_.loss;
    const auto next_targets = tile_.lookahead(loss.target);
    tile_.derive(factor_,
                 [&, are_classes = targets_.are_classes(), sharp = Vec<C>(targets_.sharp),
                  uniform = Vec<C>(targets_.uniform)](int64_t slot) {
      const auto at = [slot](const C* statistic) { return load<C>(statistic + slot); };
      const Vec<C> grad = at(grad_), log_p = at(log_sum_).neg(), weight = at(points_.weight);
      const Vec<C> mass = are_classes ? weight * sharp + Vec<C>(smoothing_mass) : at(mass_[0]);
      const Vec<C> own = weight * sharp + weight * uniform;
      store(own_ + slot, grad * own);
      // Near a probability of 1, expm1 keeps the digits. Only a peak can be that likely.
      store(likely_ + slot, at(peak_) | (log_p <= Vec<C>(-std::numbers::ln2_v<C>)));
      store(at_likely_ + slot, grad * (mass * expm1_nonpositive(log_p) + (mass - own)));
      return grad * mass * exp_from_series<0>(log_p);  // It shares most steps with expm1.
    },
                 next_targets, next_targets.second_half(), tile_.lookahead(loss.peaks),
                 tile_.lookahead(loss.log_sums));
  }

  // The gradient at a line's class, from its logit and the gradient without its mass.
  SOFTMAX_EXT_INLINE Vec<C> at_class(int64_t slot, Vec<C> logit, Vec<C> share) const {
    return if_equal(logit, load<C>(likely_ + slot), load<C>(at_likely_ + slot),
                    share - load<C>(own_ + slot));
  }

  void write_unstaged(const Tile& chunk) {
    with_row_type<C>(chunk.tiling, call_.result, [&]<class T>() {
      const RowsOf<C, T> logits = rows_in<T>(chunk, call_.loss.input);
      const Pipeline<C, T> pipeline{.passes = kWrites,
                                    .count = chunk.count,
                                    .segments = {chunk.length, 1, chunk.length},
                                    .summaries = {peak_, factor_, 1},
                                    .result = rows_in<T>(chunk, call_.result),
                                    .streams = chunk.tiling.streams};
      flow<kWrites>(pipeline, 0, chunk.count, ExponentialStages<RowsOf<C, T>>{{}, logits},
                    logits.lookahead());
    });
  }

  void write_chunk(const Tile& chunk, Scratch<C>& scratch) const {
    const auto logits = chunk.read(call_.loss.input, scratch[kLogits]);
    const auto write_with = [&](const auto& amend, const auto&... ahead) {
      chunk.write(call_.result, scratch[kLogits],
                  [logits, amend, this](Strand strand) SOFTMAX_EXT_INLINE {
        return [x = logits(strand), peak = statistic_of<Tile::kRows>(peak_, strand),
                factor = statistic_of<Tile::kRows>(factor_, strand),
                live = statistic_of<Tile::kRows>(points_.position, strand) !=
                       Vec<C>(Points<C>::kIgnored),
                amend = amend(strand)](int64_t at) SOFTMAX_EXT_INLINE {
          return amend(at, x(at), exp_nonpositive(x(at) - peak) * factor) & live;
        };
      }, chunk.lookahead(call_.loss.input), chunk.lookahead(call_.result), ahead...);
    };
    if constexpr (!Tile::kRows) {
      if (selects_points()) {
        return write_with([this](Strand strand) SOFTMAX_EXT_INLINE {
          return [this, slot = strand.number * Tile::lanes](int64_t at, Vec<C> logit, Vec<C> share)
                     SOFTMAX_EXT_INLINE {
            return if_equal(Tile::Sweep::position(at), load<C>(points_.position + slot),
                            at_class(slot, logit, share), share);
          };
        });
      }
    }
    if (!targets_.are_spread()) {
      return write_with([](Strand) { return [](int64_t, Vec<C>, Vec<C> share) { return share; }; });
    }
    write_with(
        [spread = staged_ ? *staged_ : targets_.spread(chunk, scratch), this](Strand strand)
            SOFTMAX_EXT_INLINE {
      return [spread = spread(strand), grad = statistic_of<Tile::kRows>(grad_, strand)](
                 int64_t at, Vec<C>, Vec<C> share)
                 SOFTMAX_EXT_INLINE { return share - grad * spread(at); };
    },
        targets_.next_probabilities(chunk));
  }

  void write_points(Scratch<C>& scratch) const {
    PerLine<C> entries;
    targets_.find_logits(tile_, points_, scratch, entries);
    tile_.derive(entries, [&](int64_t slot) {
      const Vec<C> logit = load<C>(entries + slot);
      return at_class(slot, logit,
                      exp_nonpositive(logit - load<C>(peak_ + slot)) * load<C>(factor_ + slot));
    });
    targets_.each_point(tile_, points_, call_.result, [&]<class T>(int64_t slot, T* element) {
      *element = static_cast<T>(entries[slot]);
    });
  }

  const CrossEntropyBackward& call_;
  const Targets<C>& targets_;
  const Tile& tile_;
  C *grad_, *peak_, *log_sum_;
  PerLine<C> buffers_[3], mass_[1];
  PerLine<C> factor_;              // Of exp(x - peak).
  PerLine<C> own_;                 // The mass on the line's class, times its gradient.
  PerLine<C> likely_, at_likely_;  // The logit of a probability above a half, or NaN, and the
                                   // gradient if that is the class.
  Points<C> points_;
  // The spread mass of whole lines, which is read once for both its sum and the result.
  std::optional<decltype(targets_.spread(tile_, std::declval<Scratch<C>&>()))> staged_;
};

template <class C>
void run_in(const CrossEntropyBackward& call) {
  const Targets<C> targets(call.loss);
  const C smoothing_mass = targets.smoothing_mass();
  const Tiling tiling =
      choose_tiling<C>(call.loss.shape, call.loss.input, targets.work(&call.result));
  traverse<C>(call.loss.shape, tiling, [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
    targets.each_part(tile, [&](const Tile& part, bool ignored) {
      if (!ignored) return Gradient<Tile>(call, targets, part).write(smoothing_mass, scratch);
      each_chunk(part, scratch, tiling.buffers, [&](const Tile& chunk, Scratch<C>& scratch) {
        chunk.fill_zeros(call.result, scratch[kLogits]);
      });
    });
  });
}

}  // namespace

void run(const CrossEntropyBackward& call) {
  call.loss.peaks.dtype == c10::kDouble ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
