// What the ops' arguments mean, and the checks on them. Sizes may be symbolic.
#pragma once

#include <ATen/core/Reduction.h>

#include <numeric>

#include "ops.h"

namespace softmax_ext {

inline bool given(const optional<Tensor>& tensor) { return tensor && tensor->defined(); }
inline bool is_boolean(const optional<Tensor>& mask) {
  return given(mask) && mask->scalar_type() == at::kBool;
}

inline ScalarType compute_type(ScalarType dtype) {
  return dtype == at::kDouble ? dtype : at::kFloat;
}

// Whether kernels can read `from` as `to`, with no rounding and so with no copy.
bool widens(ScalarType from, ScalarType to);

// The tensor itself, or a cast where `dtype=` cannot be fused.
inline Tensor readable_as(const Tensor& tensor, ScalarType dtype) {
  return widens(tensor.scalar_type(), dtype) ? tensor : tensor.to(dtype);
}

inline SymInt product(c10::SymIntArrayRef sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), SymInt(1), std::multiplies());
}

// Sharding and offloading free the storage of tensors that keep their shape.
void check_storage(const char* op, const char* name, const Tensor& tensor);
void check_not_nested(const char* op, const char* name, const Tensor& tensor);

// A set of dims, one bit each.
using DimSet = uint64_t;
inline constexpr int64_t kMaxDims = 64;
at::DimVector members(DimSet dims);

// The options of one softmax, or of its backward pass.
struct Options {
  DimSet dims;
  ScalarType dtype;
  optional<Scalar> scale;
  optional<Tensor> mask;
  bool is_causal, safe, log;

  bool is_masked() const { return mask || is_causal; }
};

inline bool resolve_safe(optional<bool> safe, const optional<Tensor>& mask, bool is_causal) {
  return safe.value_or(given(mask) || is_causal);
}

Options check_softmax(bool log, const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                      const optional<Scalar>& scale, const optional<Tensor>& mask, bool is_causal,
                      optional<bool> safe, optional<MemoryFormat> memory_format);

void check_tensor_scale(bool log, const Tensor& input, const Tensor& scale);

Options check_softmax_backward(const Tensor& grad, const Tensor& output, IntArrayRef dim,
                               ScalarType input_dtype, bool log, const optional<Scalar>& scale,
                               const optional<Tensor>& mask, bool is_causal, bool safe);

// The arguments of one loss, or of its backward pass.
struct Loss {
  const Tensor &input, &target;
  optional<Tensor> weight;
  int64_t ignore_index, reduction;
  double smoothing;
  ScalarType dtype;
  SymInt first_class, classes;

  int64_t class_dim() const { return input.dim() > 1; }
  bool has_probabilities() const { return target.is_floating_point(); }
  // The input's shape without its class dim.
  c10::SymDimVector row_sizes() const;
};

int64_t check_reduction(std::string_view reduction);

Loss check_loss(const Tensor& input, const Tensor& target, const optional<Tensor>& weight,
                int64_t ignore_index, int64_t reduction, double label_smoothing, ScalarType dtype,
                SymInt first_class, optional<SymInt> classes);

Loss check_loss_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                         const optional<Tensor>& weight, const Tensor& stats, const Tensor& divisor,
                         int64_t ignore_index, int64_t reduction, double label_smoothing,
                         SymInt first_class, optional<SymInt> classes);

}  // namespace softmax_ext
