// The general schedule: a few passes over a tile, or over each of its chunks.
#pragma once

#include "cpu/schedules/steps.h"
#include "cpu/schedules/traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class Op, class T, class Tile, class C = typename Tile::C>
class InTiles {
 public:
  InTiles(const Softmax& call, const Tile& tile) : call_(call), kept_(tile, call.result) {}

  void run(const Tile& tile, Scratch<C>& scratch) {
    if (!tile.is_chunked()) {
      PerLine<C> statistics[kCount];
      return pass(kSummarize | kFinish, tile, scratch, statistics);
    }
    const ChunkStatistics<Tile> folded(tile, scratch, kCount,
                                       [&](const Tile& chunk, auto& scratch, auto* statistics) {
      pass(kSummarize, chunk, scratch, statistics);
    }, Op::fold);
    // Backwards, since the last chunks are the ones still in cache.
    each_chunk(tile, scratch, [&](const Tile& chunk, auto& scratch) {
      PerLine<C> statistics[kCount];
      folded.recall(chunk, statistics);
      pass(kFinish, chunk, scratch, statistics);
    }, /*backwards=*/true);
  }

 private:
  static constexpr int64_t kCount = kSum + Op::kSums;

  // For logits, which are loaded in a pass of their own, since the others need their peaks.
  void pass(int passes, const Tile& whole, Scratch<C>& scratch, PerLine<C>* statistics)
    requires(Op::kHasPeak)
  {
    const Tile tile = visible_part(whole, call_.load);
    const bool is_chunked = tile.is_chunked(),
               keeps = Op::kKeepsTerms && tile.plan.kept != Kept::kNowhere;
    const bool in_result = tile.plan.kept == Kept::kInResult;
    const auto terms = keeps && (is_chunked || in_result) ? kept_(tile) : tile.in(scratch[kFirst]);
    const auto peaks = tile.per_line(statistics[kPeak]);
    View<C, Tile::kRows> logits;
    if (passes & kSummarize) {
      logits = load_logits(tile, call_.source, call_.load, scratch, statistics + kPeak);
      const auto sum = [&](const auto& kept, const auto&... ahead) {
        tile.sum(statistics + kSum, summarized<Op>(exponentials(logits, peaks)), kept,
                 next(whole, call_.source), ahead...);
      };
      if (!keeps) sum(Discard());
      if constexpr (Op::kKeepsTerms) {
        if (keeps) sum(terms, next(whole, call_.result, is_chunked && in_result));
      }
    }
    if (!(passes & kFinish)) return;

    const auto normalizers = normalize(op_, tile, statistics + kSum);
    const auto write = [&](const auto& values) {
      tile.template write<T, /*MayStream=*/!Tile::kRows>(
          call_.result, scratch[kFirst], finished<Op>(values, normalizers),
          after_finish(whole, call_.result, !tile.plan.streams),
          after_finish(whole, call_.source, is_chunked));
    };
    if (keeps) {
      if constexpr (Op::kKeepsTerms) write(kept_exponentials(terms));
    } else if (is_chunked && !call_.load.has_options()) {
      write(exponentials(tile.template read<T>(call_.source, scratch[kFirst]), peaks));
    } else {
      PerLine<C> unused;
      write(exponentials(
          is_chunked ? load_logits(tile, call_.source, call_.load, scratch, &unused) : logits,
          peaks));
    }
    if (tile.length == whole.length) return;
    const Exponentials<C> hidden{Vec<C>(-kInfinity<C>), Vec<C>(0)};
    whole.after(tile).write(call_.result, scratch[kFirst],
                            finished<Op>(constant(hidden), normalizers));
  }

  // For gradients, which are loaded as they are needed.
  void pass(int passes, const Tile& whole, Scratch<C>& scratch, PerLine<C>* statistics)
    requires(!Op::kHasPeak)
  {
    // Log-softmax sums the hidden entries too.
    const Tile tile = call_.log ? whole : visible_part(whole, call_.load);
    const bool is_chunked = tile.is_chunked(), writes_cache = !tile.plan.streams;
    const auto options = read_options<Op::kHasOptions, /*Hides=*/true, T, /*IsGradient=*/true>(
        tile, call_.load, scratch);
    const auto values = loaded<Op>(options, tile.template read<T>(*call_.grad, scratch[kSecond]),
                                   tile.template read<T>(call_.source, scratch[kFirst]));
    if (passes & kSummarize) {
      // After a chunk comes the next, but a whole tile is finished at once.
      const auto first = is_chunked ? next(whole, *call_.grad)
                                    : next(whole, call_.result, writes_cache, /*tiles=*/0);
      tile.sum(statistics + kSum, summarized<Op>(values), Discard(), first,
               next(whole, call_.source, is_chunked));
    }
    if (!(passes & kFinish)) return;
    tile.template write<T, /*MayStream=*/!Tile::kRows>(
        call_.result, scratch[kFirst],
        finished<Op>(values, normalize(op_, tile, statistics + kSum)),
        after_finish(whole, *call_.grad), after_finish(whole, call_.source),
        after_finish(whole, call_.result, is_chunked && writes_cache));
    if (tile.length < whole.length) whole.after(tile).fill_zeros(call_.result, scratch[kFirst]);
  }

  static Prefetch<C, T> next(const Tile& tile, const Operand& operand, bool is_wanted = true,
                             int64_t tiles = 1) {
    return (is_wanted ? tile.next(operand, tiles) : tile.nothing()).template of<T>();
  }
  static Prefetch<C, T> after_finish(const Tile& tile, const Operand& operand,
                                     bool is_wanted = true) {
    return (is_wanted ? tile.after_finish(operand) : tile.nothing()).template of<T>();
  }

  const Softmax& call_;
  const Op op_{call_.load.safe};
  KeptExponentials<C, Tile::kRows> kept_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
