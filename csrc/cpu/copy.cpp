// A copy between two layouts. Tensor::copy_ is several times slower where runs are short.
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "tiling.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// A dim, with its strides in bytes.
struct Axis {
  int64_t size = 1, to = 0, from = 0;
};

// Copies runs of `bytes`, which is less than two pieces. With no piece it may be any length.
template <size_t Piece>
void copy_runs(char* to, const char* from, Axis slow, Axis fast, size_t bytes) {
  const auto each_run = [&](const auto& copy) {
    for (int64_t i = 0; i < slow.size; ++i, to += slow.to, from += slow.from) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < fast.size; ++j) copy(to + j * fast.to, from + j * fast.from);
    }
  };
  if (Piece == 0)
    return each_run([=](char* to, const char* from) { std::memcpy(to, from, bytes); });
  if (bytes == Piece)
    return each_run([](char* to, const char* from) { std::memcpy(to, from, Piece); });
  each_run([last = bytes - Piece](char* to, const char* from) {
    std::memcpy(to, from, Piece), std::memcpy(to + last, from + last, Piece);
  });
}

auto runs_of(size_t bytes) {
  constexpr std::array kLoops{copy_runs<1>,  copy_runs<2>,  copy_runs<4>, copy_runs<8>,
                              copy_runs<16>, copy_runs<32>, copy_runs<0>};
  return kLoops[std::min<size_t>(std::bit_width(bytes), kLoops.size()) - 1];
}

}  // namespace

// A tile spans the result's fastest dim and the source's, so both use whole cache lines.
void run(const Copy& call) {
  int64_t bytes = c10::elementSize(call.result.dtype);
  c10::SmallVector<Axis> axes(2);
  for (size_t dim = 0; dim < call.sizes.size(); ++dim) {
    axes.push_back(
        {call.sizes[dim], call.result.strides[dim] * bytes, call.source.strides[dim] * bytes});
  }
  if (axes.back().to == bytes && axes.back().from == bytes) bytes *= axes.pop_back_val().size;
  const Axis across = axes.pop_back_val();
  const auto nearest = std::ranges::min_element(
      axes, {}, [](Axis axis) { return axis.size > 1 ? axis.from : INT64_MAX; });
  const Axis down = std::exchange(*nearest, Axis{});

  const int64_t runs = ceil_div(kTileBytes, bytes);
  const int64_t width = std::min({across.size, runs, std::max(kCopiedRuns, runs / down.size)});
  const Split columns(across.size, width, 1), rows(down.size, runs / width, 1);
  int64_t tiles = columns.parts() * rows.parts();
  for (const Axis& axis : axes) tiles *= axis.size;

  const auto copy = runs_of(bytes);
  const auto copy_tile = [&](int64_t number) {
    char* to = static_cast<char*>(call.result.data);
    const char* from = static_cast<const char*>(call.source.data);
    // Moves to the tile's part of an axis, and returns that part.
    const auto enter = [&](Axis axis, const Split& split) {
      const int64_t part = number % split.parts();
      number /= split.parts();
      to += split.begin(part) * axis.to, from += split.begin(part) * axis.from;
      return Axis{split.size(part), axis.to, axis.from};
    };
    Axis fast = enter(across, columns), slow = enter(down, rows);
    for (auto axis = axes.rbegin(); number > 0; ++axis) enter(*axis, Split(axis->size, 1, 1));
    if (fast.size < kUnroll && slow.size > fast.size) std::swap(slow, fast);
    copy(to, from, slow, fast, bytes);
  };
  const int64_t elements =
      columns.size(0) * rows.size(0) * bytes / c10::elementSize(call.result.dtype);
  parallel_for(tiles, ceil_div(kThreadGrain, elements), [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) copy_tile(number);
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
