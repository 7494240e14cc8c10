// Every tuning constant of the CPU kernels.
#pragma once

#include <cstdint>

namespace softmax_ext::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

// How many lines of memory a power of two apart can stay in the L1 cache together.
inline constexpr int64_t kCacheWays = 8;

// Strides near a multiple of this use just a few of its sets.
inline constexpr int64_t kCrowdingBytes = 1024;

// ---- Tiles.

// A tile's input and output share a 32 KB L1 cache with its statistics.
inline constexpr int64_t kTileBytes = 12 << 10;

// Strips in registers prefetch in just one pass, so smaller tiles keep memory busier.
inline constexpr int64_t kRegisterTileBytes = 8 << 10;

// These bound a tile's statistics, which live on the stack. A row's are a whole vector at first,
// unless it is in registers. The lines are 512, and a vector's worth that the last tile may add.
inline constexpr int64_t kMaxTileLines = 528;
inline constexpr int64_t kMaxTileRows = 128;

// Rows of fewer vectors leave so many lanes empty that transposing them is cheaper.
inline constexpr int64_t kMinRowVectors = 2;

// With no options, rows are held in registers from one vector on. Log-softmax folds each three
// times, so it needs this many elements too.
inline constexpr int64_t kMinLogRowLength = 16;

// Strips of so few vectors, and rows of so few bytes as well, are held in registers. Each size
// adds to the time of the build.
inline constexpr int64_t kMaxRegisterVectors = 16;
inline constexpr int64_t kMaxRegisterBytes = 512;

// Interleaved elements of another dtype are converted this many vectors at a time, on the stack.
inline constexpr int64_t kConvertedVectors = 128;

// Columns too few for a vector stay columns up to this length, with a small matrix in each lane.
inline constexpr int64_t kMaxMatrixLength = 32;

// Columns are read in runs long enough for the hardware to stream.
inline constexpr int64_t kColumnRunBytes = 1024;

// Packing several blocks of lines together pays once this many fit in a tile. A gradient needs
// more, since without blocks it would use no scratch at all.
inline constexpr int64_t kMinBlocks = 3;
inline constexpr int64_t kMinGradientBlocks = 6;

// Columns up to this length find their targets by comparing vectors, not line by line.
inline constexpr int64_t kMaxComparedClasses = 32;

// Columns that lie in runs shorter than this leave so many lanes empty that a copy is cheaper.
inline constexpr int64_t kMinColumnRun = 16;

// ---- Chunks.

// Longer lines go in chunks, each of which is still in L1 when its peak has been found.
inline constexpr int64_t kChunkBytes = 32 << 10;

// For a gradient, a row's chunk need only stay in L2.
inline constexpr int64_t kGradientChunkBytes = 64 << 10;

// Columns go in chunks of this length, whose tile stays in the L2 cache. It is kSumBlock squared,
// so a sum errs by at most 16 eps.
inline constexpr int64_t kColumnChunkLength = 256;

// The operands of a chunked tile up to this size all stay in the L2 cache, beside the next tile's.
inline constexpr int64_t kCachedTileBytes = 128 << 10;

// Exponentials that cannot wait in the output wait in scratch up to this size.
inline constexpr int64_t kMaxKeptBytes = 1 << 20;

// ---- The pipeline.

// Rows of more than two segments are cut into them, so that all that the stages touch together fits
// the L1 cache. They touch more when terms are kept.
inline constexpr int64_t kSegmentBytes = 16 << 10;
inline constexpr int64_t kKeptSegmentBytes = 4 << 10;

// A few rows of twice this size or more repay sharing among threads, in chunks of it. It is also
// the size of a loss's tile.
inline constexpr int64_t kSharedBytes = 128 << 10;

// Except in log-softmax, a row takes so little work that the pipeline beats registers above this.
inline constexpr int64_t kUnpipelinedBytes = 256;

// A loss only sums its rows, and shorter ones do as well in tiles.
inline constexpr int64_t kMinPipelinedLossVectors = 16;

// Folding its lanes takes longer than a short row does, so stages are then this many rows apart. It
// is a power of two.
inline constexpr int64_t kShortRowLag = 2;

// Prefetching this far ahead covers the latency of memory.
inline constexpr int64_t kPipelineAheadBytes = 4096;

// ---- Copies.

// Both sides of a box stay in the L1 cache.
inline constexpr int64_t kCopiedBytes = 16 << 10;

// A box with a shorter side is a few streams, which the hardware follows by itself.
inline constexpr int64_t kMinFetchedSide = 8;

// ---- Loops.

// Vectors in flight at once, which hides the latency of the exponential's chain.
inline constexpr int64_t kUnroll = 4;

// Rows of up to this many vectors do not repay unrolling. Their sums err by at most 16 eps.
inline constexpr int64_t kShortRowVectors = 32;

// Additions into one accumulator before it joins the total, which bounds the rounding error.
inline constexpr int64_t kSumBlock = 16;

// ---- Threads and memory.

// Fewer elements than this do not repay waking a thread.
inline constexpr int64_t kThreadGrain = 16 << 10;

// Threads that wrote shorter runs side by side would share most of their cache lines.
inline constexpr int64_t kMinThreadRunBytes = 256;

// With more tiles a thread than this, an uneven share costs less than splitting each tile.
inline constexpr int64_t kTilesPerThread = 4;

// Columns up to this size in all are probably in cache, where prefetching them only costs.
inline constexpr int64_t kCachedBytes = 1 << 20;

// A result is streamed if it and its inputs overflow the last cache, and each thread's share its
// own caches too. A run's ends are slow to stream, so runs must have some length.
inline constexpr int64_t kStreamedBytes = 16 << 20;
inline constexpr int64_t kStreamedThreadBytes = 8 << 20;
inline constexpr int64_t kStreamedRunBytes = 16 << 10;

// Scratch up to this size is on the stack, which spares small calls an allocation. Several
// are live at once, and a thread's whole stack may be 128 KB.
inline constexpr int64_t kStackScratchBytes = 3 << 10;

}  // namespace softmax_ext::cpu
