// Every tuning constant of the CPU kernels.
#pragma once

#include <cstdint>

namespace softmax_ext::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

// A tile's input, its output and the prefetched next input share a 32 KB L1 cache.
inline constexpr int64_t kTileBytes = 8 << 10;

// Bounds a tile's statistics, which live on the stack. It also gives columns runs of 1 KB.
inline constexpr int64_t kMaxTileLines = 256;

// Below this many vectors a row, transposing costs less than two reductions across lanes.
inline constexpr int64_t kNarrowRowVectors = 3;

// Longer rows go in chunks, each of which stays in L1 between its maximum and its exponentials.
inline constexpr int64_t kRowChunkBytes = 16 << 10;

// Longer columns go in chunks, so that a tile of kColumnRunBytes a step stays in a 512 KB L2.
inline constexpr int64_t kColumnChunkLength = 1024;

// Strided memory is read in runs of at least this size, which the hardware fetches together.
inline constexpr int64_t kColumnRunBytes = 256;

// Exponentials that cannot wait in the output wait in scratch up to this size, or are redone.
inline constexpr int64_t kMaxKeptBytes = 2 << 20;

// Scratch up to this size is on the stack, which spares small calls an allocation.
inline constexpr int64_t kStackScratchBytes = 40 << 10;

// Fewer elements than this do not repay waking a thread.
inline constexpr int64_t kThreadGrain = 16 << 10;

// With more tiles a thread than this, an uneven share costs less than splitting each tile.
inline constexpr int64_t kTilesPerThread = 4;

// Vectors in flight at once, which hides the latency of the exponential's chain.
inline constexpr int64_t kUnroll = 4;

// Additions into one accumulator before it joins the total, which bounds the rounding error.
inline constexpr int64_t kSumBlock = 16;

}  // namespace softmax_ext::cpu
