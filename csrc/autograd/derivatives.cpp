// Derivatives. The logits' first derivative in reverse mode runs fused. Everything else is a
// formula in ATen ops, which autograd then differentiates to any order.
#include "autograd/node.h"
#include "ops/formulas.h"

namespace softmax_ext {
namespace {

using c10::DispatchKeySet;
using torch::autograd::compute_requires_grad;

bool has_tangent(const auto&... tensors) {
  return (torch::autograd::isFwGradDefined(tensors) || ...);
}

// Whether any tensor among the arguments is, in either mode.
bool is_differentiated(const auto&... arguments) {
  const auto test = []<class T>(const T& argument) {
    if constexpr (std::is_same_v<T, Tensor> || std::is_same_v<T, optional<Tensor>>) {
      return compute_requires_grad(argument) || has_tangent(argument);
    }
    return false;
  };
  return (test(arguments) || ...);
}

// A backward op runs fused unless it is itself differentiated.
template <const auto& Op, auto Formula>
Tensor fused_or_formula(DispatchKeySet keys, auto... arguments) {
  return is_differentiated(arguments...) ? Formula(Op.unpack(arguments...))
                                         : Op.below_autograd(keys, arguments...);
}

struct SoftmaxRule {
  static variable_list backward(const Tensor& grad, int64_t wanted, const Tensor& output,
                                int64_t dims, ScalarType dtype, bool log, const auto&... fields) {
    if (!grad.defined()) return variable_list(2);
    const auto gradient = [&](ScalarType result, const Load& load) {
      return load.append_to(ops::softmax_backward, grad, output, members(dims), result, log);
    };
    const Load load{fields...};
    const bool input_wanted = wanted & 1, mask_wanted = wanted & 2;
    if (!mask_wanted) return {gradient(dtype, load), {}};
    // A float mask's gradient is that of the logits, which the engine sums to the mask's shape.
    const Tensor logits = gradient(compute_type(grad.scalar_type()),
                                   {.is_causal = load.is_causal, .safe = load.safe});
    return {input_wanted ? formulas::scaled(logits, load).to(dtype) : Tensor(), logits};
  }
};

void set_tangent(const Tensor& output, const Softmax& call) {
  const optional<Tensor>& mask = call.options.load.mask;
  const Tensor tangent =
      formulas::softmax_tangent(output, call.input._fw_grad(/*level=*/0),
                                mask ? mask->_fw_grad(/*level=*/0) : Tensor(), call.options);
  output._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

// Gives `output` the derivatives of the call.
void record_softmax(const Tensor& output, const Softmax& call) {
  const Tensor& input = call.input;
  auto [dims, dtype, log, load] = call.options;
  BackwardNode* node = nullptr;
  if (compute_requires_grad(input, load.mask)) {
    node = BackwardNode::attach(log ? "LogSoftmaxExtBackward" : "SoftmaxExtBackward", output, input,
                                load.mask);
  }
  if (has_tangent(input, load.mask)) set_tangent(output, call);
  if (!node) return;
  // After a narrowing cast, the gradient is rounded too. The engine then widens it.
  if (widens(input.scalar_type(), dtype)) dtype = input.scalar_type();
  if (!is_boolean(load.mask)) load.mask.reset();  // What was added has no part in the gradient.
  load.append_to([node](const auto&... values) { node->save<SoftmaxRule>(values...); }, output,
                 static_cast<int64_t>(dims), dtype, log);
}

template <const auto& Op>
Tensor softmax(DispatchKeySet keys, auto... arguments) {
  if (!is_differentiated(arguments...)) return Op.below_autograd(keys, arguments...);
  const Softmax call = Op.unpack(arguments...);
  // A graph that was traced with a constant scale may be run with a learned one.
  if (const auto& [dims, dtype, log, load] = call.options; is_differentiated(load.row_scale)) {
    const auto& [scale, mask, is_causal, safe, row_scale] = load;
    const auto all = std::tuple(call.input, members(dims), dtype, row_scale, mask, is_causal, safe,
                                call.memory_format);
    return log ? std::apply(ops::log_softmax_tensor_scale, all)
               : std::apply(ops::softmax_tensor_scale, all);
  }
  Tensor output = Op.below_autograd(keys, arguments...);
  record_softmax(output, call);
  return output;
}

struct LossRule {
  static variable_list backward(const Tensor& grad, int64_t wanted, const auto&... saved) {
    variable_list gradients(2);
    if (!grad.defined()) return gradients;
    if (wanted & 1) gradients[0] = ops::loss_backward(grad, saved..., 0, {});
    if (wanted & 2)
      gradients[1] = formulas::target_gradient(ops::loss_backward.unpack(grad, saved..., 0, {}));
    return gradients;
  }
};

LossResults loss_forward(DispatchKeySet keys, auto... arguments) {
  const auto& op = ops::loss_forward;
  if (!is_differentiated(arguments...)) return op.below_autograd(keys, arguments...);
  const Loss loss = op.unpack(arguments...);
  if (has_tangent(loss.input, loss.target) || is_differentiated(loss.weight) || loss.is_shard()) {
    return formulas::loss_forward(loss);
  }
  LossResults results = op.below_autograd(keys, arguments...);
  const auto& [output, stats, divisor] = results;
  BackwardNode* node =
      BackwardNode::attach("CrossEntropyExtBackward", output, loss.input, loss.target);
  node->save<LossRule>(loss.input, loss.target, loss.weight, stats, divisor, loss.ignore_index,
                       loss.reduction, loss.smoothing);
  return results;
}

struct SoftmaxOutputRule {
  static variable_list backward(const Tensor& head, int64_t, const Tensor& saved, bool is_data,
                                const Tensor& label, auto... fields) {
    const LabelRule rule{fields...};
    if (rule.out_grad && !head.defined()) return variable_list(1);
    return {formulas::label_gradient(head, saved, is_data, label, rule)};
  }
};

Tensor labelled_softmax(DispatchKeySet keys, const Tensor& data, const Tensor& label,
                        auto... fields) {
  Tensor output = ops::labelled_softmax.below_autograd(keys, data, label, fields...);
  if (!is_differentiated(data)) return output;
  const Softmax call = check_softmax(data, LabelRule{fields...}.dim, {}, /*log=*/false);
  if (compute_requires_grad(data)) {
    // A 16-bit output has lost the digits that p - 1 needs. And a second derivative needs a p with
    // the history of a true softmax, which an alias cannot have in an outer transform.
    const bool is_data = data.element_size() < 4 || has_tangent(data) ||
                         data.key_set().has_any(c10::functorch_transforms_ks);
    const Tensor saved = is_data ? data : output.detach();
    if (!is_data) record_softmax(saved, call);
    BackwardNode* node = BackwardNode::attach("SoftmaxOutputExtBackward", output, data);
    node->save<SoftmaxOutputRule>(
        saved, is_data, label.dim() < data.dim() ? label.to(at::kLong) : label, fields...);
  }
  if (has_tangent(data)) set_tangent(output, call);
  return output;
}

const Kernels derivatives({DispatchKey::Autograd}, [](torch::Library& library) {
  ops::softmax.implement_autograd(library, softmax<ops::softmax>);
  ops::log_softmax.implement_autograd(library, softmax<ops::log_softmax>);
  ops::softmax_forward.implement_autograd(library, softmax<ops::softmax_forward>);
  ops::softmax_backward.implement_autograd(
      library, fused_or_formula<ops::softmax_backward, formulas::softmax_backward>);
  ops::loss_forward.implement_autograd(library, loss_forward);
  ops::loss_backward.implement_autograd(
      library, fused_or_formula<ops::loss_backward, formulas::loss_backward>);
  ops::labelled_softmax.implement_autograd(library, labelled_softmax);
});

}  // namespace
}  // namespace softmax_ext
