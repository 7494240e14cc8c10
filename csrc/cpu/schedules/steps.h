// An op's steps as sources, which the loops take.
#pragma once

#include "cpu/ops/load.h"
#include "cpu/ops/softmax.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// The passes that a schedule makes over some elements, as a set.
enum Pass { kScan = 1, kSummarize = 2, kFinish = 4 };

template <class Op>
auto loaded(auto options, auto... inputs) {
  return lift([](auto... vectors) { return Op::load(vectors...); }, options, inputs...);
}

auto exponentials(auto logits, auto peaks) {
  return lift([]<class C>(Vec<C> logit, Vecs<C, 1> peak) {
    return Exponentials<C>::of(logit, peak[0]);
  }, logits, peaks);
}

auto kept_exponentials(auto terms) {
  return lift([]<class C>(Vec<C> term) { return Exponentials<C>{{}, term}; }, terms);
}

template <class Op>
auto summarized(auto values) {
  return lift([](const auto& value) { return Op::summarize(value); }, values);
}

template <class Op>
auto finished(auto values, auto normalizers) {
  return lift([](const auto& value, const auto& line) { return Op::finish(value, line); }, values,
              normalizers);
}

// Turns the sums of a tile's lines into their normalizers, a vector of lines at a time.
template <class Op, class Tile, class C>
auto normalize(const Op& op, const Tile& tile, PerLine<C>* sums) {
  constexpr size_t kCount = std::tuple_size_v<decltype(op.normalizer({}))>;
  tile.each_vector_of_slots([=](int64_t slot) {
    const auto line =
        op.normalizer(tabulate<Op::kSums>([&](size_t i) { return load<C>(sums[i] + slot); }));
    unroll<kCount>([&](size_t i) { store(sums[i] + slot, line[i]); });
  });
  return Tile::template per_line<kCount>(sums[0]);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
