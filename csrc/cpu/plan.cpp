#include "cpu/plan.h"

#include <c10/util/accumulate.h>

namespace softmax_ext::cpu {
namespace {

thread_local Plan latest;

enum class Kind { kSoftmax, kGradient, kLoss };

// What a plan depends on.
struct Problem {
  Kind kind;
  const Shape& shape;
  const Load& load;
  InstructionSet instructions;
  c10::ScalarType compute;
  const Operand& source;
  const Operand *second_source, *result;  // Or null.
  bool log = false;
  bool is_spread = false;  // See Loss.

  // A gradient has too little arithmetic to hide a wait for memory.
  bool is_gradient = kind == Kind::kGradient, is_loss = kind == Kind::kLoss;
  // Only a softmax with no options, or its gradient, is compiled for all of them.
  bool has_every_schedule = !is_loss && !load.has_options() && !instructions.is_emulated;
  int64_t element_bytes = c10::elementSize(compute);
  int64_t lanes = instructions.vector_bytes / element_bytes;
  int64_t lines = c10::multiply_integers(shape.sizes);
  int64_t line_bytes = shape.length * element_bytes;

  int64_t bytes_of(const Operand& operand) const {
    return lines * shape.length * c10::elementSize(operand.dtype);
  }
  bool keeps_exponentials() const { return kind == Kind::kSoftmax && !log; }
  bool fits_registers(bool rows) const {
    return shape.length <= instructions.register_vectors(rows, element_bytes) * (rows ? lanes : 1);
  }
};

// ---- The schedule.

bool suits_pipeline(const Problem& problem) {
  const auto& [sizes, length, inner] = problem.shape;
  if (inner > 1 || problem.instructions.is_emulated) return false;
  if (problem.is_loss) {
    return !problem.is_spread && length > kMinPipelinedLossVectors * problem.lanes;
  }
  const bool is_long = !problem.fits_registers(true) || problem.line_bytes > kUnpipelinedBytes;
  if (!problem.load.has_options())
    return problem.log && !problem.is_gradient ? !problem.fits_registers(true) : is_long;
  // Attention's rows. They are never in chunks, so their exponentials can always be kept.
  return is_long && !problem.log && !problem.load.hides() &&
         (problem.is_gradient || problem.line_bytes <= kChunkBytes);
}

void choose_schedule(Plan& plan, const Problem& problem) {
  const auto& [sizes, length, inner] = problem.shape;
  const int64_t lanes = problem.lanes;
  // Packing wide columns of 16 bits would cost more than their gradient does. Small matrices are
  // packed in any case, in blocks.
  const bool is_wide =
      inner >= lanes && kMinGradientBlocks * inner * problem.line_bytes > kTileBytes;
  const bool may_use_registers =
      problem.has_every_schedule &&
      !(problem.is_gradient && is_wide && problem.source.dtype != problem.compute);
  const bool is_pipelined = suits_pipeline(problem);
  // Whichever orientation fills the lanes.
  if (inner > 1) {
    plan.rows = inner < lanes && length > kMaxMatrixLength;
  } else if (may_use_registers &&
             (!problem.log || problem.is_gradient || length >= kMinLogRowLength)) {
    plan.rows = length >= lanes;
  } else {
    plan.rows = length == lanes || length >= kMinRowVectors * lanes;
  }
  plan.is_short = plan.rows && length <= kShortRowVectors * lanes;
  plan.schedule = is_pipelined                                             ? Schedule::kPipelined
                  : may_use_registers && problem.fits_registers(plan.rows) ? Schedule::kInRegisters
                                                                           : Schedule::kInTiles;
}

int64_t choose_line_dim(const Plan& plan, const Problem& problem) {
  const Dims &sizes = problem.shape.sizes, &strides = problem.source.strides;
  if (plan.rows && problem.shape.inner == 1 && problem.source.step > 1) {
    // Transposed rows: take lines that are neighbours in the source.
    const auto unit = std::ranges::find(strides, 1);
    if (unit != strides.end()) return unit - strides.begin();
  } else if (!plan.rows && sizes.back() < problem.lanes) {
    return std::ranges::max_element(sizes) - sizes.begin();
  }
  return sizes.size() - 1;
}

// Whether the loops can use all the operands where they lie: they have one dtype, and no gaps.
bool needs_no_packing(const Plan& plan, const Problem& problem) {
  const Operand& source = problem.source;
  const auto is_usable = [&](const Operand* operand) {
    return !operand || (operand->dtype == source.dtype &&
                        (plan.rows ? operand->step : operand->strides[plan.line_dim]) == 1);
  };
  if (!is_usable(&source) || !is_usable(problem.second_source) || !is_usable(problem.result))
    return false;
  if (plan.schedule == Schedule::kPipelined)
    return (source.dtype == c10::kDouble) == plan.is_double;
  // Other loops are compiled for 16 bits only where that pays.
  return plan.schedule == Schedule::kInTiles && !plan.rows && !plan.is_double &&
         problem.has_every_schedule && problem.shape.sizes[plan.line_dim] >= problem.lanes;
}

// ---- Chunks.

// Whether so many whole tiles keep all the threads busy to the end, or nearly.
bool share_evenly(int64_t tiles) {
  return tiles % thread_count() == 0 || tiles > kTilesPerThread * thread_count();
}

Split choose_segments(const Problem& problem) {
  const int64_t bytes = problem.keeps_exponentials() ? kKeptSegmentBytes : kSegmentBytes;
  // Chunks begin on segments, so a row that is one segment must be one chunk too.
  static_assert(kChunkBytes == 2 * kSegmentBytes && kKeptSegmentBytes <= kSegmentBytes);
  if (problem.line_bytes <= 2 * bytes) return Split(problem.shape.length);
  return Split::exactly(problem.shape.length, bytes / problem.element_bytes, problem.lanes);
}

Split choose_chunks(const Plan& plan, const Problem& problem) {
  const int64_t length = problem.shape.length;
  if (!plan.rows) return Split(length, kColumnChunkLength);
  const bool is_pipelined = plan.schedule == Schedule::kPipelined;
  int64_t bytes = problem.is_gradient && !is_pipelined ? kGradientChunkBytes : kChunkBytes;
  if (!plan.may_pack) {
    // Only to share out long rows: too few for each thread to have several, or a loss's, whose
    // tiles hold just one.
    if (problem.line_bytes < 2 * kSharedBytes) return Split(length);
    if (!problem.is_loss && problem.lines > thread_count() && share_evenly(problem.lines))
      return Split(length);
    bytes = kSharedBytes;
  }
  return Split(length, bytes / problem.element_bytes,
               is_pipelined ? plan.segments.size(0) : kUnroll * problem.lanes);
}

// ---- Tiles. These cut the line dim, which has `count` lines and is repeated `others` times.

// With nothing to pack, a pipeline's tile is all of a thread's share.
void cut_for_threads(Plan& plan, const Problem& problem, int64_t count, int64_t others) {
  int64_t most = 1;
  if (problem.is_loss) {
    most = std::clamp<int64_t>(kSharedBytes / problem.line_bytes, 1, kMaxTileRows);
  } else if (plan.chunks.parts() == 1) {
    const int64_t shares = thread_count() * (others > 1 ? kTilesPerThread : 1);
    most = std::max(ceil_div(others * count, shares), kThreadGrain / problem.shape.length);
  }
  plan.lines = Split(count, most);
}

// Too few columns for a vector: each lane takes a small matrix, and each block one of its columns.
void cut_matrices(Plan& plan, const Problem& problem, int64_t count) {
  const int64_t lanes = problem.lanes, columns = problem.shape.sizes.back();
  const int64_t fitting =
      std::min(kTileBytes / problem.line_bytes, kMaxTileLines - 2 * lanes * columns) / columns;
  plan.lines = Split(count, std::max(fitting & -lanes, lanes), lanes);
  plan.block_dim = plan.line_dim + 1;
  plan.blocks = Split(columns);
}

// As many lines as fit in the L1 cache, but enough that strided memory is read in good runs.
void cut_for_cache(Plan& plan, const Problem& problem, int64_t count, int64_t others) {
  const auto& [sizes, length, inner] = problem.shape;
  const int64_t last = sizes.size() - 1, element_bytes = problem.element_bytes;
  const bool rows = plan.rows, strided = inner > 1 || problem.source.step > 1;
  const bool in_registers = plan.schedule == Schedule::kInRegisters;
  const int64_t cache_line = kCacheLineBytes / element_bytes;
  const int64_t granule =
      !rows ? (plan.may_pack ? cache_line
                             : kCacheLineBytes / int64_t(c10::elementSize(problem.source.dtype)))
      : strided ? kUnroll
                : 1;
  const int64_t limit = (rows && !in_registers ? kMaxTileRows : kMaxTileLines) - granule;
  const int64_t bytes = in_registers && inner == 1 ? kRegisterTileBytes : kTileBytes;
  const int64_t fitting = std::min(bytes / problem.line_bytes, limit);
  int64_t most = fitting;
  if (strided) {
    const int64_t run = kColumnRunBytes / element_bytes;
    // Transposed rows share cache lines. Rows with gaps do not, so long ones need no company.
    const bool is_alone =
        inner == 1 && problem.source.strides[plan.line_dim] != 1 && !plan.is_short;
    const int64_t sharing = is_alone ? 1 : cache_line;
    most = std::max(most, rows || inner == 1 ? std::max(inner + granule - 1, sharing) : run);
    // Narrower tiles are slower, but less so than idle threads.
    if (const int64_t threads = thread_count(); others < threads && plan.chunks.parts() == 1) {
      const int64_t fewest = inner > 1 ? kMinThreadRunBytes / element_bytes : 1;
      most = std::min(most, std::max(ceil_div(count, ceil_div(threads, others)), fewest));
    }
  }
  plan.lines = Split(count, std::clamp(most / granule * granule, granule, limit), granule);

  // Blocks are always packed, which pays only where a tile would otherwise be very small. It never
  // pays for rows that lie in order.
  const int64_t blocks = fitting / (rows ? count : ceil_div(count, problem.lanes) * problem.lanes);
  const int64_t fewest = problem.is_gradient ? kMinGradientBlocks : kMinBlocks;
  if (plan.line_dim == last && last > 0 && blocks >= fewest && (!rows || inner > 1)) {
    plan.block_dim = last - 1;
    plan.blocks = Split(sizes[last - 1], blocks);
  }
}

void choose_tiles(Plan& plan, const Problem& problem) {
  const Dims& sizes = problem.shape.sizes;
  const int64_t last = sizes.size() - 1, count = sizes[plan.line_dim];
  const int64_t others = problem.lines / count;
  if (others == 1 && count <= kMaxTileRows && count * problem.line_bytes <= kTileBytes) {
    plan.lines = Split(count);  // A small call is one tile, and is spared the divisions.
    return;
  }
  if (plan.schedule == Schedule::kPipelined && !plan.may_pack) {
    cut_for_threads(plan, problem, count, others);
  } else if (!plan.rows && plan.line_dim == last - 1 && sizes[last] < problem.lanes &&
             problem.shape.length <= kMaxMatrixLength) {
    cut_matrices(plan, problem, count);
  } else {
    cut_for_cache(plan, problem, count, others);
  }
  plan.tiles = others / plan.blocks.total() * plan.blocks.parts() * plan.lines.parts();
  plan.shares_chunks = plan.chunks.parts() > 1 && !share_evenly(plan.tiles);
  plan.may_pack |= plan.block_dim >= 0;
}

// ---- Memory.

// Whether to write a result around the cache: it is large, not packed, and either in long rows or
// in columns whose vectors are all aligned.
bool should_stream(const Plan& plan, const Problem& problem) {
  const Operand *result = problem.result, *second = problem.second_source;
  if (!problem.instructions.can_stream || !result || result->dtype != plan.dtype) return false;
  const Dims& sizes = problem.shape.sizes;
  const int64_t element_bytes = c10::elementSize(result->dtype);
  const auto is_read = [&](const Operand& operand) {
    return std::ranges::equal(sizes, operand.strides, [](int64_t size, int64_t stride) {
      return size == 1 || stride != 0;
    });
  };
  const int64_t tensors = 1 + is_read(problem.source) + (second && is_read(*second));
  const int64_t bytes = problem.bytes_of(*result) * tensors;
  if (bytes < kStreamedBytes || bytes < kStreamedThreadBytes * thread_count()) return false;
  if (plan.schedule != Schedule::kPipelined) {
    const auto is_aligned = [&](int64_t elements) {
      return elements * element_bytes % kCacheLineBytes == 0;
    };
    return !plan.may_pack && reinterpret_cast<uintptr_t>(result->data) % kCacheLineBytes == 0 &&
           is_aligned(result->step) && is_aligned(plan.lines.total()) &&
           is_aligned(plan.lines.size(0)) &&
           std::ranges::all_of(result->strides,
                               [&](int64_t stride) { return stride == 1 || is_aligned(stride); });
  }
  const bool end_to_end = result->strides[plan.line_dim] == plan.chunks.size(0);
  const int64_t run = plan.chunks.size(0) * (end_to_end ? plan.lines.size(0) : 1);
  return result->step == 1 && run * element_bytes >= kStreamedRunBytes;
}

Kept choose_kept(const Plan& plan, const Problem& problem) {
  if (!problem.keeps_exponentials()) return Kept::kNowhere;
  if (plan.schedule == Schedule::kInRegisters) return Kept::kInScratch;
  const bool is_chunked = plan.chunks.parts() > 1;
  const Operand& result = *problem.result;
  // The ring of a row of one segment stays in the L1 cache.
  const bool is_ring_small = plan.schedule == Schedule::kPipelined && plan.segments.parts() == 1;
  if (plan.rows && !is_ring_small && result.dtype == problem.compute && !plan.streams &&
      plan.block_dim < 0) {
    // A chunk of transposed rows that is one span of memory holds them untransposed as well.
    const bool is_span = is_chunked && plan.lines.parts() == 1 &&
                         result.step == plan.lines.total() && result.strides[plan.line_dim] == 1;
    if (result.step == 1 || is_span) return Kept::kInResult;
  }
  const int64_t lines = is_chunked ? plan.lines.largest() : 1;
  if (lines * problem.line_bytes > kMaxKeptBytes) return Kept::kNowhere;
  return plan.schedule == Schedule::kPipelined && !is_chunked ? Kept::kInRing : Kept::kInScratch;
}

Plan make_plan(const Problem& problem) {
  Plan plan{.is_double = problem.compute == c10::kDouble};
  choose_schedule(plan, problem);
  plan.line_dim = choose_line_dim(plan, problem);
  plan.may_pack = !needs_no_packing(plan, problem);
  // A loss's gradient has just one pass, which gains nothing from a pipeline in scratch.
  if (plan.may_pack && problem.is_loss && problem.result) plan.schedule = Schedule::kInTiles;
  if (plan.schedule == Schedule::kPipelined) plan.segments = choose_segments(problem);
  plan.chunks = choose_chunks(plan, problem);
  choose_tiles(plan, problem);
  plan.dtype = plan.may_pack ? problem.compute : problem.source.dtype;
  plan.streams = should_stream(plan, problem);
  const bool is_cached =
      !plan.may_pack && !plan.rows && problem.bytes_of(problem.source) <= kCachedBytes;
  plan.prefetches = !is_cached && (plan.tiles > 1 || plan.chunks.parts() > 1);
  plan.kept = choose_kept(plan, problem);
  return latest = plan;
}

}  // namespace

Plan make_plan(const Softmax& call, InstructionSet instructions) {
  const auto& [shape, result, source, grad, load, log] = call;
  const bool is_double = source.dtype == c10::kDouble || (!grad && result.dtype == c10::kDouble);
  const Operand* bias = load.mask && !load.has_boolean_mask() ? &*load.mask : nullptr;
  return make_plan({grad ? Kind::kGradient : Kind::kSoftmax, shape, load, instructions,
                    is_double ? c10::kDouble : c10::kFloat, grad ? *grad : source,
                    grad ? &source : bias, &result, log});
}

Plan make_plan(const Loss& loss, const Operand* gradient, InstructionSet instructions) {
  return make_plan({Kind::kLoss, loss.shape, Load{}, instructions, loss.peaks.dtype, loss.input,
                    nullptr, gradient,
                    /*log=*/true, loss.is_spread()});
}

const Plan& last_plan() { return latest; }

}  // namespace softmax_ext::cpu
