// Cross-entropy, backward: g * (softmax(x) * sum(t) - t). It is softmax's finish, from the saved
// peaks and log-sums, less the targets' mass.
#include "cpu/ops/targets.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// A softmax whose "sum" is already the factor of exp(x - peak).
template <class C>
struct ScaledSoftmaxOp : SoftmaxOp<C> {
  Vecs<C, 1> normalizer(Vecs<C, 1> factor) const { return factor; }
};

template <class Tile, class C = typename Tile::C>
class Gradient {
 public:
  Gradient(const CrossEntropyBackward& call, const Targets<C>& targets, const Tile& tile)
      : call_(call), loss_(call.loss), targets_(targets), tile_(tile) {}

  void write(C smoothing_mass, Scratch<C>& scratch) {
    grad_ = tile_.read_lines(call_.grad, grad_buffer_);
    targets_.find_points(tile_, points_);
    if (!loss_.has_classes()) find_mass(scratch);
    find_factors(smoothing_mass);
    each_chunk(tile_, scratch, [&](const Tile& chunk, Scratch<C>& scratch) {
      if constexpr (Tile::kRows && !kInstructionSet.is_emulated) {
        if (chunk.plan.schedule == Schedule::kPipelined) return write_pipelined(chunk);
      }
      write_in_tiles(chunk, scratch);
    });
    if (loss_.has_classes() && !selects_points()) write_points(scratch);
  }

 private:
  // Whether the entries at the classes are written with the rest, or over it afterwards.
  bool selects_points() const { return Targets<C>::compares(tile_) && !loss_.is_spread(); }

  // sum(t), for probabilities.
  void find_mass(Scratch<C>& scratch) {
    const auto sum = [](const Tile& chunk, const auto& spread, PerLine<C>* mass) {
      chunk.sum(mass, lift([](Vec<C> t) { return std::array{t}; }, spread), Discard());
    };
    if (!tile_.is_chunked())
      return sum(tile_, spread_.emplace(targets_.spread(tile_, scratch)), &mass_);
    ChunkStatistics<Tile>(tile_, scratch, 1,
                          [&](const Tile& chunk, Scratch<C>& scratch, PerLine<C>* mass) {
      sum(chunk, targets_.spread(chunk, scratch), mass);
    }, [](const Partials<C>& partials) {
      partials.share_sum(0);
    }).recall(tile_, &mass_);
  }

  void find_factors(C smoothing_mass) {
    const auto next_targets = tile_.next(loss_.target);
    tile_.each_vector_of_slots(
        [this, smoothing_mass, has_classes = loss_.has_classes(),
         peaks = tile_.read_lines(loss_.peaks, softmax_[kPeak]),
         log_sums = tile_.read_lines(loss_.log_sums, softmax_[kSum]),
         confidence = Vec<C>(targets_.confidence),
         uniform = Vec<C>(targets_.uniform)](int64_t slot) {
      const auto at = [slot](const C* statistic) { return load<C>(statistic + slot); };
      const Vec<C> grad = at(grad_), peak = at(peaks), log_p = at(log_sums).neg(),
                   weight = at(points_.weight);
      const Vec<C> mass = has_classes ? weight * confidence + Vec<C>(smoothing_mass) : at(mass_);
      const Vec<C> own = weight * confidence + weight * uniform;
      store(own_ + slot, grad * own);
      // Near a probability of 1, expm1 keeps the digits. Only a peak can have more than a half.
      store(majority_ + slot, peak | (log_p <= Vec<C>(-std::numbers::ln2_v<C>)));
      store(at_majority_ + slot, grad * (mass * expm1_nonpositive(log_p) + (mass - own)));
      store(softmax_[kPeak] + slot, peak);
      store(softmax_[kSum] + slot,
            grad * mass * exp_from_series<0>(log_p));  // Most steps are expm1's.
    },
        next_targets, next_targets.second_half(), tile_.next(loss_.peaks),
        tile_.next(loss_.log_sums));
  }

  // The gradient at a line's class, from its logit and the gradient without its mass.
  Vec<C> at_class(int64_t slot, Vec<C> logit, Vec<C> share) const {
    return if_equal(logit, load<C>(majority_ + slot), load<C>(at_majority_ + slot),
                    share - load<C>(own_ + slot));
  }

