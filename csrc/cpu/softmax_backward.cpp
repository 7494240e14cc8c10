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
enum { kSum, kLive };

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
      visibility.near().write_last(call.result, scratch[kGrad],
                                   [=, sums = +stats[kSum], lives = +stats[kLive],
                                    scale = Vec<C>(call.masking.scale)](Strand strand)
                                       SOFTMAX_EXT_INLINE {
        return [g = held.grad(strand), y = held.output(strand), hide = hide(strand),
                sum = Tile::get(sums, strand), scale,
                live = Tile::get(lives, strand) != Vec<C>(0)](int64_t at) SOFTMAX_EXT_INLINE {
          return hide(at, (gradient<Log>(g(at), y(at), sum) * scale) & live, Vec<C>(0));
        };
      },
                                   call.grad, call.output);
    });
    if (const Tile far = visibility.far(); far.length > 0) {
      far.fill_zeros(call.result, scratch[kGrad]);
    }
  }
};

// Plain rows, as stages of the pipeline.
template <class Rows, bool Log, class C = typename Rows::Compute>
struct GradientStages {
  Rows grad, output;

  SOFTMAX_EXT_INLINE auto terms(int64_t row, Vec<C>) const {
    return [g = grad(row), y = output(row)](int64_t at)
               SOFTMAX_EXT_INLINE { return Log ? g(at) : g(at) * y(at); };
  }
  SOFTMAX_EXT_INLINE auto keep(int64_t row) const { return kDiscard(Strand{row}); }
  SOFTMAX_EXT_INLINE Vec<C> statistic(Vec<C> sum) const { return sum; }
  SOFTMAX_EXT_INLINE auto result(int64_t row, Vec<C>, Vec<C> sum) const {
    return [g = grad(row), y = output(row), sum](int64_t at)
               SOFTMAX_EXT_INLINE { return gradient<Log>(g(at), y(at), sum); };
  }
};

template <class C>
void differentiate_rows(const SoftmaxBackward& call) {
  const auto run = [&]<class Rows>(const auto& pipeline, Rows grad, Rows output) {
    const auto ahead = std::pair(grad.lookahead(), output.lookahead());
    call.log ? pipeline.run(GradientStages<Rows, true>{grad, output}, ahead.first, ahead.second)
             : pipeline.run(GradientStages<Rows, false>{grad, output}, ahead.first, ahead.second);
  };
  each_pipeline<C>(call.shape, call.result, run, call.grad, call.output);
}

// Chunks of plain 16-bit rows, used where they lie. Staging them would take longer than the rest.
template <class T, bool Log>
struct GradientOfHalves {
  using Chunk = Tile<float, true>;
  using Stages = GradientStages<RowsOf<float, T>, Log>;
  using Stats = PerLine<float>[1];
  static constexpr int64_t kBuffers = 0;

  const SoftmaxBackward& call;

  Stages reload(const Chunk& chunk, Scratch<float>&) const {
    return {rows_in<T>(chunk, call.grad), rows_in<T>(chunk, call.output)};
  }

  Stages reduce(const Chunk& chunk, Scratch<float>& scratch, Stats& stats) const {
    const Stages stages = reload(chunk, scratch);
    chunk.sum(stats[kSum],
              [stages](Strand row) SOFTMAX_EXT_INLINE { return stages.terms(row.number, {}); });
    return stages;
  }

  void merge(const Partials<float>& partials) const { partials.share_sum(kSum); }

  void finish(const Chunk& chunk, Scratch<float>&, const Stages stages, Stats& stats) const {
    const auto result = rows_in<T>(chunk, call.result);
    Outlet<float, T> outlet(result.data, result.pitch, chunk.count, chunk.length,
                            /*streams=*/false);
    for (int64_t row = 0; row < chunk.count; ++row) {
      outlet.write_row(stages.result(row, {}, stats[kSum][row]), [](int64_t) {});
    }
  }
};

template <class T>
void differentiate_halves(const SoftmaxBackward& call, const Tile<float, true>& tile,
                          Scratch<float>& scratch) {
  call.log ? normalise(tile, scratch, GradientOfHalves<T, true>{call})
           : normalise(tile, scratch, GradientOfHalves<T, false>{call});
}

// Plain softmax on short lines.
struct OfBands {
  template <class C, size_t N>
  SOFTMAX_EXT_INLINE Band<C, N> operator()(const auto& folds, const Band<C, N>& g,
                                           const Band<C, N>& y) const {
    const Vec<C> sum =
        folds.sum(tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE { return g[i] * y[i]; }));
    return tabulate<N>([&](size_t i)
                           SOFTMAX_EXT_INLINE { return gradient<false>(g[i], y[i], sum); });
  }
};

template <class C>
void run_in(const SoftmaxBackward& call) {
  if (call.masking.is_plain() && suits_pipeline<C>(call.shape)) return differentiate_rows<C>(call);
  const bool is_plain = call.masking.is_plain() && !call.log;
  const Tiling tiling = choose_tiling<C>(call.shape, call.grad,
                                         {.buffers = kBufferCount,
                                          .is_light = !call.log,
                                          .only_bands = is_plain,
                                          .result = call.masking.query ? nullptr : &call.result});
  traverse<C>(call.shape, tiling, [&]<class Tile>(const Tile& tile, Scratch<C>& scratch) {
    if constexpr (Tile::kRows && sizeof(C) == 4 && !kIsEmulated) {
      if (tile.tiling.chunks.parts() > 1 && call.masking.is_plain() &&
          are_alike(call.result, call.grad, call.output)) {
        if (call.result.dtype == c10::kBFloat16)
          return differentiate_halves<c10::BFloat16>(call, tile, scratch);
        if (call.result.dtype == c10::kHalf)
          return differentiate_halves<c10::Half>(call, tile, scratch);
      }
    }
    if (call.log) return normalise(tile, scratch, Gradient<Tile, true>{call});
    if (is_plain && Banded<Tile>::suits(tile)) {
      const Banded bands(tile);
      return bands.template write<OfBands>(call.result, scratch[kGrad],
                                           bands.read(call.grad, scratch[kGrad]),
                                           bands.read(call.output, scratch[kOutput]));
    }
    normalise(tile, scratch, Gradient<Tile, false>{call});
  });
}

}  // namespace

void run(const SoftmaxBackward& call) {
  call.output.dtype == c10::kDouble ? run_in<double>(call) : run_in<float>(call);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
