// MXNet's SoftmaxOutput: a softmax whose backward pass is the gradient of a cross-entropy.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>

#include "ops/label_rule.h"

namespace softmax_ext {
namespace {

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

}  // namespace
}  // namespace softmax_ext
