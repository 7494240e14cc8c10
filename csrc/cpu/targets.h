// A loss's targets, seen from a tile.
//
// Every kind of target is a mass t[c] on each class, and the loss is -sum(t * log_softmax(x)).
// Probabilities and smoothing spread mass over the whole line. A class target adds a point mass.
#pragma once

#include <c10/util/Exception.h>

#include <numeric>

#include "traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

enum { kLogits, kProbabilities, kWeights, kLossBuffers };

// The class target of each line of a tile.
template <class C>
struct Points {
  PerLine<C> counted;              // A mask: the line is not ignored.
  PerLine<C> weight;               // Of the class, or 0 if it is ignored.
  PerLine<C> present;              // A mask: the class is among the input's.
  PerLine<C> logit;                // If it is present.
  int64_t element[kMaxTileLines];  // Where it is, or -1.
};

template <class C>
class Targets {
 public:
  explicit Targets(const Loss& loss)
      : sharp(1 - loss.smoothing),
        uniform(loss.smoothing / loss.classes),
        loss_(loss),
        weight_(static_cast<const C*>(loss.weight)) {
    if (weight_) {
      weights_ = {const_cast<C*>(weight_) + loss.first_class, loss.peaks.dtype,
                  Dims(loss.shape.sizes.size()), 1};
    }
  }

  // Before weighting, the mass is sharp * target + uniform.
  const C sharp, uniform;

  bool are_classes() const { return loss_.target.dtype == c10::kLong; }
  bool are_spread() const { return !are_classes() || loss_.smoothing != 0; }
  Work work() const { return {are_spread() ? kLossBuffers : 1}; }

  // The mass that smoothing spreads over all the classes, not only over those in the input.
  C smoothing_mass() const {
    if (!weight_ || loss_.smoothing == 0) return loss_.smoothing;
    return uniform * std::accumulate(weight_, weight_ + loss_.classes, 0.0L);
  }

  // Probability targets have no points, and each line counts once.
  template <class Tile>
  void find_points(const Tile& tile, Points<C>& points) const {
    tile.fill(points.counted, mask_of<C>(true));
    tile.fill(points.present, mask_of<C>(are_classes()));
    tile.fill(points.weight, 1);
    if (!are_classes()) return tile.fill(points.logit, 0);
    // Copies, which the stores below cannot alias.
    const auto* const targets = static_cast<const int64_t*>(loss_.target.data);
    const auto target_at = tile.place(loss_.target), line_at = tile.place(loss_.input);
    const int64_t ignore_index = loss_.ignore_index, step = loss_.input.step;
    const uint64_t first = loss_.first_class, classes = loss_.classes, length = tile.length;
    const C* const weight = weight_;
    with_floats(loss_.input.data, loss_.input.dtype, [&](const auto* logits) SOFTMAX_EXT_INLINE {
      tile.each_slot([&](int64_t slot, int64_t block, int64_t line) SOFTMAX_EXT_INLINE {
        const int64_t target = targets[target_at(block, line)];
        const uint64_t element = uint64_t(target) - first;
        if (element < length && target != ignore_index) [[likely]] {
          points.logit[slot] = load_one<C>(logits + line_at(block, line) + element * step);
          points.element[slot] = element;
        } else {
          points.present[slot] = points.logit[slot] = 0;
          points.element[slot] = -1;
          if (target == ignore_index) {
            points.counted[slot] = points.weight[slot] = 0;
            return;
          }
          if (uint64_t(target) >= classes) reject(target);
        }
        if (weight) points.weight[slot] = weight[target];
      });
    });
  }

  // The spread mass, as formula(strand)(at).
  template <class Tile>
  auto spread(const Tile& tile, Scratch<C>& scratch) const {
    const bool soft = !are_classes(), weighted = weights_.has_value();
    const auto probabilities =
        soft ? tile.read(loss_.target, scratch[kProbabilities]) : tile.in(scratch[kProbabilities]);
    const auto weights = weighted ? tile.read(*weights_, scratch[kWeights], /*shared=*/true)
                                  : tile.in(scratch[kWeights]);
    return [=, sharp = Vec<C>(sharp), uniform = Vec<C>(uniform)](int64_t strand)
               SOFTMAX_EXT_INLINE {
      return [=, q = probabilities(strand), w = weights(strand)](int64_t at) SOFTMAX_EXT_INLINE {
        const Vec<C> mass = soft ? fmadd(q(at), sharp, uniform) : uniform;
        return weighted ? mass * w(at) : mass;
      };
    };
  }

  // body(part, ignored) for parts of the tile. An ignored part has only ignored lines. Rows are
  // parted exactly; in columns an ignored line shares its vectors, and costs nothing of its own.
  template <class Tile, class Body>
  void each_part(const Tile& tile, const Body& body) const {
    if (!are_classes() || tile.blocks > 1) return body(tile, false);
    const auto place = tile.place(loss_.target);
    const auto ignored = [&](int64_t line) {
      return static_cast<const int64_t*>(loss_.target.data)[place(0, line)] == loss_.ignore_index;
    };
    for (int64_t from = 0, to; from < tile.count; from = to) {
      const bool skip = ignored(from);
      if (!Tile::kRows && !skip) return body(tile, false);
      for (to = from + 1; to < tile.count && ignored(to) == skip;) ++to;
      if (!Tile::kRows && to < tile.count) return body(tile, false);
      body(tile.lines(from, to - from), skip);
    }
  }

 private:
  [[noreturn]] __attribute__((noinline)) void reject(int64_t target) const {
    C10_THROW_ERROR(IndexError, c10::str("cross_entropy: target ", target, " is out of bounds for ",
                                         loss_.classes, " classes"));
  }

  const Loss& loss_;
  const C* weight_;
  std::optional<Operand> weights_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
