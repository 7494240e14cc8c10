#include "tiling.h"

#include <c10/util/accumulate.h>

#include "bands.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// Whichever orientation fills the lanes.
bool prefers_rows(const Shape& shape, Work work, int64_t lanes) {
  const auto& [sizes, length, inner] = shape;
  if (work.segment_bytes > 0) return true;
  if (inner == 1)
    return length == lanes || length >= (work.only_bands ? 1 : kMinRowVectors) * lanes;
  return inner < lanes && length > kMaxMatrixLength;
}

// Whether rows that need no staging go in chunks: they are long, and there are too few to give each
// thread an even share of several, or their tiles have statistics and so hold just one.
bool is_shared(const Shape& shape, Work work, int64_t element_bytes) {
  if (shape.length * element_bytes < 2 * kSharedBytes) return false;
  const int64_t rows = c10::multiply_integers(shape.sizes);
  return work.has_statistics || rows <= thread_count() || !share_evenly(rows);
}

Split choose_chunks(const Shape& shape, bool rows, Work work, int64_t lanes,
                    int64_t element_bytes) {
  const int64_t length = shape.length;
  if (!rows) return Split(length, kColumnChunkLength, 1);
  if (work.buffers == 0 && !is_shared(shape, work, element_bytes)) return Split(length, length, 1);
  const int64_t bytes = work.buffers == 0 ? kSharedBytes
                        : work.is_light   ? kLightChunkBytes
                                          : kChunkBytes;
  return Split(length, bytes / element_bytes,
               std::max(work.segment_bytes / element_bytes, kUnroll * lanes));
}

// Whether to write a result around the cache: it is large, unstaged, and written in long runs.
bool should_stream(const Shape& shape, const Tiling& tiling, Work work, c10::ScalarType compute) {
  const Operand* result = work.result;
  if (!kCanStream || !result || result->step != 1) return false;
  if (work.buffers > 0 && (result->dtype != compute || work.has_statistics)) return false;
  const bool end_to_end = result->strides[tiling.line_dim] == tiling.chunks.size(0);
  const int64_t run = tiling.chunks.size(0) * (end_to_end ? tiling.lines.size(0) : 1);
  const int64_t element_bytes = c10::elementSize(result->dtype);
  const int64_t bytes =
      c10::multiply_integers(shape.sizes) * shape.length * element_bytes * (1 + work.inputs);
  return run * element_bytes >= kStreamedRunBytes && bytes >= kStreamedBytes &&
         bytes >= kStreamedThreadBytes * thread_count();
}

int64_t choose_line_dim(const Shape& shape, const Operand& source, bool rows, int64_t lanes) {
  const Dims& sizes = shape.sizes;
  if (rows && shape.inner == 1 && source.step > 1) {
    // Transposed rows: take lines that are neighbours in the source.
    const auto unit = std::find(source.strides.begin(), source.strides.end(), 1);
    if (unit != source.strides.end()) return unit - source.strides.begin();
  } else if (!rows && sizes.back() < lanes) {
    return std::max_element(sizes.begin(), sizes.end()) - sizes.begin();
  }
  return sizes.size() - 1;
}

// The next three cut the lines into tiles, where the line dim is repeated `others` times.

// With nothing to stage, a tile is all of a thread's share.
template <class C>
void cut_unstaged(Tiling& tiling, const Shape& shape, Work work, int64_t others) {
  const int64_t count = shape.sizes[tiling.line_dim], length = shape.length;
  int64_t most = 1;
  if (work.has_statistics) {
    most = std::clamp<int64_t>(kSharedBytes / sizeof(C) / length, 1, kMaxTileRows);
  } else if (tiling.chunks.parts() == 1) {
    const int64_t shares = thread_count() * (others > 1 ? kTilesPerThread : 1);
    most = std::max(ceil_div(others * count, shares), kThreadGrain / length);
  }
  tiling.lines = Split(count, most, 1);
}

// Too few columns for a vector: each lane takes a small matrix, and each block one of its columns.
template <class C>
void cut_matrices(Tiling& tiling, const Shape& shape) {
  constexpr int64_t lanes = kLanes<C>, element_bytes = sizeof(C);
  static_assert(2 * lanes * lanes <= kMaxTileLines);
  const int64_t columns = shape.sizes.back();
  const int64_t fitting =
      std::min(kTileBytes / element_bytes / shape.length, kMaxTileLines - 2 * lanes * columns) /
      columns;
  tiling.lines = Split(shape.sizes[tiling.line_dim], std::max(fitting & -lanes, lanes), lanes);
  tiling.block_dim = shape.sizes.size() - 1;
  tiling.blocks = Split(columns, columns, 1);
}

