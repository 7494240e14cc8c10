// Softmax and log-softmax, forward.
#include "banded.h"
#include "masking.h"
#include "pipelined.h"
#include "statistics.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

enum { kValues, kMask, kBias, kBufferCount, kTerms = kMask };

// Loads input * scale + mask for the near part of a tile, and finds its peaks unless that is null.
template <class Tile, class C>
typename Tile::Values load_logits(const Softmax& call, const Visibility<Tile>& visibility,
                                  Scratch<C>& scratch, C* peaks) {
  const auto& [scale, mask, query, safe] = call.masking;
  const Tile tile = visibility.near();
  if (scale == 1 && !mask && !query) {
    return peaks ? load_with_peaks(tile, call.input, scratch[kValues], peaks)
                 : tile.read(call.input, scratch[kValues]);
  }
  const auto input = tile.read(call.input, scratch[kValues]);
  const auto logits = tile.in(scratch[kValues]);
  const auto load_with = [&](const auto& add_bias) {
    visibility.apply(scratch[kMask], [&](const auto& hide) {
      const auto formula = [=, factor = Vec<C>(call.masking.scale)](Strand strand)
                               SOFTMAX_EXT_INLINE {
        return [x = input(strand), factor, add = add_bias(strand), hide = hide(strand)](int64_t at)
                   SOFTMAX_EXT_INLINE {
          return hide(at, add(at, x(at) * factor), Vec<C>(-kInfinity<C>));
        };
      };
      PerLine<C> unwanted;
      find_peaks(tile, peaks ? peaks : unwanted, formula, logits);
    });
  };
  if (mask && !call.masking.has_boolean_mask()) {
    load_with([bias = tile.read(*mask, scratch[kBias], /*shared=*/true)](Strand strand) {
      return [b = bias(strand)](int64_t at, Vec<C> x) SOFTMAX_EXT_INLINE { return x + b(at); };
    });
  } else {
    load_with([](Strand) { return [](int64_t, Vec<C> x) { return x; }; });
  }
  return logits;
}

// Writes finish(strand)(held value), where the far part holds `hidden` throughout.
template <class Tile, class C, class Finish>
SOFTMAX_EXT_INLINE inline void write_output(const Softmax& call, const Tile& tile,
                                            Scratch<C>& scratch, typename Tile::Values held,
                                            C hidden, const Finish& finish) {
  const Visibility visibility(tile, call.masking);
  visibility.near().write(call.output, scratch[kValues],
                          [=](Strand strand) SOFTMAX_EXT_INLINE {
    return [x = held(strand), finish = finish(strand)](int64_t at)
               SOFTMAX_EXT_INLINE { return finish(x(at)); };
  }, tile.lookbeyond(call.output),
                          tile.is_chunked() ? tile.lookbeyond(call.input) : tile.no_lookahead());
  if (const Tile far = visibility.far(); far.length > 0) {
    far.write(call.output, scratch[kValues], [&](Strand strand) {
      return [value = finish(strand)(Vec<C>(hidden))](int64_t) { return value; };
    });
  }
}

template <class Tile, class C = typename Tile::C>
struct Probabilities {
  using Stats = PerLine<C>[2];
  static constexpr int64_t kBuffers = kBufferCount;

  const Softmax& call;
  // The exponentials of long lines wait for their sum in the output if they can. Otherwise those of
  // chunks that begin before `kept_end` wait here, and the rest are computed again.
  typename Tile::Values kept{};
  int64_t kept_end = 0;

  typename Tile::Values exponentials(const Tile& near, Scratch<C>& scratch) const {
    if (near.begin < kept_end) {
      return {kept.data + near.begin * (Tile::kRows ? 1 : kept.pitch), kept.pitch};
    }
    return near.borrow(call.output).value_or(near.in(scratch[kValues]));
  }

