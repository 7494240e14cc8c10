// MXNet's SoftmaxOutput: a softmax whose backward pass is the gradient of a cross-entropy.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>

#include "ops/formulas.h"

namespace softmax_ext {
namespace {

// ---- The public op, which brings MXNet's many shapes to one form.

// The label in the shape of the data without its classes.
Tensor as_classes(const Tensor& label, const Tensor& data, int64_t dim, bool multi_output) {
  c10::SymDimVector sizes(data.sym_sizes().begin(), data.sym_sizes().end());
  sizes[dim] = 1;
  const bool keeps_dim = multi_output && label.sym_sizes().equals(sizes);
  sizes.erase(sizes.begin() + dim);
  const c10::SymIntArrayRef expected(sizes);
  if (label.sym_sizes().equals(expected)) return label;
  const bool is_flat =
      multi_output && label.sym_sizes().equals({expected[0], product(expected.slice(1))});
  TORCH_CHECK_VALUE(keeps_dim || is_flat, "softmax_output: label must have shape ", expected,
                    " for indices, or that of data for probabilities, not ", label.sym_sizes());
  return label.reshape_symint(expected);
}

Tensor softmax_output(const Tensor& data, const Tensor& label, double grad_scale,
                      double ignore_label, bool use_ignore, bool multi_output, bool preserve_shape,
                      std::string_view normalization, bool out_grad, double smooth_alpha) {
  for (const auto& [name, tensor] : {std::pair{"data", &data}, {"label", &label}}) {
    check_not_nested("softmax_output", name, *tensor);
    check_storage("softmax_output", name, *tensor);
  }
  TORCH_CHECK_VALUE(data.dim() > multi_output, "softmax_output: data needs at least ",
                    multi_output ? "two dims with multi_output" : "one dim");
  TORCH_CHECK_VALUE(label.device() == data.device(), "softmax_output: label is on device ",
                    label.device(), ", but data is on ", data.device());
  TORCH_CHECK_TYPE(!label.is_complex(), "softmax_output: label must be real");
  TORCH_CHECK_VALUE(std::abs(ignore_label) < 0x1p53,
                    "softmax_output: ignore_label must be below 2^53 in size, unlike ",
                    ignore_label);
  TORCH_CHECK_VALUE(smooth_alpha >= 0 && smooth_alpha <= 1,
                    "softmax_output: smooth_alpha must be between 0 and 1, not ", smooth_alpha);
  TORCH_CHECK_VALUE(!multi_output || smooth_alpha == 0,
                    "softmax_output: smooth_alpha cannot be combined with multi_output");
  const int64_t divisor =
      check_choice("softmax_output", "normalization", normalization, {"null", "batch", "valid"});

  const auto sizes = data.sym_sizes();
  const bool flattens = !multi_output && !preserve_shape && data.dim() != 2;
  const Tensor lines = flattens ? data.reshape_symint({sizes[0], product(sizes.slice(1))}) : data;
  const int64_t dim = multi_output ? 1 : lines.dim() - 1;
  const bool has_probabilities = label.sym_sizes().equals(sizes);
  const char* const for_classes = divisor != kNull ? "normalization"
                                  : use_ignore     ? "use_ignore"
                                  : smooth_alpha   ? "smooth_alpha"
                                                   : nullptr;
  TORCH_CHECK_VALUE(!has_probabilities || !for_classes, "softmax_output: ", for_classes,
                    " has no meaning for a label of probabilities");
  const Tensor output = ops::labelled_softmax(
      lines,
      has_probabilities ? label.reshape_as(lines) : as_classes(label, lines, dim, multi_output),
      dim, /*batch_dims=*/0, grad_scale, static_cast<int64_t>(ignore_label), use_ignore, divisor,
      smooth_alpha, out_grad);
  return flattens ? output.view_as(data) : output;
}

// ---- Below autograd.

void check_range(const Tensor& label, const SymInt& classes, optional<int64_t> ignored) {
  constexpr auto kMessage = "softmax_output: a label is out of bounds for the classes of data";
  if (!has_host_values(label)) {
    const Tensor index = label.to(at::kLong), inside = (index >= 0) & (index < classes);
    const Tensor allowed = ignored ? inside | (index == *ignored) : inside;
    return at::_assert_async((allowed & ~label.isnan()).all(), kMessage);
  }
  const bool is_real = label.is_floating_point();
  const Tensor dense = label.to(is_real ? at::kDouble : at::kLong).contiguous();
  const auto are_allowed = [&, end = classes.expect_int()](const auto* values) {
    return std::all_of(values, values + dense.numel(), [&](double value) {
      return (value > -1 && value < end) || std::trunc(value) == ignored;
    });
  };
  TORCH_CHECK_INDEX(is_real ? are_allowed(dense.const_data_ptr<double>())
                            : are_allowed(dense.const_data_ptr<int64_t>()),
                    kMessage);
}

Tensor labelled_softmax(const Tensor& data, const Tensor& label, auto... fields) {
  const LabelRule rule{fields...};
  check_storage("softmax_output", "label", label);
  if (label.dim() < data.dim() && !label.is_meta()) {
    check_range(label, data.sym_size(rule.dim),
                rule.use_ignore ? optional(rule.ignore_label) : std::nullopt);
  }
  return ops::softmax_along(data, rule.dim, {}, /*log=*/false);
}

const Kernels composite(kComposite, [](torch::Library& library) {
  ops::softmax_output.implement(library, softmax_output);
});
const Kernels everywhere({DispatchKey::CompositeExplicitAutograd}, [](torch::Library& library) {
  ops::labelled_softmax.implement(library, labelled_softmax);
});

// ---- The gradient that the label makes.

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

Tensor formulas::label_gradient(const Tensor& head, const Tensor& saved, bool is_data,
                                const Tensor& label, const LabelRule& rule) {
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