// As many lines as fit in the L1 cache, but enough that strided memory is read in good runs.
template <class C>
void cut_for_cache(Tiling& tiling, const Shape& shape, const Operand& source, Work work,
                   int64_t others) {
  constexpr int64_t lanes = kLanes<C>, element_bytes = sizeof(C);
  const auto& [sizes, length, inner] = shape;
  const int64_t last = sizes.size() - 1, count = sizes[tiling.line_dim];
  const bool rows = tiling.rows, strided = inner > 1 || source.step > 1;
  const int64_t cache_line = kCacheLineBytes / element_bytes;
  const int64_t granule = !rows ? cache_line : strided ? kUnroll : 1;
  const int64_t limit = (rows && !work.only_bands ? kMaxTileRows : kMaxTileLines) - granule;
  const int64_t bytes = work.only_bands && inner == 1 ? kBandTileBytes : kTileBytes;
  const int64_t fitting = std::min(bytes / element_bytes / length, limit);
  int64_t most = fitting;
  if (strided) {
    const int64_t run = (work.is_light ? kLightColumnRunBytes : kColumnRunBytes) / element_bytes;
    // Transposed rows share cache lines. Rows with gaps do not, so long ones need no company.
    const bool is_alone = inner == 1 && source.strides[tiling.line_dim] != 1 && !tiling.is_short;
    const int64_t sharing = is_alone ? 1 : cache_line;
    most = std::max(most, rows || inner == 1 ? std::max(inner + granule - 1, sharing) : run);
    // Narrower tiles are slower, but less so than idle threads.
    if (const int64_t threads = thread_count(); others < threads && tiling.chunks.parts() == 1) {
      const int64_t fewest = inner > 1 ? kMinThreadRunBytes / element_bytes : 1;
      most = std::min(most, std::max(ceil_div(count, ceil_div(threads, others)), fewest));
    }
  }
  tiling.lines = Split(count, std::clamp(most / granule * granule, granule, limit), granule);

  // Blocks are always staged, which pays only where a tile would otherwise be very small. It never
  // pays for rows that lie in order.
  const int64_t blocks = fitting / (rows ? count : ceil_div(count, lanes) * lanes);
  const int64_t fewest = work.is_light ? kMinLightBlocks : kMinBlocks;
  if (tiling.line_dim == last && last > 0 && blocks >= fewest && (!rows || inner > 1)) {
    tiling.block_dim = last - 1;
    tiling.blocks = Split(sizes[last - 1], blocks, 1);
  }
}

}  // namespace

template <class C>
Tiling choose_tiling(const Shape& shape, const Operand& source, Work work) {
  constexpr int64_t lanes = kLanes<C>, element_bytes = sizeof(C);
  const auto& [sizes, length, inner] = shape;
  work.only_bands &= is_band<C, true>(length);
  const bool rows = prefers_rows(shape, work, lanes);
  Tiling tiling{.rows = rows,
                .is_short = rows && length <= kShortRowVectors * lanes,
                .line_dim = choose_line_dim(shape, source, rows, lanes),
                .block_dim = -1,
                .chunks = choose_chunks(shape, rows, work, lanes, element_bytes),
                .buffers = work.buffers,
                .segment_bytes = work.segment_bytes};
  const int64_t last = sizes.size() - 1, count = sizes[tiling.line_dim];
  int64_t others = 1;
  for (int64_t dim = 0; dim <= last; ++dim) others *= dim == tiling.line_dim ? 1 : sizes[dim];

  // A small call is one tile, and is spared the divisions below.
  if (others == 1 && count <= kMaxTileRows && count * length * element_bytes <= kTileBytes) {
    tiling.lines = Split(count, count, 1);
    return tiling;
  }

  if (work.buffers == 0) {
    cut_unstaged<C>(tiling, shape, work, others);
  } else if (!rows && tiling.line_dim == last - 1 && sizes[last] < lanes &&
             length <= kMaxMatrixLength) {
    cut_matrices<C>(tiling, shape);
  } else {
    cut_for_cache<C>(tiling, shape, source, work, others);
  }
  tiling.tiles = others / tiling.blocks.total() * tiling.blocks.parts() * tiling.lines.parts();
  tiling.streams = should_stream(shape, tiling, work, c10::CppTypeToScalarType<C>::value);
  return tiling;
}

template Tiling choose_tiling<float>(const Shape&, const Operand&, Work);
template Tiling choose_tiling<double>(const Shape&, const Operand&, Work);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
