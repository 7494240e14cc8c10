// A loss's targets, seen from a tile.
//
// Every kind of target is a mass t[c] on each class, and the loss is -sum(t * log_softmax(x)).
// Probabilities and smoothing spread mass over the whole line. A class target adds a point mass.
#pragma once

#include <c10/util/Exception.h>

#include <numeric>

#include "cpu/schedules/pipelined.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// A loss takes log-softmax's load step, with no options.
template <class C, bool Rows, class T>
auto logits_of(View<C, Rows, T> input) {
  return loaded<LogSoftmaxOp<C>>(constant(NoOptions()), input);
}

// The source of each element's place in its line.
template <class Tile>
auto positions() {
  return [](Strip) { return [](int64_t at) { return Tile::Loops::position(at); }; };
}

// The class target of each line of a tile.
template <class C>
struct Points {
  static constexpr int32_t kAbsent = -1, kIgnored = -2;

  // Of the class among the input's, exact if the tile compares targets; or one of the above.
  PerLine<C> position;
  PerLine<C> weight;  // Of the class, or 0 if it is ignored.

  // Masks, for a vector of slots.
  Vec<C> counted(int64_t slot) const { return load<C>(position + slot) != Vec<C>(kIgnored); }
  Vec<C> present(int64_t slot) const { return load<C>(position + slot) >= Vec<C>(0); }
};

template <class C>
class Targets {
 public:
  explicit Targets(const Loss& loss)
      : confidence(1 - loss.smoothing),
        uniform(loss.smoothing / loss.classes),
        loss_(loss),
        weight_(static_cast<const C*>(loss.weight)) {
    if (weight_) {
      weights_ = {const_cast<C*>(weight_) + loss.first_class, loss.peaks.dtype,
                  Dims(loss.shape.sizes.size()), 1};
    }
  }

  // Before weighting, the mass is confidence * target + uniform.
  const C confidence, uniform;

  // The mass that smoothing spreads over all the classes, not only over those in the input.
  C smoothing_mass() const {
    if (!weight_ || loss_.smoothing == 0) return loss_.smoothing;
    return uniform * std::accumulate(weight_, weight_ + loss_.classes, 0.0L);
  }

  // Whether a tile finds each line's class by comparing whole vectors with its position.
  template <class Tile>
  static bool compares(const Tile& tile) {
    return !Tile::kRows && tile.length <= kMaxComparedClasses;
  }

  // Probability targets have no points, and each line counts once.
  template <class Tile>
  void find_points(const Tile& tile, Points<C>& points) const {
    if (!loss_.has_classes()) {
      return tile.fill(points.position, Points<C>::kAbsent), tile.fill(points.weight, 1);
    }
    classify(tile, points);

    if (weight_) {
      each_target(tile, points, Points<C>::kAbsent,
                  [&](int64_t slot, int64_t, int64_t, int64_t target) {
        points.weight[slot] = weight_[target];
      });
    }
  }

  // The logit at each line's class, or 0 where that is not present.
  template <class Tile>
  void find_logits(const Tile& tile, const Points<C>& points, Scratch<C>& scratch,
                   PerLine<C>& found) const {
    if (loss_.has_classes() && compares(tile)) {
      const auto pick = [](Vec<C> logit, Vec<C> element, Vecs<C, 1> position) {
        return std::array{if_equal(element, position[0], logit, Vec<C>(0))};
      };
      const auto logits = logits_of(tile.read(loss_.input, scratch[kFirst]));
      return tile.sum(&found, lift(pick, logits, positions<Tile>(), tile.per_line(points.position)),
                      Discard());
    }
    tile.fill(found, 0);
    if (!loss_.has_classes()) return;
    each_point(tile, points, loss_.input, [&](int64_t slot, const auto* input) {
      found[slot] = NoOptions().logit(load_one<C>(input));
    });
  }

  // body(slot, pointer) for the element of `operand` at each line's class, where that is present.
  template <class Tile, class Body>
  SOFTMAX_EXT_LOOP void each_point(const Tile& tile, const Points<C>& points,
                                   const Operand& operand, const Body& body) const {
    with_floats(operand.data, operand.dtype, [&](auto* data) {
      each_target(
          tile, points, 0,
          [&, line_at = tile.place(operand), step = operand.step, first = loss_.first_class](
              int64_t slot, int64_t block, int64_t line, int64_t target) {
        body(slot, data + line_at(block, line) + (target - first) * step);
      });
    });
  }

