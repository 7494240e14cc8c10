// Softmax and log-softmax, backward, from the output y and its gradient g:
//   softmax      y * (g - sum(g * y))
//   log-softmax  g - exp(y) * sum(g)
// softmax.h lists the steps.
#include "cpu/schedules/run.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// With options, a second sum is zero if the line has no probability. If safe, it has no gradient.
template <class C, bool Log, bool HasOptions>
struct SoftmaxBackwardOp {
  static constexpr size_t kSums = 1 + HasOptions;
  static constexpr bool kHasPeak = false, kKeepsTerms = false, kHasOptions = HasOptions;
  using Sums = Vecs<C, kSums>;
  bool safe = false;

  template <class Options>
  struct Values {
    Options options;
    Vec<C> g, y;
  };

  template <class Options>
  static Values<Options> load(Options options, Vec<C> grad, Vec<C> output) {
    return {options, grad, output};
  }

  static Sums summarize(const auto& values) {
    const auto& [options, g, y] = values;
    // A hidden entry's gradient still enters log-softmax's sum, as it does after masked_fill.
    Sums terms{Log ? g : options.if_visible(g * y)};
    if (HasOptions) terms.back() = Log ? (y != Vec<C>(-kInfinity<C>)) & Vec<C>(1) : y;
    return terms;
  }

  static void fold(const Partials<C>& partials) {
    for (size_t i = 0; i < kSums; ++i) partials.share_sum(kSum + i);
  }

  Sums normalizer(Sums sums) const {
    if (HasOptions) sums.back() = (sums.back() != Vec<C>(0)) | Vec<C>(mask_of<C>(!safe));
    return sums;
  }

  static Vec<C> finish(const auto& values, const Sums& sums) {
    const auto& [options, g, y] = values;
    const Vec<C> result = Log ? fmadd(exp_nonpositive(y), sums[0].neg(), g) : y * (g - sums[0]);
    return HasOptions ? options.chain(result) & sums.back() : result;
  }
};

void run(const SoftmaxBackward& call) { run_op<SoftmaxBackwardOp>(call); }

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