  typename Tile::Values reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    const Visibility visibility(tile, call.masking);
    const auto logits = load_logits(call, visibility, scratch, stats[kPeak]);
    const Tile near = visibility.near();
    const auto held = exponentials(near, scratch);
    const bool writes_output = tile.is_chunked() && near.borrow(call.output);
    exponentiate(near, logits, held, stats[kPeak], stats[kSum], tile.lookahead(call.input),
                 writes_output ? tile.lookahead(call.output) : tile.no_lookahead());
    return held;
  }

  void merge(const Partials<C>& partials) const { merge_exponentials(partials); }

  bool holds_exponentials(const Tile& tile) const {
    return !tile.is_chunked() || tile.begin < kept_end || tile.borrow(call.output);
  }

  typename Tile::Values reload(const Tile& tile, Scratch<C>& scratch) const {
    const Visibility visibility(tile, call.masking);
    if (holds_exponentials(tile)) return exponentials(visibility.near(), scratch);
    return load_logits(call, visibility, scratch, static_cast<C*>(nullptr));
  }

  void finish(const Tile& tile, Scratch<C>& scratch, typename Tile::Values held,
              Stats& stats) const {
    PerLine<C> factors;
    tile.derive(factors, [&](int64_t slot) {
      const Vec<C> sum = load<C>(stats[kSum] + slot), factor = Vec<C>(1) / sum;
      return call.masking.safe ? factor & (sum != Vec<C>(0)) : factor;
    });
    if (!holds_exponentials(tile)) {
      return write_output(call, tile, scratch, held, -kInfinity<C>,
                          [peaks = +stats[kPeak], factors = +factors](Strand strand)
                              SOFTMAX_EXT_INLINE {
        return [peak = statistic_of<Tile::kRows>(peaks, strand),
                factor = statistic_of<Tile::kRows>(factors, strand)](Vec<C> x)
                   SOFTMAX_EXT_INLINE { return exp_nonpositive(x - peak) * factor; };
      });
    }
    write_output(call, tile, scratch, held, C(0),
                 [factors = +factors](Strand strand) SOFTMAX_EXT_INLINE {
      return [factor = statistic_of<Tile::kRows>(factors, strand)](Vec<C> exponential)
                 SOFTMAX_EXT_INLINE { return exponential * factor; };
    });
  }
};

template <class Tile, class C = typename Tile::C>
struct LogProbabilities {
  using Stats = PerLine<C>[2];
  static constexpr int64_t kBuffers = kBufferCount;

  const Softmax& call;

  typename Tile::Values reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    const Visibility visibility(tile, call.masking);
    const auto logits = load_logits(call, visibility, scratch, stats[kPeak]);
    sum_all_but_peak(visibility.near(), logits, stats[kPeak], stats[kSum],
                     tile.lookahead(call.input));
    return logits;
  }

  void merge(const Partials<C>& partials) const { merge_all_but_peak(partials); }

  typename Tile::Values reload(const Tile& tile, Scratch<C>& scratch) const {
    return load_logits(call, Visibility(tile, call.masking), scratch, static_cast<C*>(nullptr));
  }

  void finish(const Tile& tile, Scratch<C>& scratch, typename Tile::Values held,
              Stats& stats) const {
    PerLine<C> log_sums;
    tile.derive(log_sums, [&](int64_t slot) {
      const Vec<C> rest = load<C>(stats[kSum] + slot), log_sum = log1p_nonnegative(rest);
      return call.masking.safe ? log_sum & (rest != Vec<C>(-1)) : log_sum;
    });
    write_output(call, tile, scratch, held, -kInfinity<C>,
                 [peaks = +stats[kPeak], log_sums = +log_sums](Strand strand) SOFTMAX_EXT_INLINE {
      return [peak = statistic_of<Tile::kRows>(peaks, strand),
              log_sum = statistic_of<Tile::kRows>(log_sums, strand)](Vec<C> x)
                 SOFTMAX_EXT_INLINE { return (x - peak) - log_sum; };
    });
  }
};

// A plain call on short lines takes three steps: each line's gaps to its peak, their exponentials
// with no regard to lines, and each line's shares. In one loop, the chain would be too long to
// overlap.
struct Gaps {
  template <class C, size_t N>
  SOFTMAX_EXT_INLINE Band<C, N> operator()(const auto& folds, const Band<C, N>& x) const {
    const Vec<C> peak = folds.largest(x);
    return tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return x[i] - peak; });
  }
};

