#include "softmax_output.h"

#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "formulas.h"

namespace softmax_ext {
namespace {

SymInt product(c10::SymIntArrayRef sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), SymInt(1), std::multiplies());
}

// ---- The public op, which brings MXNet's many shapes to one form.

Normalization check_normalization(std::string_view name) {
  if (name == "batch") return kBatch;
  if (name == "valid") return kValid;
  TORCH_CHECK_VALUE(name == "null",
                    "softmax_output: normalization must be 'null', 'batch' or 'valid', not '", name,
                    "'");
  return kNull;
}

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
  TORCH_CHECK_VALUE(data.dim() > multi_output, "softmax_output: data needs at least ",
                    multi_output ? "two dims with multi_output" : "one dim");
  TORCH_CHECK_VALUE(label.device() == data.device(), "softmax_output: label is on device ",
                    label.device(), ", but data is on ", data.device());
  TORCH_CHECK_TYPE(!label.is_complex(), "softmax_output: label must be real");
  TORCH_CHECK_VALUE(std::abs(ignore_label) < 0x1p63,
                    "softmax_output: ignore_label must fit in int64, unlike ", ignore_label);
  TORCH_CHECK_VALUE(smooth_alpha >= 0 && smooth_alpha <= 1,
                    "softmax_output: smooth_alpha must be between 0 and 1, not ", smooth_alpha);
  TORCH_CHECK_VALUE(!multi_output || smooth_alpha == 0,
                    "softmax_output: smooth_alpha cannot be combined with multi_output");
  const Normalization divisor = check_normalization(normalization);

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
  const Tensor output = ops::labelled_softmax().call(
      lines,
      has_probabilities ? label.reshape_as(lines) : as_classes(label, lines, dim, multi_output),
      dim, /*batch_dims=*/0, grad_scale, static_cast<int64_t>(ignore_label), use_ignore, divisor,
      smooth_alpha, out_grad);
  return flattens ? output.view_as(data) : output;
}

// ---- Below autograd.

void check_range(const Tensor& label, const SymInt& classes, optional<int64_t> ignored) {
  constexpr auto kMessage = "softmax_output: a label is out of bounds for the classes of data";
  if (!formulas::can_peek(label)) {
    const Tensor index = label.to(at::kLong), inside = (index >= 0) & (index < classes);
    const Tensor allowed = ignored ? inside | (index == *ignored) : inside;
    return at::_assert_async((allowed & ~label.isnan()).all(), kMessage);
  }
  const Tensor dense = label.contiguous();
  AT_DISPATCH_ALL_TYPES_AND3(at::kBool, at::kBFloat16, at::kHalf, label.scalar_type(), "label",
                             [&] {
    const c10::ArrayRef<scalar_t> values(dense.const_data_ptr<scalar_t>(), dense.numel());
    const auto is_allowed = [&, end = classes.expect_int()](double value) {
      return (value > -1 && value < end) || std::trunc(value) == ignored;
    };
    TORCH_CHECK_INDEX(std::ranges::all_of(values, is_allowed), kMessage);
  });
}

Tensor labelled_softmax(const Tensor& data, const Tensor& label, int64_t dim, int64_t, double,
                        int64_t ignore_label, bool use_ignore, int64_t, double, bool) {
  if (label.dim() < data.dim() && !label.is_meta()) {
    check_range(label, data.sym_size(dim), use_ignore ? optional(ignore_label) : std::nullopt);
  }
  return ops::softmax<false>().call(data, dim, {}, {}, {}, false, {}, {});
}

// ---- The gradient.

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
  const Tensor input = data.movedim(rule.dim, 1), target = index.squeeze(rule.dim);
  const Tensor factor = factor_for(index, rule, at::kFloat);
  const Tensor grad = factor.defined() ? factor : index.new_ones({}, at::kFloat);
  const int64_t ignored = rule.use_ignore ? rule.ignore_label : -1;
  const auto [loss, stats, divisor] = ops::loss_forward().call(
      input.detach(), target, {}, ignored, at::Reduction::None, 0, at::kFloat, 0, {});
  return ops::loss_backward()
      .call(grad.expand_as(index).squeeze(rule.dim), input, target, {}, stats, divisor, ignored,
            at::Reduction::None, 0, 0, {})
      .movedim(1, rule.dim);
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

}  // namespace

Tensor softmax_output_gradient(const Tensor& saved, const Tensor& label, const LabelRule& rule) {
  const bool has_classes = label.dim() < saved.dim();
  const Tensor index = has_classes ? label.to(at::kLong).unsqueeze(rule.dim) : Tensor();
  if (has_classes && saves_data(saved) && rule.smooth_alpha == 0 && !rule.out_grad) {
    return fused_gradient(saved, index, rule);
  }
  const Tensor p = saves_data(saved) ? ops::softmax<false>().call(saved, rule.dim, at::kFloat, {},
                                                                  {}, false, {}, {})
                                     : saved;
  if (has_classes) return gradient_for_classes(p, index, rule);
  const Tensor gradient = p - (label.is_floating_point() ? label : label.to(p.scalar_type()));
  return rule.grad_scale == 1 ? gradient : gradient.mul_(rule.grad_scale);
}

TORCH_LIBRARY_IMPL(softmax_ext, CompositeImplicitAutograd, library) {
  library.impl("softmax_output", TORCH_FN(softmax_output));
}
TORCH_LIBRARY_IMPL(softmax_ext, FuncTorchBatchedDecomposition, library) {
  library.impl("softmax_output", TORCH_FN(softmax_output));
}
TORCH_LIBRARY_IMPL(softmax_ext, CompositeExplicitAutograd, library) {
  library.impl("_labelled_softmax", TORCH_FN(labelled_softmax));
}

}  // namespace softmax_ext
