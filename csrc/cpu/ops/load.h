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
  PerLine<C> last_seen;
  tile.each_slot([&, queries = tile.place(*load.query)](int64_t slot, int64_t block, int64_t line) {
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

// f(at, otherwise) for a strip of a view that may have no data.
template <class C, bool Rows, class T>
auto or_else(View<C, Rows, T> view, Strip strip) {
  return [first = view.data ? view.address(strip, 0) : nullptr, step = view.pitch](int64_t at,
                                                                                   C otherwise) {
    return first ? load<C>(first + (Rows ? at : at * step)) : Vec<C>(otherwise);
  };
}

// The source of a tile's Options, or of NoOptions. Only with `MayHide` may the load hide entries.
template <bool HasOptions, bool MayHide, class T, class C, bool Rows>
auto read_options(const Tile<C, Rows>& tile, const Load& load, Scratch<C>& scratch) {
  if constexpr (HasOptions) {
    const auto& [scale, scales, mask, query, safe] = load;
    View<C, Rows> line_scales, visible;
    View<C, Rows, T> bias;
    // Rows read their scales where they lie, since a pipeline's are too many for a buffer.
    if (scales && Rows && tile.blocks == 1)
      line_scales = tile.own(*scales);
    else if (scales)
      line_scales = {tile.read_lines(*scales, scratch[kScales]), 1};
    if (mask && !load.has_boolean_mask())
      bias = tile.template read<T>(*mask, scratch[kBias], /*shared=*/true);
    if (MayHide && load.hides()) visible = read_visible(tile, load, scratch[kMask]);

    return [=, number = C(scale)](Strip strip) {
      const C* own = line_scales.data ? line_scales.address({strip.number}, 0) : nullptr;
      return [factor = !own   ? Vec<C>(number)
                       : Rows ? Vec<C>(*own)
                              : Vec<C>::loadu(own),
              bias = or_else(bias, strip), visible = or_else(visible, strip)](int64_t at) {
        return Options<C, MayHide>{factor, bias(at, -0.0), visible(at, mask_of<C>(true))};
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
