// Softmax and log-softmax, forward.
#include "masking.h"
#include "statistics.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

enum { kValues, kMask, kBias, kBufferCount };

// Loads input * scale + mask for the near part of a tile, and finds its peaks unless that is null.
template <class Tile, class C>
Strands<C> load_logits(const Softmax& call, const Visibility<Tile>& visibility, Scratch<C>& scratch,
                       C* peaks) {
  const auto& [scale, mask, query, safe] = call.masking;
  const Tile tile = visibility.near();
  const Strands<C> input = tile.read(call.input, scratch[kValues]);
  if (scale == 1 && !mask && !query) {
    if (peaks) find_peaks(tile, peaks, input);
    return input;
  }
  const Strands<C> logits = tile.in(scratch[kValues]);
  const auto load_with = [&](const auto& add_bias) {
    visibility.apply(scratch[kMask], [&](const auto& hide) {
      const auto formula = [&](int64_t strand) SOFTMAX_EXT_INLINE {
        return [x = input[strand], factor = Vec<C>(call.masking.scale), add = add_bias(strand),
                hide = hide(strand)](int64_t at) SOFTMAX_EXT_INLINE {
          return hide(at, add(at, load<C>(x + at) * factor), Vec<C>(-kInfinity<C>));
        };
      };
      PerLine<C> unwanted;
      find_peaks(tile, peaks ? peaks : unwanted, formula, writer(logits));
    });
  };
  if (mask && mask->dtype != c10::kBool) {
    load_with([bias = tile.read(*mask, scratch[kBias], /*shared=*/true)](int64_t strand) {
      return [b = bias[strand]](int64_t at, Vec<C> x)
                 SOFTMAX_EXT_INLINE { return x + load<C>(b + at); };
    });
  } else {
    load_with([](int64_t) { return [](int64_t, Vec<C> x) { return x; }; });
  }
  return logits;
}

// Writes finish(strand)(held value), where the far part holds `hidden` throughout.
template <class Tile, class C, class Finish>
SOFTMAX_EXT_INLINE inline void write_output(const Softmax& call, const Tile& tile,
                                            Scratch<C>& scratch, Strands<C> held, C hidden,
                                            const Finish& finish) {
  const Visibility visibility(tile, call.masking);
  visibility.near().write(call.output, scratch[kValues], [&](int64_t strand) SOFTMAX_EXT_INLINE {
    return [x = held[strand], finish = finish(strand)](int64_t at)
               SOFTMAX_EXT_INLINE { return finish(load<C>(x + at)); };
  });
  if (const Tile far = visibility.far(); far.length > 0) {
    far.write(call.output, scratch[kValues], [&](int64_t strand) {
      return [value = finish(strand)(Vec<C>(hidden))](int64_t) { return value; };
    });
  }
}

template <class Tile, class C = typename Tile::C>
struct Probabilities {
  using Stats = PerLine<C>[2];
  static constexpr int64_t kBuffers = kBufferCount;

  const Softmax& call;
  // Where the exponentials of long lines wait for their sum, if not in the output. May be null.
  C* kept = nullptr;
  int64_t kept_pitch = 0;

  Strands<C> exponentials(const Tile& near, Scratch<C>& scratch) const {
    if (!kept) return near.home(call.output, scratch[kValues]);
    return {kept + near.elements(0, near.begin).width(), kept_pitch};
  }

