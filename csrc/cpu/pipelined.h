// A call on plain rows, sent through the pipeline.
#pragma once

#include <c10/util/accumulate.h>

#include "bands.h"
#include "pipeline.h"
#include "traverse.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Rows up to `shorter` bytes are better taken as bands, if they can be.
template <class C>
bool suits_pipeline(const Shape& shape, int64_t shorter = kMaxBandBytes) {
  const int64_t bytes = shape.length * sizeof(C);
  return shape.inner == 1 && (bytes > shorter || !is_band<C, true>(shape.length)) &&
         bytes <= kMaxPipelinedBytes;
}

// Calls body(run, tile, rows of each input) for tiles that cover the shape. run(stages, ahead...)
// then writes the tile's part of `result`.
template <class C, class... Inputs>
void run_pipelined(const Shape& shape, const Operand& result, const auto& body,
                   const Inputs&... inputs) {
  const bool direct =
      result.step == 1 && ((inputs.step == 1 && inputs.dtype == result.dtype) && ...);
  const Tiling tiling = choose_tiling<C>(
      shape, std::get<0>(std::tie(inputs...)),
      {.buffers = direct ? 0 : int64_t(sizeof...(Inputs)) + 1, .whole_rows = true});
  const int64_t bytes =
      c10::multiply_integers(shape.sizes) * shape.length * c10::elementSize(result.dtype);
  const bool streams = bytes >= kStreamedBytes && bytes >= kStreamedBytes * thread_count() &&
                       result.strides[tiling.line_dim] == shape.length;
  each_tile<C, true>(shape, tiling, [&](const Tile<C, true>& tile, Scratch<C>& scratch) {
    const auto run_on = [&](auto written, bool streams, auto... read) {
      body([&](const auto& stages, auto... ahead) {
        tile.tiling.is_short
            ? pipeline<true>(stages, tile.count, tile.length, written, streams, ahead...)
            : pipeline<false>(stages, tile.count, tile.length, written, streams, ahead...);
      }, tile, read...);
    };
    if (direct) {
      return with_floats(result.data, result.dtype, [&]<class T>(T*) {
        if constexpr (std::is_same_v<T, double> == std::is_same_v<C, double>) {
          const auto rows_of = [&](const Operand& operand) {
            const auto lines = tile.place(operand);
            return RowsOf<C, T>{static_cast<T*>(operand.data) + lines.origin, lines.line_stride};
          };
          run_on(rows_of(result), streams, rows_of(inputs)...);
        }
      });
    }
    const auto rows_of = [](Strands<C, true> rows) { return RowsOf<C, C>{rows.data, rows.pitch}; };
    tile.write_through(result, scratch[sizeof...(Inputs)], [&](Strands<C, true> written) {
      [&]<size_t... I>(std::index_sequence<I...>) {
        run_on(rows_of(written), false, rows_of(tile.read(inputs, scratch[I]))...);
      }(std::index_sequence_for<Inputs...>());
    });
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
