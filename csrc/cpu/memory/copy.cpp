// A copy between two layouts. Tensor::copy_ is several times slower where runs are short.
#include <cmath>

#include "cpu/plan.h"
#include "cpu/simd/native.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {
namespace {

// A dim, with its strides in bytes.
struct Axis {
  int64_t size = 1, to = 0, from = 0;
};

// Runs of `bytes`, along the result's fastest dim, the source's fastest, and one more.
struct Box {
  char* to;
  const char* from;
  int64_t bytes;
  Axis across, down, deep;
};

inline void prefetch(const char* first, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLineBytes) prefetch_line<kL2>(uintptr_t(first + i));
}

// Calls move(to, from) for squares of `Side` runs, which overlap at the box's edges. A large box
// fetches the next one across, a share with each row.
template <int64_t Side = 1>
SOFTMAX_EXT_LOOP void each_square(const Box box, const auto& move) {
  Axis fast = box.across, slow = box.down, slowest = box.deep;
  const bool is_large = std::min(fast.size, slow.size) >= kMinFetchedSide;
  if (Side == 1 && fast.size < kUnroll && slow.size > fast.size) std::swap(fast, slow);
  if (Side == 1 && fast.size < kUnroll && slowest.size > fast.size) std::swap(fast, slowest);
  const auto start = [](int64_t i, Axis axis) {
    return Side == 1 ? i : std::min(i, axis.size - Side);
  };
  for (int64_t k = 0; k < slowest.size; ++k) {
    const char* const next = box.from + k * slowest.from + fast.size * fast.from;
    for (int64_t i = 0, fetched = 0; i < slow.size; i += Side) {
      char* const to = box.to + k * slowest.to + start(i, slow) * slow.to;
      const char* const from = box.from + k * slowest.from + start(i, slow) * slow.from;
      for (int64_t row = 0; is_large && row < Side; ++row) {
        prefetch(to + row * slow.to + fast.size * fast.to, fast.size * box.bytes);
      }
      for (; is_large && fetched * slow.size < (i + Side) * fast.size; ++fetched) {
        prefetch(next + fetched * fast.from, slow.size * box.bytes);
      }
#pragma GCC unroll 4
      for (int64_t j = 0; j < fast.size; j += Side) {
        move(to + start(j, fast) * fast.to, from + start(j, fast) * fast.from);
      }
    }
  }
}

// Copies the box if its runs are a T each, and lie side by side along both of its axes.
template <class T, int Side = 16 / sizeof(T)>
bool transpose(const Box& box) {
  const Axis across = box.across, down = box.down;
  if (box.bytes != sizeof(T) || across.to != sizeof(T) || down.from != sizeof(T)) return false;
  if (std::min(across.size, down.size) < Side) return false;
  each_square<Side>(box, [=](char* to, const char* from) {
    auto rows = tabulate<Side>([&](int64_t i) {
      typename NativeOf<T, Side>::type row;
      std::memcpy(&row, from + i * across.from, sizeof(row));
      return row;
    });
    // Each round zips the first half of the rows with the second.
#pragma GCC unroll 4
    for (int round = 1; round < Side; round *= 2) {
      rows = tabulate<Side>([&](int i) {
        const auto a = rows[i / 2], b = rows[i / 2 + Side / 2];
        return i % 2 ? shuffle<Side>(a, b, [](int u) { return (Side + u) / 2 + u % 2 * Side; })
                     : shuffle<Side>(a, b, [](int u) { return u / 2 + u % 2 * Side; });
      });
    }
    unroll<Side>([&](int i) { std::memcpy(to + i * down.to, &rows[i], sizeof(rows[i])); });
  });
  return true;
}

// For runs of at least one piece, and less than two.
template <int64_t Piece>
void copy_in_pieces(const Box& box) {
  const auto piece = [](char* to, const char* from) { std::memcpy(to, from, Piece); };
  if (box.bytes == Piece) return each_square(box, piece);
  each_square(box, [=, last = box.bytes - Piece](char* to, const char* from) {
    piece(to, from), piece(to + last, from + last);
  });
}

void copy(const Box& box) {
  if (transpose<uint16_t>(box) || transpose<uint32_t>(box) || transpose<uint64_t>(box)) return;
  constexpr std::array kShort{copy_in_pieces<2>,  copy_in_pieces<4>,  copy_in_pieces<8>,
                              copy_in_pieces<16>, copy_in_pieces<32>, copy_in_pieces<64>};
  const size_t size_class = std::bit_width<uint64_t>(box.bytes) - 2;
  if (size_class < kShort.size()) return kShort[size_class](box);
  each_square(box,
              [bytes = box.bytes](char* to, const char* from) { std::memcpy(to, from, bytes); });
}

}  // namespace

void run(const Copy& call) {
  const int64_t element_bytes = c10::elementSize(call.result.dtype);
  c10::SmallVector<Axis> axes(3);  // Slowest first, and never too few.
  for (size_t dim = 0; dim < call.sizes.size(); ++dim) {
    axes.push_back({call.sizes[dim], call.result.strides[dim] * element_bytes,
                    call.source.strides[dim] * element_bytes});
  }
  const bool has_runs = axes.back().to == element_bytes && axes.back().from == element_bytes;
  const int64_t bytes = element_bytes * (has_runs ? axes.pop_back_val().size : 1);
  const Axis across = axes.pop_back_val();
  const auto nearest = std::ranges::min_element(
      axes, {}, [](Axis axis) { return axis.size > 1 ? axis.from : INT64_MAX; });
  const Axis down = *nearest;
  axes.erase(nearest);
  const Axis deep = axes.pop_back_val();

  // A box is as square as the dims allow.
  const int64_t runs = ceil_div(kCopiedBytes, bytes);
  const Split columns(across.size, std::max<int64_t>(std::sqrt(runs), runs / down.size), 1);
  const Split rows(down.size, runs / columns.size(0), 1);
  const Split layers(deep.size, runs / columns.size(0) / rows.size(0), 1);
  int64_t boxes = columns.parts() * rows.parts() * layers.parts();
  for (const Axis& axis : axes) boxes *= axis.size;

  const auto box_at = [&](int64_t number) {
    Box box{static_cast<char*>(call.result.data), static_cast<const char*>(call.source.data),
            bytes};
    // Moves the box to its part of an axis, and returns that part.
    const auto enter = [&](Axis axis, const Split& split) {
      const int64_t part = number % split.parts();
      number /= split.parts();
      box.to += split.begin(part) * axis.to, box.from += split.begin(part) * axis.from;
      return Axis{split.size(part), axis.to, axis.from};
    };
    box.across = enter(across, columns), box.down = enter(down, rows),
    box.deep = enter(deep, layers);
    for (auto axis = axes.rbegin(); number > 0; ++axis) enter(*axis, Split(axis->size, 1, 1));
    return box;
  };
  const int64_t elements = columns.size(0) * rows.size(0) * layers.size(0) * bytes / element_bytes;
  parallel_for(boxes, ceil_div(kThreadGrain, elements), [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) copy(box_at(number));
  });
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
