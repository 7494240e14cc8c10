// Softmax and log-softmax, backward, from the output y and its gradient g:
//   softmax      y * (g - sum(g * y))
//   log-softmax  g - exp(y) * sum(g)
#include "banded.h"
#include "elementary.h"
#include "masking.h"
#include "pipelined.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

enum { kGrad, kOutput, kMask, kBufferCount };
// A gradient needs no peak. In its place, a line counts the entries that are not hidden.
constexpr int kLive = kPeak;

template <bool Log, class C>
SOFTMAX_EXT_INLINE inline Vec<C> gradient(Vec<C> grad, Vec<C> output, Vec<C> sum) {
  return Log ? fmadd(exp_nonpositive(output), sum.neg(), grad) : output * (grad - sum);
}

template <class Tile, bool Log, class C = typename Tile::C>
struct Gradient {
  using Stats = PerLine<C>[2];
  static constexpr int64_t kBuffers = kBufferCount;

  struct Held {
    typename Tile::Values grad, output;
  };

  const SoftmaxBackward& call;

  Held reload(const Tile& tile, Scratch<C>& scratch) const {
    const Tile near = Visibility(tile, call.masking).near();
    return {near.read(call.grad, scratch[kGrad]), near.read(call.output, scratch[kOutput])};
  }

  Held reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    const Visibility visibility(tile, call.masking);
    const Tile near = visibility.near();
    const Held held = reload(tile, scratch);
    if constexpr (Log) {
      // Hidden entries count too, as they do after masked_fill.
      const bool whole = near.length == tile.length;
      tile.sum(stats[kSum], whole ? held.grad : tile.read(call.grad, scratch[kMask]), kDiscard,
               tile.lookahead(call.result, 0));
    } else {
      visibility.apply(scratch[kMask], [&](const auto& hide) {
        near.sum(stats[kSum], [=](Strand strand) SOFTMAX_EXT_INLINE {
          return [g = held.grad(strand), y = held.output(strand), hide = hide(strand)](int64_t at)
                     SOFTMAX_EXT_INLINE { return hide(at, g(at) * y(at), Vec<C>(0)); };
        }, kDiscard, tile.lookahead(call.result, 0));
      });
    }
    if (call.masking.safe) {
      near.sum(stats[kLive], [=](Strand strand) SOFTMAX_EXT_INLINE {
        return [y = held.output(strand)](int64_t at) SOFTMAX_EXT_INLINE {
          return (y(at) != Vec<C>(Log ? -kInfinity<C> : 0)) & Vec<C>(1);
        };
      });
    } else {
      tile.fill(stats[kLive], 1);
    }
    return held;
  }

  void merge(const Partials<C>& partials) const {
    partials.share_sum(kSum);
    partials.share_sum(kLive);
  }

  void finish(const Tile& tile, Scratch<C>& scratch, Held held, Stats& stats) const {
    const Visibility visibility(tile, call.masking);
    visibility.apply(scratch[kMask], [&](const auto& hide) {
      visibility.near().write(call.result, scratch[kGrad],
                              [=, sums = +stats[kSum], lives = +stats[kLive],
                               scale = Vec<C>(call.masking.scale)](Strand strand)
                                  SOFTMAX_EXT_INLINE {
        return [g = held.grad(strand), y = held.output(strand), hide = hide(strand),
                sum = statistic_of<Tile::kRows>(sums, strand), scale,
                live = statistic_of<Tile::kRows>(lives, strand) != Vec<C>(0)](int64_t at)
                   SOFTMAX_EXT_INLINE {
          return hide(at, (gradient<Log>(g(at), y(at), sum) * scale) & live, Vec<C>(0));
        };
      },
                              tile.lookbeyond(call.grad), tile.lookbeyond(call.output));
    });
    if (const Tile far = visibility.far(); far.length > 0) {
      far.fill_zeros(call.result, scratch[kGrad]);
    }
  }
};

// Plain rows, as stages of the pipeline.
template <class Rows, bool Log, class C = typename Rows::Compute>
struct GradientStages : Stages<C> {
  Rows grad, output;

  SOFTMAX_EXT_INLINE auto terms(Segment segment, Vec<C>) const {
    return [g = grad(segment), y = output(segment)](int64_t at)
               SOFTMAX_EXT_INLINE { return Log ? g(at) : g(at) * y(at); };
  }
  SOFTMAX_EXT_INLINE auto result(Segment segment, Vec<C>, Vec<C> sum) const {
    return [g = grad(segment), y = output(segment), sum](int64_t at)
               SOFTMAX_EXT_INLINE { return gradient<Log>(g(at), y(at), sum); };
  }
};

