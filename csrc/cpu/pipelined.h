// A call on plain rows, sent through the pipeline.
#pragma once

#include "bands.h"
#include "pipeline.h"
#include "traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Rows of up to `banded_bytes` are left to bands, where there are bands of their size.
template <class C>
bool suits_pipeline(const Shape& shape, int64_t banded_bytes = kMaxBandBytes) {
  const int64_t bytes = shape.length * sizeof(C);
  const bool is_banded = bytes <= banded_bytes && is_band<C, true>(shape.length);
  return shape.inner == 1 && !is_banded && bytes <= kMaxPipelinedBytes;
}

// Whether the operands all have one dtype, and rows with no gaps.
bool are_alike(const Operand& first, const auto&... others) {
  return first.step == 1 && ((others.step == 1 && others.dtype == first.dtype) && ...);
}

// A tile's rows in such an operand.
template <class T, class C>
RowsOf<C, T> rows_in(const Tile<C, true>& tile, const Operand& operand) {
  const auto lines = tile.place(operand);
  return {static_cast<T*>(operand.data) + lines.origin + tile.begin, lines.line_stride};
}

// Calls body(pipeline, the rows of each input) for tiles that cover the shape. Rows that all have
// one dtype and no gaps are used where they lie, and others are staged.
template <class C, class... Inputs>
void each_pipeline(const Shape& shape, const Operand& result, const auto& body,
                   const Inputs&... inputs) {
  constexpr int64_t arity = sizeof...(Inputs);
  const std::array<const Operand*, arity> operands{&inputs...};
  const bool direct =
      (!kIsEmulated || c10::elementSize(result.dtype) == sizeof(C)) && are_alike(result, inputs...);
  const Tiling tiling =
      choose_tiling<C>(shape, *operands[0],
                       {.buffers = direct ? 0 : arity + 1, .result = &result, .whole_rows = true});

  const auto in_place = [&](const Tile<C, true>& tile) {
    with_floats(result.data, result.dtype, [&]<class T>(T*) {
      if constexpr (std::is_same_v<T, C> || (sizeof(T) == 2 && sizeof(C) == 4 && !kIsEmulated)) {
        body(Pipeline<C, T>{tile.count, tile.length, rows_in<T>(tile, result), tiling.streams},
             rows_in<T>(tile, inputs)...);
      }
    });
  };
  const auto staged = [&](const Tile<C, true>& tile, Scratch<C>& scratch) {
    const auto rows_of = [](Strands<C, true> rows) { return RowsOf<C, C>{rows.data, rows.pitch}; };
    const auto read =
        tabulate<arity>([&](size_t i) { return rows_of(tile.read(*operands[i], scratch[i])); });
    tile.write_through(result, scratch[arity], [&](Strands<C, true> written) {
      const Pipeline<C, C> pipeline{tile.count, tile.length, rows_of(written), /*streams=*/false};
      std::apply([&](auto... rows) { body(pipeline, rows...); }, read);
    });
  };
  each_tile<C, true>(shape, tiling, [&](const Tile<C, true>& tile, Scratch<C>& scratch) {
    direct ? in_place(tile) : staged(tile, scratch);
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
