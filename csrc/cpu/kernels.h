// What the CPU kernels take: raw pointers, sizes and strides. They know no Tensor.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>

namespace softmax_ext::cpu {

using Dims = c10::SmallVector<int64_t, 4>;

// A call works on independent lines of `length` elements. `sizes` arranges the lines, slowest dim
// first, and has at least one entry. Nothing is empty. In the result's layout, `inner` lines lie
// between one element of a line and the next.
struct Shape {
  Dims sizes;
  int64_t length, inner;
};

// Element `i` of the line at `index` is data[dot(index, strides) + i * step].
struct Operand {
  void* data;
  c10::ScalarType dtype;
  Dims strides;
  int64_t step;
};

// The options of the load step, which turn an input into logits.
struct Load {
  double scale = 1;
  std::optional<Operand> scales;  // In its place, one for each line, of the compute type.
  std::optional<Operand> mask;    // Booleans keep entries, and floats are added.
  std::optional<Operand> query;   // Causal: a line sees its elements up to dot(index, strides).
  bool safe = false;              // A line of only -inf gives zeros, not NaN.

  bool has_boolean_mask() const { return mask && mask->dtype == c10::kBool; }
  bool hides() const { return query || has_boolean_mask(); }
  bool has_options() const {
    // A structured binding stops compiling when an option is added.
    const auto& [scale, scales, mask, query, safe] = *this;
    return scale != 1 || scales || mask || query || safe;
  }
};

// The backward pass has a `grad`, and its `source` is the forward pass's result.
struct Softmax {
  Shape shape;
  Operand result, source;
  std::optional<Operand> grad;
  Load load;
  bool log;
};
struct SoftmaxBackward : Softmax {};

// The lines hold the classes from `first_class` on, of `classes` in all. `peaks`, `log_sums`, class
// targets and the per-line operands of the two structs below have one element a line.
struct Loss {
  Shape shape;
  Operand input, target, peaks, log_sums;
  const void* weight;  // Null, or one for each class, in the dtype of `peaks`.
  int64_t ignore_index;
  double smoothing;
  int64_t first_class, classes;

  bool has_classes() const { return target.dtype == c10::kLong; }
  // Whether the targets put mass on more than one class of a line.
  bool is_spread() const { return !has_classes() || smoothing != 0; }
};

// Over all the lines.
struct LossTotals {
  double loss = 0, weight = 0;

  void operator+=(const LossTotals& more) { loss += more.loss, weight += more.weight; }
};

struct CrossEntropy {
  Loss loss;
  std::optional<Operand> losses;
  LossTotals* totals;
};

struct CrossEntropyBackward {
  Loss loss;
  Operand result, grad;
};

// Of one dtype. Each element is a line, and `sizes` follows the result's memory.
struct Copy {
  Dims sizes;
  Operand result, source;
};

// The sources in the folders below are compiled once for each of these, into its own namespace.
#define SOFTMAX_EXT_DECLARE_KERNELS(capability) \
  namespace capability {                        \
  void run(const Softmax&);                     \
  void run(const SoftmaxBackward&);             \
  void run(const CrossEntropy&);                \
  void run(const CrossEntropyBackward&);        \
  void run(const Copy&);                        \
  }
SOFTMAX_EXT_DECLARE_KERNELS(DEFAULT)
SOFTMAX_EXT_DECLARE_KERNELS(AVX2)
SOFTMAX_EXT_DECLARE_KERNELS(AVX512)
#undef SOFTMAX_EXT_DECLARE_KERNELS

}  // namespace softmax_ext::cpu
