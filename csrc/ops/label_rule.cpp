#include "ops/label_rule.h"

#include <ATen/TensorOperators.h>

namespace softmax_ext {
namespace {

// grad_scale / divisor, which broadcasts to the index. It is undefined where it would be 1.
Tensor factor_for(const Tensor& index, const LabelRule& rule, ScalarType dtype) {
  if (rule.normalization == kValid) {
    at::DimVector dims(index.dim() - rule.batch_dims);
    std::iota(dims.begin(), dims.end(), rule.batch_dims);
    const Tensor count = (index != rule.ignore_label).sum(dims, /*keepdim=*/true).clamp_min(1);
    return count.to(dtype).reciprocal() * rule.grad_scale;
  }
  const int64_t first = rule.normalization == kBatch ? rule.batch_dims : rule.dim;
  const SymInt count = product(index.sym_sizes().slice(first));
  if (count.maybe_as_int() == 1 && rule.grad_scale == 1) return {};
  return index.new_full({}, c10::SymFloat(rule.grad_scale) / c10::SymFloat(count.max(1)), dtype);
}

// The gradient for 16-bit data and no smoothing is the fused loss's, which needs no float32 copy.
Tensor fused_gradient(const Tensor& data, const Tensor& index, const LabelRule& rule) {
  const int64_t class_dim = data.dim() > 1;
  const Tensor input = data.movedim(rule.dim, class_dim), target = index.squeeze(rule.dim);
  const Tensor factor = factor_for(index, rule, at::kFloat);
  const Tensor grad = factor.defined() ? factor : index.new_ones({}, at::kFloat);
  const int64_t ignored = rule.use_ignore ? rule.ignore_label : -1;
  const auto [loss, stats, divisor] = ops::loss_forward(input.detach(), target, {}, ignored,
                                                        at::Reduction::None, 0, at::kFloat, 0, {});
  return ops::loss_backward(grad.expand_as(index).squeeze(rule.dim), input, target, {}, stats,
                            divisor, ignored, at::Reduction::None, 0, 0, {})
      .movedim(class_dim, rule.dim);
}

Tensor gradient_for_classes(const Tensor& p, const Tensor& index, const LabelRule& rule) {
  const Tensor ignored = rule.use_ignore ? index == rule.ignore_label : Tensor();
  const Tensor classes = rule.use_ignore ? index.masked_fill(ignored, 0) : index;
  const auto at_classes = [&](const Scalar& value) {
    return p.new_full_symint(index.sym_sizes(), value);
  };
  // Subtracting 1 first keeps the digits of a p near 1.
  const Tensor gradient = p.scatter_add(rule.dim, classes, at_classes(-1));
  if (rule.smooth_alpha != 0) {
    const c10::SymFloat alpha(rule.smooth_alpha);
    const c10::SymFloat share = alpha / c10::SymFloat((p.sym_size(rule.dim) - 1).max(1));
    gradient.sub_(share).scatter_add_(rule.dim, classes, at_classes(alpha + share));
  }
  if (const Tensor factor = factor_for(index, rule, p.scalar_type()); factor.defined())
    gradient.mul_(factor);
  return rule.use_ignore ? gradient.masked_fill_(ignored, 0) : gradient;
}

Tensor gradient_for_probabilities(const Tensor& p, const Tensor& label, const LabelRule& rule) {
  const Tensor gradient = p - (label.is_floating_point() ? label : label.to(p.scalar_type()));
  return rule.grad_scale == 1 ? gradient : gradient.mul_(rule.grad_scale);
}

}  // namespace

Tensor label_gradient(const Tensor& head, const Tensor& saved, bool is_data, const Tensor& label,
                      const LabelRule& rule) {
  check_storage("softmax_output", "label", label);
  check_storage("softmax_output", is_data ? "data" : "output", saved);
  if (rule.out_grad) check_storage("softmax_output", "grad", head);
  const bool has_classes = label.dim() < saved.dim();
  // The fused loss rounds its gradient, which must come after any product with the head.
  if (has_classes && saved.element_size() < 4 && rule.smooth_alpha == 0 && !rule.out_grad) {
    return fused_gradient(saved, label.unsqueeze(rule.dim), rule);
  }
  const Tensor p = is_data ? ops::softmax_along(saved, rule.dim, compute_type(saved.scalar_type()),
                                                /*log=*/false)
                           : saved;
  const Tensor gradient = has_classes ? gradient_for_classes(p, label.unsqueeze(rule.dim), rule)
                                      : gradient_for_probabilities(p, label, rule);
  return rule.out_grad ? gradient * head : gradient;
}

}  // namespace softmax_ext
