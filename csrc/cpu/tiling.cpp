#include "tiling.h"

#include "threads.h"
#include "tuning.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

Tiling choose_tiling(const Shape& shape, const Operand& source, int64_t lanes,
                     int64_t element_bytes) {
  const auto& [sizes, length, inner] = shape;
  const int64_t last = std::ssize(sizes) - 1;
  const bool fills_lanes = inner >= 2 * lanes || inner == lanes;
  const bool rows = length >= kNarrowRowVectors * lanes && (inner == 1 || !fills_lanes);

  Tiling tiling{.rows = rows, .line_dim = last};
  if (rows && inner == 1 && source.step > 1) {
    // Transposed rows: take lines that are neighbours in the source.
    const auto unit = std::ranges::find(source.strides, 1);
    if (unit != source.strides.end()) tiling.line_dim = unit - source.strides.begin();
  } else if (!rows && sizes[last] < lanes) {
    tiling.line_dim = std::ranges::max_element(sizes) - sizes.begin();
  }
  tiling.block_dim = tiling.line_dim == last ? last - 1 : -1;
  tiling.chunks = Split(length, rows ? kRowChunkBytes / element_bytes : kColumnChunkLength,
                        rows ? kUnroll * lanes : 1);

  const int64_t count = sizes[tiling.line_dim];
  int64_t others = 1;
  for (int64_t dim = 0; dim <= last; ++dim) others *= dim == tiling.line_dim ? 1 : sizes[dim];

  const int64_t cache_line = kCacheLineBytes / element_bytes;
  const bool strided = inner != 1 || source.step > 1;
  const int64_t granule = !rows ? cache_line : strided ? cache_line / 4 : 1;
  int64_t most = kTileBytes / element_bytes / length;
  if (strided) {
    most = std::max(most, rows ? cache_line : kColumnRunBytes / element_bytes);
    // Narrower tiles are slower, but less so than idle threads.
    if (const int64_t threads = thread_count(); others < threads && tiling.chunks.parts() == 1) {
      most = std::min(most, ceil_div(count, ceil_div(threads, others)));
    }
  }
  most = std::clamp(most / granule * granule, granule, kMaxTileLines - granule);
  tiling.lines = Split(count, most, granule);

  tiling.tiles = others * tiling.lines.parts();
  // Rows that are read where they lie need one stride between all the lines of a tile.
  if (tiling.block_dim >= 0 && (!rows || inner != 1)) {
    const int64_t slots = rows ? count : ceil_div(count, lanes) * lanes;
    const int64_t fitting = std::min(kTileBytes / element_bytes / length, most) / slots;
    tiling.blocks = Split(sizes[tiling.block_dim], std::max<int64_t>(fitting, 1), 1);
    tiling.tiles = tiling.tiles / sizes[tiling.block_dim] * tiling.blocks.parts();
  } else {
    tiling.block_dim = -1;
  }
  return tiling;
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
