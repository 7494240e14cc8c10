// The gradient that MXNet's SoftmaxOutput makes of its label.
#pragma once

#include "ops/schemas.h"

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
  bool out_grad;
};

// grad_scale * (p - target) / divisor, and with `out_grad` times `head`. `saved` is p, or with
// `is_data` the data. Classes are int64.
Tensor label_gradient(const Tensor& head, const Tensor& saved, bool is_data, const Tensor& label,
                      const LabelRule& rule);

}  // namespace softmax_ext
