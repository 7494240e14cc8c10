#include "arrays.h"

#include <numeric>

#include "check.h"

namespace {

template <class Body>
auto with_type(ScalarType dtype, const Body& body) {
  if (dtype == c10::kFloat) return body(float());
  if (dtype == c10::kBFloat16) return body(c10::BFloat16());
  if (dtype == c10::kHalf) return body(c10::Half());
  if (dtype == c10::kBool) return body(uint8_t());
  if (dtype == c10::kLong) return body(int64_t());
  return body(double());
}

// The numbers below `count`, in order or shuffled.
Dims draw_order(int64_t count, bool shuffled, Random& random) {
  Dims order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; shuffled && i < count; ++i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

Dims draw_strides(const Dims& sizes, Layout layout, Random& random) {
  const auto sometimes = [&] { return layout == Layout::kSource && random.one_in(4); };
  const bool transposed = sometimes() || layout == Layout::kPerLine;
  const bool sliced = sometimes(), expanded = sometimes();
  Dims strides(sizes.size());
  if (layout == Layout::kOneForAll) return strides;
  int64_t stride = sliced ? random.pick({1, 1, 2, 3}) : 1;
  for (const int64_t place : draw_order(sizes.size(), transposed, random)) {
    const int64_t dim = sizes.size() - 1 - place;
    if (sizes[dim] == 1 || (expanded && random.one_in(2))) continue;
    strides[dim] = stride;
    stride *= sizes[dim] + (sliced ? random.below(3) : 0);
  }
  return strides;
}

}  // namespace

ScalarType draw_float_type(Random& random) {
  return random.pick({c10::kFloat, c10::kFloat, c10::kDouble, c10::kBFloat16, c10::kHalf});
}

double round_to(ScalarType dtype, double value) {
  return with_type(dtype, [&]<class T>(T) { return static_cast<double>(static_cast<T>(value)); });
}

Geometry::Geometry(Random& random) {
  // Large cases are slow, and few paths need them: lines that outgrow the scratch, and streamed
  // results.
  const bool huge = random.one_in(200), streamed = huge && random.one_in(2);
  int64_t room = streamed ? 5 << 20
                 : huge   ? 1 << 20
                          : random.pick({1 << 8, 1 << 12, 1 << 12, 1 << 14, 1 << 16});
  // The length, and then the dims of the lines.
  Dims sizes(streamed ? 2 : 2 + random.pick({0, 0, 1, 1, 2, 4}));
  for (const int64_t dim : draw_order(sizes.size(), !huge && random.one_in(2), random)) {
    sizes[dim] = !huge || dim > 0 ? random.size(room)
                 : streamed       ? 128 + random.size(1 << 21)
                                  : room / random.size(32);
    room /= sizes[dim];
  }
  if (huge) sizes.back() *= room;

  // The routes drop dims of size 1.
  shape = {{}, sizes[0], 1};
  std::copy_if(sizes.begin() + 1, sizes.end(), std::back_inserter(shape.sizes),
               [](int64_t size) { return size > 1; });
  if (shape.sizes.empty()) shape.sizes.push_back(1);
  const int64_t dims = shape.sizes.size();
  outer_dims = shape.length == 1 || streamed || random.one_in(2) ? dims : random.below(dims);
  for (int64_t dim = 0; dim < dims; ++dim) {
    lines *= shape.sizes[dim];
    if (dim >= outer_dims) shape.inner *= shape.sizes[dim];
  }
  describe("sizes", shape.sizes, "length", shape.length, "inner", shape.inner);
}

std::vector<int64_t> line_origins(const Dims& sizes, const Dims& strides) {
  std::vector<int64_t> origins{0};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    std::vector<int64_t> finer;
    for (const int64_t origin : origins) {
      for (int64_t i = 0; i < sizes[dim]; ++i) finer.push_back(origin + i * strides[dim]);
    }
    origins = std::move(finer);
  }
  return origins;
}

Array::Array(std::string name, ScalarType dtype, Layout layout, const Geometry& geometry,
             Random& random)
    : name(name),
      length(layout == Layout::kResult || layout == Layout::kSource ? geometry.shape.length : 1) {
  Dims sizes = geometry.shape.sizes;
  sizes.insert(sizes.begin() + geometry.outer_dims, length);
  Dims strides = draw_strides(sizes, layout, random);
  const int64_t step = geometry.shape.length == 1 ? 1 : strides[geometry.outer_dims];
  strides.erase(strides.begin() + geometry.outer_dims);
  origins = line_origins(geometry.shape.sizes, strides);

  const int64_t offset = random.one_in(2) ? 0 : random.below(17), bytes = c10::elementSize(dtype);
  memory.assign((offset + origins.back() + (length - 1) * step + 1) * bytes, 0xff);
  operand = {memory.data() + offset * bytes, dtype, strides, step};
  describe(name, c10::toString(dtype), "strides", strides, "step", step, "offset", offset);
}

double Array::get(int64_t line, int64_t element) const {
  return with_type(operand.dtype, [&]<class T>(T) {
    return static_cast<double>(
        static_cast<const T*>(operand.data)[origins[line] + element * operand.step]);
  });
}

void Array::set(int64_t line, int64_t element, double value) {
  with_type(operand.dtype, [&]<class T>(T) {
    static_cast<T*>(operand.data)[origins[line] + element * operand.step] = static_cast<T>(value);
  });
}

void Array::fill(const std::function<double()>& value) {
  for (int64_t line = 0; line < std::ssize(origins); ++line) {
    for (int64_t i = 0; i < length; ++i) set(line, i, value());
  }
}

std::vector<double> Array::read(int64_t line) const {
  std::vector<double> values(length);
  for (int64_t i = 0; i < length; ++i) values[i] = get(line, i);
  return values;
}

void fill_logits(Array& logits, Random& random) {
  const bool troubled = random.one_in(3);
  for (int64_t line = 0; line < std::ssize(logits.origins); ++line) {
    const double width = random.pick<double>({0, 0.01, 3, 3, 3, 3, 50, 500});
    const double centre = random.pick<double>({0, 0, 0, -1000, 1000});
    // So many leading elements are -inf, which may be whole chunks or the whole line.
    const int64_t lost = !troubled ? 0 : random.pick<int64_t>({0, 0, 1, 2}) * logits.length / 2;
    for (int64_t i = 0; i < logits.length; ++i) {
      logits.set(line, i, i < lost ? -kInfinity : centre + width * random.centred());
    }
    const double odd = troubled ? random.pick({-kInfinity, -kInfinity, kInfinity, kNaN})
                                : centre + width + 20 * random.fraction();
    if (random.one_in(4)) logits.set(line, random.below(logits.length), odd);
  }
}
