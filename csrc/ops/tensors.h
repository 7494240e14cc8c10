// What the ops ask about tensors and dtypes. Sizes may be symbolic.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>

#include <cmath>
#include <numeric>
#include <optional>
#include <string_view>

namespace softmax_ext {

using at::IntArrayRef;
using at::MemoryFormat;
using at::Scalar;
using at::ScalarType;
using at::Tensor;
using c10::SymInt;
using std::optional;

inline bool given(const optional<Tensor>& tensor) { return tensor && tensor->defined(); }
inline bool is_boolean(const optional<Tensor>& mask) {
  return given(mask) && mask->scalar_type() == at::kBool;
}

inline bool is_supported(ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 ||
         dtype == at::kHalf;
}

inline ScalarType compute_type(ScalarType dtype) {
  return dtype == at::kDouble ? dtype : at::kFloat;
}

// Whether kernels can read `from` as `to`, with no rounding and so with no copy.
inline bool widens(ScalarType from, ScalarType to) {
  return from == to ||
         (is_supported(from) && is_supported(to) && c10::elementSize(from) < c10::elementSize(to));
}

// The tensor itself, or a cast where `dtype=` cannot be fused.
inline Tensor readable_as(const Tensor& tensor, ScalarType dtype) {
  return widens(tensor.scalar_type(), dtype) ? tensor : tensor.to(dtype);
}

inline SymInt product(c10::SymIntArrayRef sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), SymInt(1), std::multiplies());
}

inline bool is_strided(const Tensor& tensor) {
  return !tensor.is_nested() && tensor.layout() == at::kStrided;
}

// Whether values can be read now: not under a tracer or a transform, nor by waiting for a device.
inline bool has_host_values(const Tensor& tensor) {
  return tensor.is_cpu() && !at::isTensorSubclassLike(tensor);
}

// False if there may be an infinity or a NaN, which call for slower formulas.
inline bool is_known_finite(const Tensor& tensor) {
  return has_host_values(tensor) && std::isfinite(tensor.detach().sum().item<double>());
}

// What a tensor is in Python. No op is told, and some subclasses keep their meaning there.
bool has_python_type(const Tensor& tensor, std::string_view name);

// Sharding and offloading free the storage of tensors that keep their shape.
void check_storage(const char* op, const char* name, const Tensor& tensor);
void check_not_nested(const char* op, const char* name, const Tensor& tensor);

// The index of a string argument among its choices.
int64_t check_choice(const char* op, const char* name, std::string_view value,
                     const std::array<const char*, 3>& choices);

}  // namespace softmax_ext
