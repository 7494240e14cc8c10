// The load step: scale, mask and causal, applied to a tile.
#pragma once

#include <optional>

#include "tile.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Which entries of a tile are hidden by a boolean mask or by causality.
template <class Tile>
class Visibility {
 public:
  using C = typename Tile::C;

  Visibility(const Tile& tile, const Masking& masking)
      : tile_(tile), masking_(masking), reach_(tile.length) {
    if (!masking.query) return;
    const auto queries = tile.place(*masking.query);
    // Cutting at a whole number of steps leaves the order of additions as it is.
    const int64_t granule = tile.tiling.is_short ? Tile::Sweep::kSpan : Tile::Sweep::kStep;
    const int64_t seen = queries(tile.blocks - 1, tile.count - 1) + 1 - tile.begin;
    const int64_t rounded = ceil_div(std::max<int64_t>(seen, 1), granule) * granule;
    if (rounded + Tile::Sweep::kSpan <= tile.length) reach_ = rounded;
  }

  // The leading elements, which hold all that any line sees, and the others, which may be none.
  Tile near() const { return tile_.elements(0, reach_); }
  Tile far() const { return tile_.elements(reach_, tile_.length - reach_); }

  // Calls body(hide), where hide(strand)(at, value, fill) fills the hidden lanes of near().
  template <class Body>
  SOFTMAX_EXT_INLINE void apply(C* buffer, const Body& body) const {
    const Tile tile = near();
    const bool masked = masking_.has_boolean_mask();
    if (!masking_.hides()) {
      return body([](Strand) { return [](int64_t, Vec<C> value, Vec<C>) { return value; }; });
    }
    auto keep = tile.in(buffer);
    if (masked) keep = tile.read(*masking_.mask, buffer, /*shared=*/!masking_.query);
    if (masking_.query) add_causal(tile, keep, masked);
    body([keep](Strand strand) {
      return [mask = keep(strand)](int64_t at, Vec<C> value, Vec<C> fill)
                 SOFTMAX_EXT_INLINE { return select(mask(at), value, fill); };
    });
  }

 private:
  void add_causal(const Tile& tile, typename Tile::Values keep, bool masked) const {
    const auto queries = tile.place(*masking_.query);
    PerLine<C> last_seen;
    tile.each_slot([&](int64_t slot, int64_t block, int64_t line) {
      last_seen[slot] = std::clamp<int64_t>(queries(block, line) - tile.begin, -1, tile.length);
    });

    const auto visible = [keep, masked, last_seen = +last_seen](Strand strand) SOFTMAX_EXT_INLINE {
      return [masked, mask = keep(strand),
              last = statistic_of<Tile::kRows>(last_seen, strand)](int64_t at) SOFTMAX_EXT_INLINE {
        const Vec<C> seen = Tile::Sweep::position(at) <= last;
        return masked ? seen & mask(at) : seen;
      };
    };
    tile.sweep().map(visible, keep);
  }

  const Tile& tile_;
  const Masking& masking_;
  int64_t reach_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