struct Shares {
  template <class C, size_t N>
  SOFTMAX_EXT_INLINE Band<C, N> operator()(const auto& folds, const Band<C, N>& terms) const {
    const Vec<C> factor = Vec<C>(1) / folds.sum(terms);
    return tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return terms[i] * factor; });
  }
};

struct Rests {
  template <class C, size_t N>
  SOFTMAX_EXT_INLINE Vec<C> operator()(const auto& folds, const Band<C, N>& terms) const {
    const auto below = tabulate<N>(
        [&](size_t i) SOFTMAX_EXT_INLINE { return terms[i] & (terms[i] != Vec<C>(1)); });
    return rest_from<C>({folds.sum(below), folds.sum(terms)});
  }
};

struct LogShares {
  template <class C, size_t N>
  SOFTMAX_EXT_INLINE Band<C, N> operator()(const auto&, const Band<C, N>& gaps,
                                           Vec<C> log_sum) const {
    return tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return gaps[i] - log_sum; });
  }
};

template <class Tile, class C>
void normalise_bands(const Softmax& call, const Tile& tile, Scratch<C>& scratch) {
  C *const gaps = scratch[kValues], *const terms = scratch[call.log ? kTerms : kValues];
  const Banded bands(tile);
  bands.template map<Gaps>(bands.in(gaps), bands.read(call.input, gaps));
  const auto exponentiate_all = [&](const ColumnSweep<C> sweep, int64_t pitch, Lookahead<C> next) {
    sweep.map([gaps = Strands<C, false>{gaps, pitch}](Strand strand) SOFTMAX_EXT_INLINE {
      return [gap = gaps(strand)](int64_t at)
                 SOFTMAX_EXT_INLINE { return exp_nonpositive(gap(at)); };
    }, Strands<C, false>{terms, pitch}, next);
  };
  if constexpr (Tile::kRows) {
    // Short rows lie end to end in scratch, so no lane is wasted.
    const int64_t vectors = ceil_div(tile.buffer_size(), kLanes<C>);
    exponentiate_all({vectors, 1, vectors}, 0, tile.lookahead(call.input).flat());
  } else {
    exponentiate_all(tile.sweep(), tile.pitch(), tile.lookahead(call.input));
  }
  const std::array ahead{tile.lookahead(call.output)};
  if (!call.log) return bands.template write<Shares>(call.output, gaps, ahead, bands.in(terms));
  PerLine<C> sums;
  bands.template map<Rests>({{sums}}, bands.in(terms));
  tile.derive(sums, [&](int64_t slot) { return log1p_nonnegative(load<C>(sums + slot)); });
  bands.template write<LogShares>(call.output, gaps, ahead, bands.in(gaps),
                                  BandStatistic<C, Tile::kRows>{sums});
}

template <class Rows, class C = typename Rows::Compute>
struct ProbabilityStages : ExponentialStages<Rows> {
  C empty = kInfinity<C>;  // The factor for a row with nothing in it.

  SOFTMAX_EXT_INLINE Vec<C> statistic(Vec<C> sum) const {
    return if_equal(sum, Vec<C>(0), Vec<C>(empty), Vec<C>(1) / sum);
  }
};

// Exponentials that are kept need not be computed again.
template <class Rows, class C = typename Rows::Compute>
struct KeptProbabilityStages : ProbabilityStages<Rows> {
  static constexpr bool kKeepsTerms = true;
  Kept<C> keep;

  SOFTMAX_EXT_INLINE auto result(Segment segment, Vec<C>, Vec<C> factor) const {
    return [term = keep(segment), factor](int64_t at)
               SOFTMAX_EXT_INLINE { return term(at) * factor; };
  }
};

template <class Rows, class C = typename Rows::Compute>
struct LogProbabilityStages : RestStages<Rows> {
  SOFTMAX_EXT_INLINE Vec<C> statistic(Vec<C> rest) const { return log1p_nonnegative(rest); }
  SOFTMAX_EXT_INLINE auto result(Segment segment, Vec<C> peak, Vec<C> log_sum) const {
    return [x = this->logits(segment), peak, log_sum](int64_t at)
               SOFTMAX_EXT_INLINE { return (x(at) - peak) - log_sum; };
  }
};

