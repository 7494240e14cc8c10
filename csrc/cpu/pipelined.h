// A call on plain rows, sent through the pipeline.
#pragma once

#include "bands.h"
#include "traverse.h"
#include "workspace.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Rows of up to `banded_bytes` are left to bands, where there are bands of their size.
template <class C>
bool suits_pipeline(const Shape& shape, int64_t banded_bytes = kMaxBandBytes) {
  const int64_t bytes = shape.length * sizeof(C);
  return shape.inner == 1 && !(bytes <= banded_bytes && is_band<C, true>(shape.length));
}

// Attention's rows, with a scale or a float mask and nothing hidden, have stages of their own.
template <class C>
bool suits_biased_pipeline(const Shape& shape, const Masking& masking) {
  return !masking.is_plain() && !masking.hides() && suits_pipeline<C>(shape, kUnpipelinedBytes);
}

template <class C>
inline constexpr bool kReadsHalves = sizeof(C) == 4 && !kIsEmulated;

// Whether the pipeline can use the operands where they lie: they have one dtype, and no gaps.
template <class C>
bool need_no_staging(const Operand& first, const auto&... others) {
  const size_t bytes = c10::elementSize(first.dtype);
  return (bytes == sizeof(C) || (bytes == 2 && kReadsHalves<C>)) && first.step == 1 &&
         ((others.step == 1 && others.dtype == first.dtype) && ...);
}

inline bool is_broadcast(const Shape& shape, const Operand& operand) {
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) {
    if (shape.sizes[dim] > 1 && operand.strides[dim] == 0) return true;
  }
  return false;
}

// Calls body<T>() with the type in which the pipeline meets an operand.
template <class C>
void with_row_type(const Tiling& tiling, const Operand& operand, const auto& body) {
  if constexpr (kReadsHalves<C>) {
    const auto dtype = tiling.buffers == 0 ? operand.dtype : c10::kFloat;
    if (dtype == c10::kBFloat16) return body.template operator()<c10::BFloat16>();
    if (dtype == c10::kHalf) return body.template operator()<c10::Half>();
  }
  body.template operator()<C>();
}

template <class T, class C>
RowsOf<C, T> rows_in(const Tile<C, true>& tile, const Operand& operand) {
  const auto lines = tile.place(operand);
  return {static_cast<T*>(operand.data) + lines.origin + tile.begin, lines.line_stride};
}

// A tile's rows, where they lie or in a buffer.
template <class T, class C>
RowsOf<C, T> read_rows(const Tile<C, true>& tile, const Operand& operand, C* buffer) {
  if constexpr (std::is_same_v<C, T>) {
    const auto rows = tile.read(operand, buffer, /*shared=*/true);
    return {rows.data, rows.pitch};
  } else {
    return rows_in<T>(tile, operand);
  }
}

// Calls body(pipeline, the rows of each input) until the result is written. Whole rows take one
// call. Rows in chunks take one to sum each chunk, and then one to write it.
template <class C, class... Inputs>
void each_pipeline(const Shape& shape, const Operand& result, Merge<C> merge, bool keeps_terms,
                   const auto& body, const Inputs&... inputs) {
  using Rows = Tile<C, true>;
  constexpr int64_t arity = sizeof...(Inputs);
  const std::array<const Operand*, arity> operands{&inputs...};
  const int64_t buffers = need_no_staging<C>(result, inputs...) ? 0 : arity + 1;
  const Tiling tiling =
      choose_tiling<C>(shape, *operands[0],
                       {.buffers = buffers,
                        .segment_bytes = keeps_terms ? kKeptSegmentBytes : kSegmentBytes,
                        .result = &result,
                        .inputs = (!is_broadcast(shape, inputs) + ...)});

  each_tile<C, true>(shape, tiling, [&](const Rows& tile, Scratch<C>& scratch) {
    const bool is_whole = !tile.is_chunked();
    Workspace<C> workspace(tile, /*overlaps=*/is_whole, keeps_terms ? &result : nullptr);
    const auto send = [&](int passes, const Rows& chunk, Scratch<C>& scratch) {
      with_row_type<C>(tiling, result, [&]<class T>() {
        Pipeline<C, T> pipeline = workspace.template pipeline<T>(passes, chunk);
        const bool is_direct = buffers == 0 || chunk.in_place(result);
        pipeline.result = is_direct ? rows_in<T>(chunk, result)
                                    : RowsOf<C, T>{reinterpret_cast<T*>(scratch[arity])};
        pipeline.streams = tiling.streams;
        pipeline.merge = merge;
        const bool reads = passes != kWrites || !pipeline.kept;
        const auto rows = tabulate<arity>([&](size_t i) {
          return reads ? read_rows<T>(chunk, *operands[i], scratch[i]) : pipeline.result;
        });
        const auto run = [&] { std::apply([&](auto... each) { body(pipeline, each...); }, rows); };
        if (is_direct || passes == kSums) return run();
        if constexpr (std::is_same_v<C, T>) {
          chunk.write_through(result, scratch[arity], [&](Strands<C, true> written) {
            pipeline.result = {written.data, written.pitch};
            run();
          });
        }
      });
    };
    if (is_whole) return send(kSums | kWrites, tile, scratch);
    each_chunk(tile, scratch, buffers,
               [&](const Rows& chunk, Scratch<C>& scratch) { send(kSums, chunk, scratch); });
    workspace.merge_rows(merge);
    each_chunk(tile, scratch, buffers,
               [&](const Rows& chunk, Scratch<C>& scratch) { send(kWrites, chunk, scratch); },
               /*backwards=*/true);
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