  void write_pipelined(const Tile& chunk) {
    with_element_type<Tile, true>(chunk.plan, [&]<class T>() {
      const auto input = chunk.template own<T>(loss_.input);
      const Pipeline<C, T> pipeline{chunk.count,       Split(chunk.length),
                                    softmax_[0],       std::ssize(softmax_[0]),
                                    /*row_pitch=*/1,   chunk.template own<T>(call_.result),
                                    chunk.plan.streams};
      run_pipeline<kFinish>(pipeline, 0, chunk.count,
                            Stages{ScaledSoftmaxOp<C>(), logits_of(input), Discard()},
                            ahead_in(input));
    });
  }

  void write_in_tiles(const Tile& chunk, Scratch<C>& scratch) const {
    const auto logits = logits_of(chunk.read(loss_.input, scratch[kFirst]));
    const auto shares = finished<SoftmaxOp<C>>(
        exponentials(logits, chunk.per_line(softmax_[kPeak])), chunk.per_line(softmax_[kSum]));
    const auto write = [&](const auto& gradient, const auto&... ahead) {
      const auto unless_ignored = [](Vec<C> value, Vecs<C, 1> position) {
        return value & (position[0] != Vec<C>(Points<C>::kIgnored));
      };
      chunk.write(call_.result, scratch[kFirst],
                  lift(unless_ignored, gradient, chunk.per_line(points_.position)),
                  chunk.next(loss_.input), chunk.next(call_.result), ahead...);
    };
    if (loss_.is_spread()) {
      const auto less_mass = [](Vec<C> share, Vec<C> mass, Vecs<C, 1> grad) {
        return share - grad[0] * mass;
      };
      write(lift(less_mass, shares, spread_ ? *spread_ : targets_.spread(chunk, scratch),
                 chunk.per_line(grad_)),
            targets_.next_probabilities(chunk));
    } else if (!selects_points()) {
      write(shares);
    } else if constexpr (!Tile::kRows) {
      write([=, this](Strip strip) {
        return [this, slot = strip.number * kLanes<C>, logit = logits(strip),
                share = shares(strip)](int64_t at) {
          return if_equal(Tile::Loops::position(at), load<C>(points_.position + slot),
                          at_class(slot, logit(at), share(at)), share(at));
        };
      });
    }
  }

  void write_points(Scratch<C>& scratch) const {
    PerLine<C> entries;
    targets_.find_logits(tile_, points_, scratch, entries);
    tile_.each_vector_of_slots([&](int64_t slot) {
      const Vec<C> logit = load<C>(entries + slot);
      const auto x = Exponentials<C>::of(logit, load<C>(softmax_[kPeak] + slot));
      store(entries + slot,
            at_class(slot, logit, SoftmaxOp<C>::finish(x, {load<C>(softmax_[kSum] + slot)})));
    });
    targets_.each_point(tile_, points_, call_.result, [&]<class T>(int64_t slot, T* element) {
      *element = static_cast<T>(entries[slot]);
    });
  }

  const CrossEntropyBackward& call_;
  const Loss& loss_;
  const Targets<C>& targets_;
  const Tile& tile_;
  C* grad_;
  PerLine<C> grad_buffer_, mass_;
  PerLine<C> softmax_[2];              // The peak, and the factor of exp(x - peak).
  PerLine<C> own_;                     // The mass on the line's class, times its gradient.
  PerLine<C> majority_, at_majority_;  // The logit of a probability above a half, or NaN, and the
                                       // gradient if that is the class.
  Points<C> points_;
  // The spread mass of whole lines, which is read once for both its sum and the result.
  std::optional<decltype(targets_.spread(tile_, std::declval<Scratch<C>&>()))> spread_;
};

}  // namespace

void run(const CrossEntropyBackward& call) {
  const Loss& loss = call.loss;
  const Plan plan = make_plan(loss, &call.result, kInstructionSet);
  const double smoothing_mass = plan.is_double ? Targets<double>(loss).smoothing_mass()
                                               : Targets<float>(loss).smoothing_mass();
  traverse(loss.shape, plan, [&]<class Tile, class C>(const Tile& tile, Scratch<C>& scratch) {
    const Targets<C> targets(loss);
    targets.each_part(tile, [&](const Tile& part, bool ignored) {
      if (!ignored) return Gradient<Tile>(call, targets, part).write(smoothing_mass, scratch);
      each_chunk(part, scratch, [&](const Tile& chunk, Scratch<C>& scratch) {
        chunk.fill_zeros(call.result, scratch[kFirst]);
      });
    });
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
