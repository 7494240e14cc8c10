// Shortcuts that depend on a tensor's values, which only eager calls on the CPU can take.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include <cmath>

namespace softmax_ext {

// Whether values can be read now: not under a tracer or a transform, nor by waiting for a device.
inline bool can_peek(const at::Tensor& tensor) {
  return tensor.is_cpu() && !at::isTensorSubclassLike(tensor);
}

// False if there may be an infinity or a NaN, which call for slower formulas.
inline bool is_known_finite(const at::Tensor& tensor) {
  return can_peek(tensor) && std::isfinite(tensor.detach().sum().item<double>());
}

}  // namespace softmax_ext
