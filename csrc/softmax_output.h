// MXNet's SoftmaxOutput: probabilities forward, and a cross-entropy's gradient backward.
#pragma once

#include "arguments.h"

namespace softmax_ext {

enum Normalization : int64_t { kNull, kBatch, kValid };

// How the gradient comes from a label. That holds probabilities in the shape of the data, or else
// classes, and lacks their `dim`. The first `batch_dims` dims are vmap's, and are normalised apart.
struct LabelRule {
  int64_t dim, batch_dims;
  double grad_scale;
  int64_t ignore_label;
  bool use_ignore;
  int64_t normalization;
  double smooth_alpha;
  bool out_grad;  // The gradient is then multiplied by the incoming one, before it is rounded.
};

// A 16-bit output has lost the digits that p - 1 needs, so then the gradient starts from the data.
inline bool saves_data(const Tensor& data) { return data.element_size() < 4; }

// grad_scale * (p - target) / divisor, where `saved` is the output or the data.
Tensor softmax_output_gradient(const Tensor& saved, const Tensor& label, const LabelRule& rule);

}  // namespace softmax_ext
