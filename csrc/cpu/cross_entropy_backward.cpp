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
    targets.with_spread(tile, scratch, [&](const auto& spread) { tile.sum(stats[0], spread); });
  }
  void merge(const Partials<C>& partials) const { partials.share_sum(0); }
};

template <class Tile, class C = typename Tile::C>
class Gradient {
 public:
  Gradient(const CrossEntropyBackward& call, const Targets<C>& targets, const Tile& tile)
      : call_(call), targets_(targets), tile_(tile) {}

  void write(C smoothing_mass, Scratch<C>& scratch) {
    const Loss& loss = call_.loss;
    const auto grads = line_values<C>(tile_, call_.grad), peaks = line_values<C>(tile_, loss.peaks);
    const auto log_sums = line_values<C>(tile_, loss.log_sums);
    tile_.each_slot([&](int64_t slot, int64_t block, int64_t line) SOFTMAX_EXT_INLINE {
      grad_[slot] = grads(block, line), peak_[slot] = peaks(block, line);
      log_sum_[slot] = log_sums(block, line), live_[slot] = mask_of<C>(true);
    });
    if (targets_.are_classes()) {
      read_points(smoothing_mass);
    } else {
      reduce(tile_, scratch, SpreadMass<Tile>{targets_}, mass_);
    }
    tile_.derive(factor_, [&](int64_t slot) {
      return load<C>(grad_ + slot) * load<C>(mass_[0] + slot) *
             exp_nonpositive(load<C>(log_sum_ + slot).neg());
    });
    each_chunk(tile_, scratch, kLossBuffers,
               [&](const Tile& chunk, Scratch<C>& scratch) { write_lines(chunk, scratch); });
    if (targets_.are_classes()) write_points();
  }

 private:
  void read_points(C smoothing_mass) {
    const Operand& input = call_.loss.input;
    const auto target_at = tile_.place(call_.loss.target), line_at = tile_.place(input);
    with_floats(input.data, input.dtype, [&](const auto* logits) {
      tile_.each_slot([&](int64_t slot, int64_t block, int64_t line) SOFTMAX_EXT_INLINE {
        const auto point = targets_.point(target_at(block, line));
        element_[slot] = point.element, live_[slot] = mask_of<C>(!point.ignored);
        mass_[0][slot] = point.mass + smoothing_mass, own_mass_[slot] = point.mass + point.spread;
        logit_[slot] = load_one<C>(logits + line_at(block, line) +
                                   std::max<int64_t>(point.element, 0) * input.step);
      });
    });
  }

  // Everything but the point masses.
  void write_lines(const Tile& chunk, Scratch<C>& scratch) const {
    const auto logits = chunk.read(call_.loss.input, scratch[kLogits]);
    const auto write_with = [&](const auto& subtract_spread) {
      chunk.write(
          call_.result, scratch[kLogits],
          [logits, subtract_spread, this](int64_t strand) SOFTMAX_EXT_INLINE {
            return [x = logits(strand), peak = Tile::get(peak_, strand),
                    factor = Tile::get(factor_, strand), live = Tile::get(live_, strand),
                    subtract = subtract_spread(strand)](int64_t at) SOFTMAX_EXT_INLINE {
              return subtract(at, exp_nonpositive(x(at) - peak) * factor) & live;
            };
          },
          chunk.lookahead(call_.loss.input, 1), chunk.lookahead(call_.result, 1));
    };
    if (!targets_.are_spread()) {
      return write_with([](int64_t) { return [](int64_t, Vec<C> value) { return value; }; });
    }
    targets_.with_spread(chunk, scratch, [&](const auto& spread) {
      write_with([spread, this](int64_t strand) SOFTMAX_EXT_INLINE {
        return [spread = spread(strand), grad = Tile::get(grad_, strand)](int64_t at, Vec<C> value)
                   SOFTMAX_EXT_INLINE { return value - grad * spread(at); };
      });
    });
  }

  // Overwrites each target's entry. Near a probability of 1 it comes from expm1, and keeps its
  // digits.
  void write_points() {
    PerLine<C> entries;
    tile_.derive(entries, [&](int64_t slot) {
      const Vec<C> log_p =
          (load<C>(logit_ + slot) - load<C>(peak_ + slot)) - load<C>(log_sum_ + slot);
      const Vec<C> mass = load<C>(mass_[0] + slot), own = load<C>(own_mass_ + slot);
      return load<C>(grad_ + slot) * select(log_p > Vec<C>(-std::numbers::ln2_v<C>),
                                            mass * exp_nonpositive<1>(log_p) + (mass - own),
                                            mass * exp_nonpositive(log_p) - own);
    });
    const Operand& result = call_.result;
    const auto line_at = tile_.place(result);
    with_floats(result.data, result.dtype, [&]<class T>(T* data) {
      tile_.each_slot([&](int64_t slot, int64_t block, int64_t line) SOFTMAX_EXT_INLINE {
        if (element_[slot] < 0) return;
        data[line_at(block, line) + element_[slot] * result.step] = static_cast<T>(entries[slot]);
      });
    });
  }

  const CrossEntropyBackward& call_;
  const Targets<C>& targets_;
  const Tile& tile_;
  PerLine<C> grad_, peak_, log_sum_, live_, factor_, mass_[1];
  // Of a class target: where it is, its logit, and all the mass on it.
  int64_t element_[kMaxTileLines];
  PerLine<C> logit_, own_mass_;
};

template <class C>
void run_in(const CrossEntropyBackward& call) {
  const Targets<C> targets(call.loss);
  const C smoothing_mass = targets.smoothing_mass();
  traverse<C>(call.loss.shape, call.loss.input, {targets.are_spread() ? kLossBuffers : 1},
              [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
                targets.each_part(tile, [&](const Tile& part, bool ignored) {
                  if (!ignored)
                    return Gradient<Tile>(call, targets, part).write(smoothing_mass, scratch);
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
