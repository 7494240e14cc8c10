// The schedule for short lines with no options: each strip is read whole into registers.
#pragma once

#include "cpu/memory/registers.h"
#include "cpu/schedules/steps.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class Tile, class C = typename Tile::C>
class InRegisters {
 public:
  InRegisters(const Softmax& call, const Tile& tile, Scratch<C>& scratch)
      : call_(call), tile_(tile), scratch_(scratch) {}

  // Logits take three passes: each line's gaps to its peak, their exponentials with no regard to
  // lines, and the rest. In one loop, the chain would be too long to overlap.
  template <class Op>
    requires(Op::kHasPeak)
  void run() const {
    const View<C, kRows> gaps{tile_.in(scratch_[kFirst])},
        terms{tile_.in(scratch_[Op::kKeepsTerms ? kFirst : kSecond])};
    find_exponentials(gaps, terms);
    const auto values = [=, length = tile_.length]<size_t N>(Strip strip) {
      return map([](Vec<C> gap, Vec<C> term) { return Exponentials<C>{gap, term}; },
                 read_strip<N>(gaps, strip, length), read_strip<N>(terms, strip, length));
    };
    if constexpr (Op::kKeepsTerms) {
      finish<Op>(values, Sums<Op>(tile_), tile_.next(call_.result));
    } else {
      // A logarithm is dear enough to take for a vector of lines at a time.
      PerLine<C> sums[Op::kSums];
      each_strip([values, sums = +sums, sum = Sums<Op>(tile_)]<size_t N>(Strip strip) {
        const auto line = sum.of(values.template operator()<N>(strip));
        // A row's are stored as whole vectors, and the next row's overwrite the excess.
        unroll<Op::kSums>(
            [&](size_t i) { store(sums[i] + strip.number * (kRows ? 1 : kLanes<C>), line[i]); });
      });
      finish<Op>(values, [lines = normalize(Op(), tile_, sums)](Strip strip, const auto&) {
        return lines.of(strip);
      }, tile_.next(call_.result));
    }
  }

  template <class Op>
    requires(!Op::kHasPeak)
  void run() const {
    const auto values = [g = read(*call_.grad, kSecond), y = read(call_.source, kFirst),
                         length = tile_.length]<size_t N>(Strip strip) {
      return map([](Vec<C> g, Vec<C> y) { return Op::load(NoOptions(), g, y); },
                 read_strip<N>(g, strip, length), read_strip<N>(y, strip, length));
    };
    // The hardware follows lines that lie end to end by itself.
    const auto next = [&](const Operand& operand) {
      return call_.shape.inner > 1 ? tile_.next(operand) : tile_.nothing();
    };
    if constexpr (kRows) {
      finish<Op>(values, Sums<Op>(tile_));
    } else {
      finish<Op>(values, Sums<Op>(tile_), next(*call_.grad), next(call_.source));
    }
  }

 private:
  static constexpr bool kRows = Tile::kRows;
  using Strips = std::conditional_t<kRows, View<C, true>, ShortColumns<C>>;

  // From a strip's values, its sums or its normalizer, in all the lanes of each line.
  template <class Op>
  struct Sums {
    explicit Sums(const Tile& tile) : tail(tail_mask<C>(tile.length)) {}

    template <class Value, size_t N>
    auto of(const std::array<Value, N>& values) const {
      auto terms = map([](const Value& value) { return Op::summarize(value); }, values);
      if (kRows && N > 1) terms.back() = terms.back() & tail;
      const auto sums = fold_in_pairs<N>(terms.data(), Add());
      return kRows ? sum_lanes(sums) : sums;
    }
    auto operator()(Strip, const auto& values) const { return Op().normalizer(of(values)); }

    Vec<C> tail;
  };

  void each_strip(const auto& body, const auto&... ahead) const {
    each_short_strip<C, kRows>(tile_.strips(), tile_.length, body, ahead...);
  }

  bool is_interleaved(const Operand& operand) const {
    return operand.dtype == tile_.plan.dtype && tile_.blocks == 1 && tile_.count % kLanes<C> == 0 &&
           operand.step == 1 && tile_.place(operand).line_stride == tile_.length;
  }

  Strips read(const Operand& operand, Buffer buffer) const {
    if constexpr (!kRows) {
      if (is_interleaved(operand)) return {tile_.own(operand), true};
    }
    return {tile_.read(operand, scratch_[buffer])};
  }

  void find_exponentials(View<C, kRows> gaps, View<C, kRows> terms) const {
    each_strip(
        [gaps, input = read(call_.source, kFirst), length = tile_.length]<size_t N>(Strip strip) {
      const auto logits = read_strip<N>(input, strip, length);
      const Vec<C> peak =
          fold_lanes<kRows ? 1 : kLanes<C>>(fold_in_pairs<N>(logits.data(), Larger()), Larger());
      write_strip(gaps, strip, length, map([&](Vec<C> logit) { return logit - peak; }, logits));
    });
    auto loops = tile_.loops();
    // Short rows lie end to end in scratch, so as one long row they waste no lane.
    if constexpr (kRows) loops = {1, tile_.buffer_size()};
    const auto exponential = [](Vec<C> gap) { return exp_nonpositive(gap); };
    loops.write(terms, lift(exponential, gaps), tile_.next(call_.source));
  }

  template <class Op>
  void finish(const auto& values, const auto& normalizer, const auto&... ahead) const {
    const auto into = [&](Strips result) {
      each_strip([=, length = tile_.length]<size_t N>(Strip strip) {
        const auto all = values.template operator()<N>(strip);
        const auto line = normalizer(strip, all);
        write_strip(result, strip, length,
                    map([&](const auto& value) { return Op::finish(value, line); }, all));
      }, ahead...);
    };
    if constexpr (!kRows) {
      if (is_interleaved(call_.result)) return into({tile_.own(call_.result), true});
    }
    tile_.write_through(call_.result, scratch_[kFirst], [&](auto view) { into({view}); });
  }

  const Softmax& call_;
  const Tile& tile_;
  Scratch<C>& scratch_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