// The same with a scale. A row's "peak" is 1, unless it is safe and its output is all zeros.
template <class Rows, class C = typename Rows::Compute>
struct ScaledGradientStages : GradientStages<Rows, false> {
  static constexpr bool kHasPeaks = true;
  C scale, dead;  // The output of a row that has no gradient, or NaN.

  SOFTMAX_EXT_INLINE auto logits(Segment segment) const {
    return [y = this->output(segment), dead = Vec<C>(dead)](int64_t at)
               SOFTMAX_EXT_INLINE { return if_equal(y(at), dead, Vec<C>(0), Vec<C>(1)); };
  }
  SOFTMAX_EXT_INLINE auto result(Segment segment, Vec<C> peak, Vec<C> sum) const {
    return [plain = GradientStages<Rows, false>::result(segment, peak, sum), scale = Vec<C>(scale),
            live = peak != Vec<C>(0)](int64_t at)
               SOFTMAX_EXT_INLINE { return (plain(at) * scale) & live; };
  }
};

template <class C>
void differentiate_scaled_rows(const SoftmaxBackward& call) {
  const C scale = call.masking.scale, dead = call.masking.safe ? 0 : NAN;
  const auto run = [&]<class Rows>(const auto& pipeline, Rows grad, Rows output) {
    run_any(pipeline, ScaledGradientStages<Rows>{{{}, grad, output}, scale, dead}, grad.lookahead(),
            output.lookahead());
  };
  const Merge<C> merge = [](const Partials<C>& partials) {
    partials.share_sum(kSum), partials.share_sum(kLive);
  };
  each_pipeline<C>(call.shape, call.result, merge, /*keeps_terms=*/false, run, call.grad,
                   call.output);
}

template <class C>
void differentiate_rows(const SoftmaxBackward& call) {
  const auto run = [&]<class Rows>(const auto& pipeline, Rows grad, Rows output) {
    const auto run_with = [&](const auto& stages) {
      run_any(pipeline, stages, grad.lookahead(), output.lookahead());
    };
    call.log ? run_with(GradientStages<Rows, true>{{}, grad, output})
             : run_with(GradientStages<Rows, false>{{}, grad, output});
  };
  const Merge<C> merge = [](const Partials<C>& partials) { partials.share_sum(kSum); };
  each_pipeline<C>(call.shape, call.result, merge, /*keeps_terms=*/false, run, call.grad,
                   call.output);
}

// A plain call on short lines.
template <bool Log>
struct OfBands {
  template <class C, size_t N>
  SOFTMAX_EXT_INLINE Band<C, N> operator()(const auto& folds, const Band<C, N>& g,
                                           const Band<C, N>& y) const {
    const Vec<C> sum = folds.sum(
        tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return Log ? g[i] : g[i] * y[i]; }));
    return tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return gradient<Log>(g[i], y[i], sum); });
  }
};

// The hardware follows lines that lie end to end by itself.
template <class C, bool Rows>
auto lookaheads_for_bands(const SoftmaxBackward& call, const Tile<C, Rows>& tile) {
  if constexpr (Rows) {
    return kNoLookaheads<C>;
  } else {
    if (call.shape.inner == 1) return std::array{tile.no_lookahead(), tile.no_lookahead()};
    return std::array{tile.lookahead(call.grad), tile.lookahead(call.output)};
  }
}

template <bool Log, class Tile, class C>
void differentiate(const SoftmaxBackward& call, const Tile& tile, Scratch<C>& scratch) {
  if (!call.masking.is_plain() || !Banded<Tile>::suits(tile)) {
    return normalise(tile, scratch, Gradient<Tile, Log>{call});
  }
  const Banded bands(tile);
  bands.template write<OfBands<Log>>(call.result, scratch[kGrad], lookaheads_for_bands(call, tile),
                                     bands.read(call.grad, scratch[kGrad]),
                                     bands.read(call.output, scratch[kOutput]));
}

template <class C>
void run_in(const SoftmaxBackward& call) {
  if constexpr (!kIsEmulated) {
    if (!call.log && suits_biased_pipeline<C>(call.shape, call.masking)) {
      return differentiate_scaled_rows<C>(call);
    }
  }
  const bool is_plain = call.masking.is_plain();
  if (is_plain && suits_pipeline<C>(call.shape)) return differentiate_rows<C>(call);
  const Tiling tiling = choose_tiling<C>(
      call.shape, call.grad, {.buffers = kBufferCount, .is_light = true, .only_bands = is_plain});
  traverse<C>(call.shape, tiling, [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
    call.log ? differentiate<true>(call, tile, scratch) : differentiate<false>(call, tile, scratch);
  });
}

}  // namespace

void run(const SoftmaxBackward& call) {
  call.output.dtype == c10::kDouble ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