  Strands<C> reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    const Visibility visibility(tile, call.masking);
    const Strands<C> logits = load_logits(call, visibility, scratch, stats[kPeak]);
    const Tile near = visibility.near();
    const Strands<C> held = exponentials(near, scratch);
    exponentiate(near, logits, held, stats[kPeak], stats[kSum], tile.lookahead(call.input));
    return held;
  }

  // Each chunk keeps its own peak, and gets the line's sum relative to that.
  void merge(const Partials<C>& partials) const {
    const C peak = partials(top_chunk(partials), kPeak);
    Wide<C> sum = 0;
    for (int64_t chunk = 0; chunk < partials.chunks; ++chunk) {
      partials(chunk, kPeak) = std::exp(partials(chunk, kPeak) - peak);
      sum += Wide<C>(partials(chunk, kSum)) * partials(chunk, kPeak);
    }
    for (int64_t chunk = 0; chunk < partials.chunks; ++chunk) {
      partials(chunk, kSum) = sum / partials(chunk, kPeak);
    }
  }

  Strands<C> reload(const Tile& tile, Scratch<C>& scratch) const {
    if (kept || tile.in_place(call.output)) return exponentials(tile, scratch);
    Stats again;
    return reduce(tile, scratch, again);
  }

  void finish(const Tile& tile, Scratch<C>& scratch, Strands<C> held, Stats& stats) const {
    PerLine<C> factors;
    tile.derive(factors, [&](int64_t slot) {
      const Vec<C> sum = load<C>(stats[kSum] + slot), factor = Vec<C>(1) / sum;
      return call.masking.safe ? factor & (sum != Vec<C>(0)) : factor;
    });
    write_output(call, tile, scratch, held, C(0), [&](int64_t strand) SOFTMAX_EXT_INLINE {
      return [factor = tile.get(factors, strand)](Vec<C> exponential)
                 SOFTMAX_EXT_INLINE { return exponential * factor; };
    });
  }
};

template <class Tile, class C = typename Tile::C>
struct LogProbabilities {
  using Stats = PerLine<C>[2];
  static constexpr int64_t kBuffers = kBufferCount;

  const Softmax& call;

  Strands<C> reduce(const Tile& tile, Scratch<C>& scratch, Stats& stats) const {
    const Visibility visibility(tile, call.masking);
    const Strands<C> logits = load_logits(call, visibility, scratch, stats[kPeak]);
    sum_all_but_peak(visibility.near(), logits, stats[kPeak], stats[kSum],
                     tile.lookahead(call.input));
    return logits;
  }

  void merge(const Partials<C>& partials) const { merge_all_but_peak(partials); }

  Strands<C> reload(const Tile& tile, Scratch<C>& scratch) const {
    return load_logits(call, Visibility(tile, call.masking), scratch, static_cast<C*>(nullptr));
  }

  void finish(const Tile& tile, Scratch<C>& scratch, Strands<C> held, Stats& stats) const {
    PerLine<C> log_sums;
    tile.derive(log_sums, [&](int64_t slot) {
      const Vec<C> rest = load<C>(stats[kSum] + slot), log_sum = log1p_nonnegative(rest);
      return call.masking.safe ? log_sum & (rest != Vec<C>(-1)) : log_sum;
    });
    write_output(call, tile, scratch, held, -kInfinity<C>, [&](int64_t strand) SOFTMAX_EXT_INLINE {
      return [peak = tile.get(stats[kPeak], strand), log_sum = tile.get(log_sums, strand)](Vec<C> x)
                 SOFTMAX_EXT_INLINE { return (x - peak) - log_sum; };
    });
  }
};

template <class C>
void run_in(const Softmax& call) {
  const int64_t buffers = call.masking.mask || call.masking.query ? kBufferCount : 1;
  traverse<C>(call.shape, call.input, buffers,
              [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
                if (call.log) return normalise(tile, scratch, LogProbabilities<Tile>{call});
                if (tile.tiling.chunks.parts() == 1 || tile.in_place(call.output) ||
                    tile.buffer_size() * int64_t{sizeof(C)} > kMaxKeptBytes) {
                  return normalise(tile, scratch, Probabilities<Tile>{call});
                }
                Scratch<C> kept(1, tile.buffer_size());
                normalise(tile, scratch, Probabilities<Tile>{call, kept[0], tile.pitch()});
              });
}

}  // namespace

void run(const Softmax& call) {
  const bool wide = call.input.dtype == c10::kDouble || call.output.dtype == c10::kDouble;
  wide ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
