// Generated shapes, and operands of them that own their memory.
#pragma once

#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "random.h"

using namespace softmax_ext::cpu;
using c10::ScalarType;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

ScalarType draw_float_type(Random& random);
double round_to(ScalarType dtype, double value);

struct Geometry {
  explicit Geometry(Random& random);

  Shape shape;
  int64_t lines = 1;
  int64_t outer_dims;  // How many of `shape.sizes` are slower than a line's elements.
};

enum class Layout {
  kResult,     // Dense, as (outer, length, inner).
  kSource,     // Often that, and otherwise transposed, sliced or expanded.
  kPerLine,    // One element a line, dense in any order.
  kOneForAll,  // One element, for all the lines.
};

// The allocation ends with the last element, and often starts with the first, so that a sanitizer
// sees any step outside. Every byte starts as 0xff, which is NaN in each floating-point type.
class Array {
 public:
  Array(std::string name, ScalarType dtype, Layout layout, const Geometry& geometry,
        Random& random);
  Array(const Array&) = delete;

  double get(int64_t line, int64_t element = 0) const;
  void set(int64_t line, int64_t element, double value);
  void fill(const std::function<double()>& value);
  std::vector<double> read(int64_t line) const;

  std::string name;
  Operand operand;
  int64_t length;
  std::vector<int64_t> origins;  // Of each line.
  std::vector<unsigned char> memory;
};

// dot(index, strides) for each line.
std::vector<int64_t> line_origins(const Dims& sizes, const Dims& strides);

// Lines that are ordinary, wide, offset, tied or dominated, some with infinities or a NaN.
void fill_logits(Array& logits, Random& random);
