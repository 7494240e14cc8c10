// A tile of short lines, taken as bands.
#pragma once

#include "bands.h"
#include "tile.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class Tile>
class Banded {
  using C = typename Tile::C;
  using Values = Bands<C, Tile::kRows>;

 public:
  static bool suits(const Tile& tile) { return is_band<C, Tile::kRows>(tile.length); }

  explicit Banded(const Tile& tile) : tile_(tile) {}

  Values in(C* buffer) const { return {tile_.in(buffer)}; }

  // The operand's values, where they lie or in `buffer`.
  Values read(const Operand& operand, C* buffer) const {
    if constexpr (!Tile::kRows) {
      if (lies_end_to_end(operand)) return end_to_end(tile_.own(operand).data);
    }
    return {tile_.read(operand, buffer)};
  }

  // Stores Formula()(folds, a band of each input), which is a band or one statistic.
  template <class Formula>
  void map(Values result, const auto&... inputs) const {
    map_bands<Formula, kMost>(tile_.strands(), tile_.length, result, kNoLookaheads<C>, inputs...);
  }

  // The same into an operand, with an array of lookaheads. `buffer` may be one of the inputs.
  template <class Formula>
  void write(const Operand& operand, C* buffer, const auto& ahead, const auto&... inputs) const {
    const auto into = [&](Values result) {
      map_bands<Formula, kMost>(tile_.strands(), tile_.length, result, ahead, inputs...);
    };
    if constexpr (!Tile::kRows) {
      if (lies_end_to_end(operand)) return into(end_to_end(tile_.own(operand).data));
    }
    tile_.write_through(operand, buffer, [&](auto values) { into({values}); });
  }

 private:
  static constexpr size_t kMost = kLargestBand<C, Tile::kRows>;
  bool lies_end_to_end(const Operand& operand) const {
    return operand.dtype == c10::CppTypeToScalarType<C>::value && tile_.blocks == 1 &&
           tile_.count % kLanes<C> == 0 && operand.step == 1 &&
           tile_.place(operand).line_stride == tile_.length;
  }

  const Tile& tile_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
