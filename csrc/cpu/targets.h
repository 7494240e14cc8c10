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

template <class C>
class Targets {
 public:
  explicit Targets(const Loss& loss)
      : loss_(loss),
        weight_(static_cast<const C*>(loss.weight)),
        sharp_(1 - loss.smoothing),
        uniform_(loss.smoothing / loss.classes) {
    if (weight_) {
      weights_ = {const_cast<C*>(weight_) + loss.first_class, loss.peaks.dtype,
                  Dims(loss.shape.sizes.size()), 1};
    }
  }

  bool are_classes() const { return loss_.target.dtype == c10::kLong; }
  bool are_spread() const { return !are_classes() || loss_.smoothing != 0; }

  // The mass that smoothing spreads over all the classes, not only over those in the input.
  C smoothing_mass() const {
    if (!weight_ || loss_.smoothing == 0) return loss_.smoothing;
    return uniform_ * std::accumulate(weight_, weight_ + loss_.classes, 0.0L);
  }

  struct Point {
    bool ignored;
    int64_t element;  // Negative if the class is not in the input.
    C weight;         // The class's own.
    C mass, spread;   // The point mass, and the spread mass on the same class.
  };

  // The class target at this offset in the target tensor.
  SOFTMAX_EXT_INLINE Point point(int64_t offset) const {
    const int64_t target = static_cast<const int64_t*>(loss_.target.data)[offset];
    if (target == loss_.ignore_index) return {true, -1, 0, 0, 0};
    TORCH_CHECK_INDEX(target >= 0 && target < loss_.classes, "cross_entropy: target ", target,
                      " is out of bounds for ", loss_.classes, " classes");
    const int64_t element = target - loss_.first_class;
    const C weight = weight_ ? weight_[target] : 1;
    return {false, element < loss_.shape.length ? element : -1, weight, sharp_ * weight,
            uniform_ * weight};
  }

  // Calls body(mass), where mass(strand)(at) is the spread mass.
  template <class Tile, class Body>
  SOFTMAX_EXT_INLINE void with_spread(const Tile& tile, Scratch<C>& scratch,
                                      const Body& body) const {
    typename Tile::Values probabilities{}, weights{};
    if (!are_classes()) probabilities = tile.read(loss_.target, scratch[kProbabilities]);
    if (weights_) weights = tile.read(*weights_, scratch[kWeights], /*shared=*/true);
    body([=, sharp = Vec<C>(sharp_),
          uniform = Vec<C>(uniform_)](int64_t strand) SOFTMAX_EXT_INLINE {
      return [=, q = probabilities(strand), w = weights(strand)](int64_t at) SOFTMAX_EXT_INLINE {
        const Vec<C> mass = probabilities.data ? fmadd(q(at), sharp, uniform) : uniform;
        return weights.data ? mass * w(at) : mass;
      };
    });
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
  const Loss& loss_;
  const C* weight_;
  std::optional<Operand> weights_;
  C sharp_, uniform_;
};

// An operand with one element a line: values(block, line).
template <class C, class Tile>
SOFTMAX_EXT_INLINE inline auto line_values(const Tile& tile, const Operand& operand) {
  return [data = static_cast<C*>(operand.data), place = tile.place(operand)](int64_t block,
                                                                             int64_t line)
             SOFTMAX_EXT_INLINE -> C& { return data[place(block, line)]; };
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
