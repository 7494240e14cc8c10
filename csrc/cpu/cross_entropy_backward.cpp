// Cross-entropy, backward: g * (softmax(x) * sum(t) - t), from the saved peaks and log-sums.
#include "elementary.h"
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
    tile_.read_lines(call_.grad, grad_);
    tile_.read_lines(call_.loss.peaks, peak_);
    tile_.read_lines(call_.loss.log_sums, log_sum_);
    targets_.find_points(tile_, points_);
    if (targets_.are_classes()) {
      tile_.derive(mass_[0], [&](int64_t slot) {
        return load<C>(points_.weight + slot) * Vec<C>(targets_.sharp) + Vec<C>(smoothing_mass);
      });
    } else {
      reduce(tile_, scratch, SpreadMass<Tile>{targets_}, mass_);
    }
    tile_.derive(factor_, [&](int64_t slot) {
      return load<C>(grad_ + slot) * load<C>(mass_[0] + slot) *
             exp_nonpositive(load<C>(log_sum_ + slot).neg());
    });
    each_chunk(tile_, scratch, kLossBuffers,
               [&](const Tile& chunk, Scratch<C>& scratch) { write_chunk(chunk, scratch); });
    if (targets_.are_classes()) write_points();
  }

 private:
  // Everything but the point masses.
  void write_chunk(const Tile& chunk, Scratch<C>& scratch) const {
    const auto logits = chunk.read(call_.loss.input, scratch[kLogits]);
    const auto write_with = [&](const auto& subtract_spread) {
      chunk.write(call_.result, scratch[kLogits],
                  [logits, subtract_spread, this](int64_t strand) SOFTMAX_EXT_INLINE {
        return [x = logits(strand), peak = Tile::get(peak_, strand),
                factor = Tile::get(factor_, strand), live = Tile::get(points_.counted, strand),
                subtract = subtract_spread(strand)](int64_t at) SOFTMAX_EXT_INLINE {
          return subtract(at, exp_nonpositive(x(at) - peak) * factor) & live;
        };
      }, chunk.lookahead(call_.loss.input, 1), chunk.lookahead(call_.result, 1));
    };
    if (!targets_.are_spread()) {
      return write_with([](int64_t) { return [](int64_t, Vec<C> value) { return value; }; });
    }
    write_with([spread = targets_.spread(chunk, scratch), this](int64_t strand) SOFTMAX_EXT_INLINE {
      return [spread = spread(strand), grad = Tile::get(grad_, strand)](int64_t at, Vec<C> value)
                 SOFTMAX_EXT_INLINE { return value - grad * spread(at); };
    });
  }

  // Overwrites each target's entry. Near a probability of 1, expm1 keeps its digits.
  void write_points() {
    PerLine<C> entries;
    tile_.derive(entries, [&](int64_t slot) {
      const Vec<C> log_p =
          (load<C>(points_.logit + slot) - load<C>(peak_ + slot)) - load<C>(log_sum_ + slot);
      const Vec<C> mass = load<C>(mass_[0] + slot), weight = load<C>(points_.weight + slot);
      const Vec<C> own = weight * Vec<C>(targets_.sharp) + weight * Vec<C>(targets_.uniform);
      return load<C>(grad_ + slot) * select(log_p > Vec<C>(-std::numbers::ln2_v<C>),
                                            mass * exp_nonpositive<1>(log_p) + (mass - own),
                                            mass * exp_nonpositive(log_p) - own);
    });
    const Operand& result = call_.result;
    const auto line_at = tile_.place(result);
    const int64_t step = result.step;
    with_floats(result.data, result.dtype, [&]<class T>(T* data) {
      tile_.each_slot([&](int64_t slot, int64_t block, int64_t line) SOFTMAX_EXT_INLINE {
        if (points_.element[slot] < 0) return;
        data[line_at(block, line) + points_.element[slot] * step] = static_cast<T>(entries[slot]);
      });
    });
  }

  const CrossEntropyBackward& call_;
  const Targets<C>& targets_;
  const Tile& tile_;
  PerLine<C> grad_, peak_, log_sum_, factor_, mass_[1];
  Points<C> points_;
};

template <class C>
void run_in(const CrossEntropyBackward& call) {
  const Targets<C> targets(call.loss);
  const C smoothing_mass = targets.smoothing_mass();
  traverse<C>(call.loss.shape, call.loss.input, targets.work(),
              [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
    targets.each_part(tile, [&](const Tile& part, bool ignored) {
      if (!ignored) return Gradient<Tile>(call, targets, part).write(smoothing_mass, scratch);
      each_chunk(part, scratch, 1, [&](const Tile& chunk, Scratch<C>& scratch) {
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
