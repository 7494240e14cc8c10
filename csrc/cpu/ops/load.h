// The load step, which makes logits of an input: input * scale + mask, with some entries hidden.
#pragma once

#include "cpu/schedules/tile.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// The options at one vector of elements.
template <class C, bool MayHide>
struct Options {
  Vec<C> scale, bias, visible;

  Vec<C> logit(Vec<C> input) const {
    const Vec<C> shown = input * scale + bias;
    return MayHide ? select(visible, shown, Vec<C>(-kInfinity<C>)) : shown;
  }
  // From the gradient of the logit to that of the input.
  Vec<C> chain(Vec<C> grad) const { return if_visible(grad * scale); }
  Vec<C> if_visible(Vec<C> value) const { return MayHide ? value & visible : value; }
};

struct NoOptions {
  auto logit(auto input) const { return input; }
  auto chain(auto grad) const { return grad; }
  auto if_visible(auto value) const { return value; }
};

// The leading elements of a tile, beyond which causality hides them all.
template <class Tile>
Tile visible_part(const Tile& tile, const Load& load) {
  if (!load.query) return tile;
  // Cutting at a whole number of steps leaves the order of additions as it is.
  const int64_t granule = tile.plan.is_short ? Tile::Loops::kSpan : Tile::Loops::kStep;
  const int64_t seen = tile.place(*load.query)(tile.blocks - 1, tile.count - 1) + 1 - tile.begin;
  const int64_t rounded = ceil_div(std::max<int64_t>(seen, 1), granule) * granule;
  return rounded + Tile::Loops::kSpan <= tile.length ? tile.elements(0, rounded) : tile;
}

// The masks of the entries that neither a boolean mask nor causality hides.
template <class Tile, class C>
[[gnu::noinline]] View<C, Tile::kRows> read_visible(const Tile& tile, const Load& load, C* buffer) {
  const bool masked = load.has_boolean_mask();
  const auto visible =
      masked ? tile.read(*load.mask, buffer, /*shared=*/!load.query) : tile.in(buffer);
  if (!load.query) return visible;
  const auto queries = tile.place(*load.query);
  if (Tile::kRows && !masked && tile.blocks == 1 && queries.line_stride == 1) {
    // Each row sees one entry more than the row before, so their masks are windows on one.
    const int64_t back = tile.count - 1, size = tile.length + back;
    const int64_t seen = std::clamp<int64_t>(queries(0, back) + 1 - tile.begin, 0, size);
    std::fill_n(std::fill_n(buffer, seen, mask_of<C>(true)), size - seen, mask_of<C>(false));
    return {buffer + back, -1};
  }
  PerLine<C> last_seen;
  tile.each_slot([&](int64_t slot, int64_t block, int64_t line) {
    last_seen[slot] = std::clamp<int64_t>(queries(block, line) - tile.begin, -1, tile.length);
  });
  tile.loops().write(visible, [=, lasts = tile.per_line(last_seen)](Strip strip) {
    return [masked, mask = visible(strip), last = lasts.of(strip)[0]](int64_t at) {
      const Vec<C> seen = Tile::Loops::position(at) <= last;
      return masked ? seen & mask(at) : seen;
    };
  });
  return visible;
}

// The bias of logits that have none, which come at most a chunk and a last step at a time.
alignas(kCacheLineBytes) inline char zeros[2 * kChunkBytes];

// The source of a tile's Options, or of NoOptions. Only with `Hides` may the load hide entries, and
// for logits it then must: a branch at each vector would cost them a tenth of their time.
template <bool HasOptions, bool Hides, class T, bool IsGradient = false, class C, bool Rows>
auto read_options(const Tile<C, Rows>& tile, const Load& load, Scratch<C>& scratch) {
  if constexpr (HasOptions) {
    const auto& [scale, scales, mask, query, safe] = load;
    View<C, Rows> line_scales, visible;
    View<C, Rows, T> bias{reinterpret_cast<T*>(zeros)};
    // Rows read their scales where they lie, since a pipeline's are too many for a buffer.
    if (scales && Rows && tile.blocks == 1)
      line_scales = tile.own(*scales);
    else if (scales)
      line_scales = {tile.read_lines(*scales, scratch[kScales]), 1};
    if (mask && !load.has_boolean_mask())
      bias = tile.template read<T>(*mask, scratch[kBias], /*shared=*/true);
    if (Hides && load.hides()) visible = read_visible(tile, load, scratch[kMask]);

    return [=, number = C(scale)](Strip strip) {
      const C* own = line_scales.data ? line_scales.address({strip.number}, 0) : nullptr;
      const Vec<C> factor = !own ? Vec<C>(number) : Rows ? Vec<C>(*own) : Vec<C>::loadu(own);
      const bool hides = Hides && (!IsGradient || visible.data);
      return [factor, hides, bias = bias(IsGradient ? Strip{} : strip),
              visible = visible(hides ? strip : Strip{})](int64_t at) {
        return Options<C, Hides>{factor, IsGradient ? Vec<C>(0) : bias(at),
                                 hides ? visible(at) : Vec<C>(mask_of<C>(true))};
      };
    };
  } else {
    return constant(NoOptions());
  }
}

// A tile's logits, where they lie or in scratch, and each line's peak. That is never -inf, so
// subtracting it from a line of only -inf gives no NaN.
template <class C, bool Rows>
View<C, Rows> load_logits(const Tile<C, Rows>& tile, const Operand& input, const Load& load,
                          Scratch<C>& scratch, PerLine<C>* peaks);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