template <class C>
void normalise_rows(const Softmax& call) {
  const auto run = [&]<class Rows>(const auto& pipeline, Rows logits) {
    const Lookahead<C> ahead = logits.lookahead();
    if (call.log) return run_any(pipeline, LogProbabilityStages<Rows>{{{}, logits}}, ahead);
    const ProbabilityStages<Rows> stages{{{}, logits}};
    if (!pipeline.kept) return run_long(pipeline, stages, ahead);
    run_any(pipeline, KeptProbabilityStages<Rows>{stages, *pipeline.kept}, ahead);
  };
  const Merge<C> merge = call.log ? merge_all_but_peak<C> : merge_exponentials<C>;
  each_pipeline<C>(call.shape, call.output, merge, /*keeps_terms=*/!call.log, run, call.input);
}

// input * scale + bias, as rows.
template <class Rows>
struct Biased {
  using Compute = typename Rows::Compute;
  Rows input, bias;
  Compute scale;

  SOFTMAX_EXT_INLINE auto operator()(Segment segment) const {
    return [x = input(segment), b = bias(segment), scale = Vec<Compute>(scale)](int64_t at)
               SOFTMAX_EXT_INLINE { return x(at) * scale + b(at); };
  }
};

// Such rows are short enough that their exponentials are always kept.
template <class C>
void normalise_biased_rows(const Softmax& call) {
  static_assert(4 * kChunkBytes <= kMaxKeptBytes);
  alignas(kCacheLineBytes) static char zeros[kChunkBytes];
  const Operand no_bias{zeros, call.input.dtype, Dims(call.shape.sizes.size()), 1};
  const auto run = [&]<class Rows>(const auto& pipeline, Rows input, Rows bias) {
    const Biased<Rows> logits{input, bias, C(call.masking.scale)};
    const C empty = call.masking.safe ? 0 : kInfinity<C>;
    run_any(pipeline, KeptProbabilityStages<Biased<Rows>>{{{{}, logits}, empty}, *pipeline.kept},
            input.lookahead(), bias.lookahead());
  };
  each_pipeline<C>(call.shape, call.output, merge_exponentials<C>, /*keeps_terms=*/true, run,
                   call.input, call.masking.mask.value_or(no_bias));
}

template <class C>
void run_in(const Softmax& call) {
  if constexpr (!kIsEmulated) {
    if (!call.log && suits_biased_pipeline<C>(call.shape, call.masking) &&
        call.shape.length * sizeof(C) <= kChunkBytes) {
      return normalise_biased_rows<C>(call);
    }
  }
  const bool is_plain = call.masking.is_plain();
  if (is_plain && suits_pipeline<C>(call.shape, call.log ? kMaxBandBytes : kUnpipelinedBytes))
    return normalise_rows<C>(call);
  const bool has_terms = call.log && is_band<C, true>(call.shape.length);
  const int64_t buffers = is_plain ? 1 + has_terms : kBufferCount;
  const bool only_bands = is_plain && (!call.log || call.shape.length >= kMinLogRowLength);
  const Tiling tiling =
      choose_tiling<C>(call.shape, call.input, {.buffers = buffers, .only_bands = only_bands});
  traverse<C>(call.shape, tiling, [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
    if (is_plain && Banded<Tile>::suits(tile)) return normalise_bands(call, tile, scratch);
    if (call.log) return normalise(tile, scratch, LogProbabilities<Tile>{call});
    if (!tile.is_chunked() || tile.borrow(call.output)) {
      return normalise(tile, scratch, Probabilities<Tile>{call});
    }
    const int64_t kept_end = kMaxKeptBytes / (tile.slots() * sizeof(C));
    const Tile front =
        tile.elements(0, std::min(tile.length, kept_end + tile.tiling.chunks.largest()));
    Scratch<C> kept(1, front.buffer_size());
    normalise(tile, scratch, Probabilities<Tile>{call, front.in(kept[0]), kept_end});
  });
}

}  // namespace

void run(const Softmax& call) {
  const bool wide = call.input.dtype == c10::kDouble || call.output.dtype == c10::kDouble;
  wide ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