  // The spread mass, as a source.
  template <class Tile>
  auto spread(const Tile& tile, Scratch<C>& scratch) const {
    const bool soft = !loss_.has_classes(), weighted = weights_.has_value();
    const auto probabilities =
        soft ? tile.read(loss_.target, scratch[kSecond]) : tile.in(scratch[kSecond]);
    const auto weights = weighted ? tile.read(*weights_, scratch[kWeights], /*shared=*/true)
                                  : tile.in(scratch[kWeights]);
    return [=, confidence = Vec<C>(confidence), uniform = Vec<C>(uniform)](Strip strip) {
      return [=, q = probabilities(strip), w = weights(strip)](int64_t at) {
        const Vec<C> mass = soft ? fmadd(q(at), confidence, uniform) : uniform;
        return weighted ? mass * w(at) : mass;
      };
    };
  }

  template <class Tile>
  Prefetch<C> next_probabilities(const Tile& tile) const {
    return loss_.has_classes() ? tile.nothing() : tile.next(loss_.target);
  }

  // body(part, ignored) for parts of the tile. An ignored part has only ignored lines. Rows are
  // parted exactly; in columns an ignored line shares its vectors, and costs nothing of its own.
  // Nor are short transposed rows parted, which are packed together.
  template <class Tile, class Body>
  void each_part(const Tile& tile, const Body& body) const {
    if (!loss_.has_classes() || tile.blocks > 1) return body(tile, false);
    const bool is_parted = Tile::kRows && (loss_.shape.inner == 1 || !tile.plan.is_short);
    const auto place = tile.place(loss_.target);
    const auto ignored = [&](int64_t line) {
      return static_cast<const int64_t*>(loss_.target.data)[place(0, line)] == loss_.ignore_index;
    };
    for (int64_t from = 0, to; from < tile.count; from = to) {
      const bool skip = ignored(from);
      if (!is_parted && !skip) return body(tile, false);
      for (to = from + 1; to < tile.count && ignored(to) == skip;) ++to;
      if (!is_parted && to < tile.count) return body(tile, false);
      body(tile.lines(from, to - from), skip);
    }
  }

 private:
  // body(slot, block, line, target) for each slot.
  template <class Tile, class Body>
  void each_target(const Tile& tile, const Body& body) const {
    const auto* const targets = static_cast<const int64_t*>(loss_.target.data);
    tile.each_slot(
        [&, target_at = tile.place(loss_.target)](int64_t slot, int64_t block, int64_t line) {
      body(slot, block, line, targets[target_at(block, line)]);
    });
  }

  // The same for slots whose position is at least `lowest`.
  template <class Tile, class Body>
  void each_target(const Tile& tile, const Points<C>& points, C lowest, const Body& body) const {
    each_target(tile, [&](int64_t slot, auto... others) {
      if (points.position[slot] >= lowest) body(slot, others...);
    });
  }

  // Checks the targets, and fills the points as if every class had a weight of 1.
  template <class Tile>
  SOFTMAX_EXT_LOOP void classify(const Tile& tile, Points<C>& points) const {
    const int64_t ignore_index = loss_.ignore_index;
    const uint64_t first = loss_.first_class, length = tile.length;
    // Usually every target is a class of the input, which takes few steps to see.
    uint64_t furthest = 0;
    each_target(tile, [&](int64_t slot, int64_t, int64_t, int64_t target) {
      furthest = std::max(furthest, target - first);
      points.position[slot] = int32_t((target - first) & INT32_MAX);
    });
    if (furthest < length && ignore_index - first > furthest) return tile.fill(points.weight, 1);

    int32_t any_absent = 0;
    // In masks of -1 and with no branch, so that the compiler vectorises it. An absent
    // class is all ones, which is kAbsent, and an ignored one has one less.
    each_target(tile, [&](int64_t slot, int64_t, int64_t, int64_t target) {
      const uint64_t element = target - first;
      const int64_t inside = (element & INT32_MAX) | -int64_t(element >= length),
                    ignored = -int64_t(target == ignore_index);
      const int32_t position = (inside | ignored) + ignored;
      any_absent |= position == Points<C>::kAbsent;
      points.position[slot] = position;
    });
    tile.each_vector_of_slots(
        [&](int64_t slot) { store(points.weight + slot, points.counted(slot) & Vec<C>(1)); });
    if (!any_absent) return;
    each_target(tile, points, Points<C>::kAbsent, [&](int64_t, int64_t, int64_t, int64_t target) {
      if (target < 0 || target >= loss_.classes) reject(target);
    });
  }

  [[noreturn]] __attribute__((noinline)) void reject(int64_t target) const {
    C10_THROW_ERROR(IndexError, c10::str("cross_entropy: target ", target, " is out of bounds for ",
                                         loss_.classes, " classes"));
  }

  const Loss& loss_;
  const C* weight_;
  std::optional<Operand> weights_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
