// Derivatives. The logits' first derivative in reverse mode runs fused. Everything else is a
// formula in ATen ops, which autograd then differentiates to any order.
#include "autograd.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "backend.h"
#include "label_rule.h"
#include "node.h"
#include "peek.h"

namespace softmax_ext {
namespace {

using c10::DispatchKeySet;
using c10::IValue;
using torch::autograd::collect_next_edges;
using torch::autograd::compute_requires_grad;

template <class... Tensors>
bool has_tangent(const Tensors&... tensors) {
  return (torch::autograd::isFwGradDefined(tensors) || ...);
}

template <class... Tensors>
bool is_differentiated(const Tensors&... tensors) {
  return compute_requires_grad(tensors...) || has_tangent(tensors...);
}

optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? optional(tensor) : std::nullopt;
}

template <class Op, class... Arguments>
auto below_autograd(const Op& op, DispatchKeySet keys, Arguments&&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_ADInplaceOrView_keyset,
                       std::forward<Arguments>(arguments)...);
}

struct SoftmaxRule {
  enum { kOutput, kMask, kTensors };
  enum { kDims, kInputDtype, kLog, kScale, kIsCausal, kSafe, kSettings };

  static std::string name(const IValue* settings) {
    return settings[kLog].toBool() ? "LogSoftmaxExtBackward" : "SoftmaxExtBackward";
  }

  static variable_list backward(const Tensor& grad, const std::array<Tensor, kTensors>& tensors,
                                const IValue* settings, int64_t wanted) {
    if (!grad.defined()) return variable_list(2);
    const auto gradient = [&](ScalarType dtype, const optional<Scalar>& scale) {
      return ops::softmax_backward().call(grad, tensors[kOutput], members(settings[kDims].toInt()),
                                          dtype, settings[kLog].toBool(), scale,
                                          if_defined(tensors[kMask]), settings[kIsCausal].toBool(),
                                          settings[kSafe].toBool());
    };
    const ScalarType dtype = settings[kInputDtype].toScalarType();
    const auto scale = settings[kScale].toOptional<Scalar>();
    const bool input_wanted = wanted & 1, mask_wanted = wanted & 2;
    if (!mask_wanted) return {gradient(dtype, scale), {}};
    // A float mask's gradient is that of the logits, which the engine sums to the mask's shape.
    const Tensor logits = gradient(compute_type(grad.scalar_type()), {});
    return {input_wanted ? (scale ? logits * *scale : logits).to(dtype) : Tensor(), logits};
  }
};

void set_tangent(const Tensor& output, const Tensor& input, const Options& options) {
  const Tensor mask_tangent = options.mask ? options.mask->_fw_grad(/*level=*/0) : Tensor();
  output._set_fw_grad(
      formulas::softmax_tangent(output, input._fw_grad(/*level=*/0), mask_tangent, options),
      /*level=*/0, /*is_inplace_op=*/false);
}

// Gives `output` the derivatives of a softmax of `input`.
void record_softmax(const Tensor& output, const Tensor& input, const Options& options) {
  BackwardNode<SoftmaxRule>* node = nullptr;
  if (compute_requires_grad(input, options.mask)) {
    // After a narrowing cast, the gradient is rounded too. The engine then widens it.
    const ScalarType input_dtype =
        widens(input.scalar_type(), options.dtype) ? input.scalar_type() : options.dtype;
    node = BackwardNode<SoftmaxRule>::attach(
        output, collect_next_edges(input, options.mask),
        {static_cast<int64_t>(options.dims), input_dtype, options.log, options.scale,
         options.is_causal, options.safe});
  }
  if (has_tangent(input, options.mask)) set_tangent(output, input, options);
  if (node) {
    node->save(SoftmaxRule::kOutput, output, /*is_output=*/true);
    if (is_boolean(options.mask)) node->save(SoftmaxRule::kMask, options.mask);
    node->announce();
  }
}

template <bool Log>
Tensor softmax(DispatchKeySet keys, const Tensor& input, IntArrayRef dim,
               optional<ScalarType> dtype, const optional<Scalar>& scale,
               const optional<Tensor>& mask, bool is_causal, optional<bool> safe,
               optional<MemoryFormat> memory_format) {
  Tensor output = below_autograd(ops::softmax<Log>(), keys, input, dim, dtype, scale, mask,
                                 is_causal, safe, memory_format);
  if (is_differentiated(input, mask)) {
    record_softmax(
        output, input,
        check_softmax(Log, input, dim, dtype, scale, mask, is_causal, safe, memory_format));
  }
  return output;
}

Tensor softmax_backward(DispatchKeySet keys, const Tensor& grad, const Tensor& output,
                        IntArrayRef dim, ScalarType input_dtype, bool log,
                        const optional<Scalar>& scale, const optional<Tensor>& mask, bool is_causal,
                        bool safe) {
  if (is_differentiated(grad, output)) {
    return formulas::softmax_backward(
        grad, output,
        check_softmax_backward(grad, output, dim, input_dtype, log, scale, mask, is_causal, safe));
  }
  return below_autograd(ops::softmax_backward(), keys, grad, output, dim, input_dtype, log, scale,
                        mask, is_causal, safe);
}

struct LearnedScaleRule {
  enum { kInput, kScale, kMask, kTensors };
  enum { kDims, kLog, kIsCausal, kSafe, kSettings };

  static std::string name(const IValue*) { return "ScaledSoftmaxExtBackward"; }

  static variable_list backward(const Tensor& grad, const std::array<Tensor, kTensors>& tensors,
                                const IValue* settings, int64_t wanted) {
    if (!grad.defined()) return variable_list(3);
    check_storage("softmax", "grad", grad);
    const Tensor &input = tensors[kInput], &scale = tensors[kScale];
    const optional<Tensor> mask = if_defined(tensors[kMask]),
                           keep = is_boolean(mask) ? mask : std::nullopt;
    const at::DimVector dims = members(settings[kDims].toInt());
    const bool log = settings[kLog].toBool(), is_causal = settings[kIsCausal].toBool(),
               safe = settings[kSafe].toBool();
    const auto& softmax = log ? ops::softmax<true, Tensor>() : ops::softmax<false, Tensor>();
    const Tensor output = softmax.call(input, dims, at::kFloat, scale, mask, is_causal, safe, {});

    // Unless this pass is itself recorded, one buffer serves for both widened tensors.
    const bool is_plain =
        !at::GradMode::is_enabled() && can_peek(grad) && can_peek(output) && !has_tangent(grad);
    const Tensor wide =
        is_plain ? backend_for(output).allocate(output, at::kFloat, /*preserve=*/true).copy_(grad)
                 : grad.to(at::kFloat);
    const auto gradient = [&](ScalarType dtype, const optional<Scalar>& factor) {
      return ops::softmax_backward().call(wide, output, dims, dtype, log, factor, keep, is_causal,
                                          safe);
    };
    const Tensor logits = gradient(at::kFloat, {});
    variable_list gradients{{}, {}, wanted & 4 ? logits : Tensor()};
    if (wanted & 1)
      gradients[0] = is_plain ? gradient(input.scalar_type(), scale.item()) : logits * scale;
    if (is_plain) gradients[1] = wide.copy_(input).mul_(logits).sum();
    if (!is_plain || !is_known_finite(gradients[1])) {
      const Tensor visible = formulas::hide(input, {.mask = keep, .is_causal = is_causal}, 0);
      gradients[1] = (at::where(visible.isinf(), 0, visible) * logits).sum();
    }
    gradients[1] = gradients[1].reshape_as(scale);
    return gradients;
  }
};

struct LossRule {
  enum { kInput, kTarget, kWeight, kStats, kDivisor, kTensors };
  enum { kIgnoreIndex, kReduction, kSmoothing, kSettings };

  static std::string name(const IValue*) { return "CrossEntropyExtBackward"; }

  static variable_list backward(const Tensor& grad, const std::array<Tensor, kTensors>& tensors,
                                const IValue* settings, int64_t wanted) {
    variable_list gradients(2);
    if (!grad.defined()) return gradients;
    const auto& [input, target, given_weight, stats, divisor] = tensors;
    const optional<Tensor> weight = if_defined(given_weight);
    const int64_t ignore_index = settings[kIgnoreIndex].toInt(),
                  reduction = settings[kReduction].toInt();
    const double smoothing = settings[kSmoothing].toDouble();
    if (wanted & 1) {
      gradients[0] = ops::loss_backward().call(grad, input, target, weight, stats, divisor,
                                               ignore_index, reduction, smoothing, 0, {});
    }
    if (wanted & 2) {
      const Loss loss = check_loss(input, target, weight, ignore_index, reduction, smoothing,
                                   stats.scalar_type(), 0, {});
      gradients[1] = formulas::target_gradient(formulas::row_gradient(grad, divisor, loss), loss);
    }
    return gradients;
  }
};

LossResults loss_forward_formula(const Tensor& input, const Tensor& target,
                                 const optional<Tensor>& weight, int64_t ignore_index,
                                 int64_t reduction, double label_smoothing, ScalarType dtype,
                                 SymInt first_class, optional<SymInt> classes) {
  return formulas::loss_forward(check_loss(input, target, weight, ignore_index, reduction,
                                           label_smoothing, dtype, first_class, classes));
}

Tensor loss_backward_formula(const Tensor& grad, const Tensor& input, const Tensor& target,
                             const optional<Tensor>& weight, const Tensor& stats,
                             const Tensor& divisor, int64_t ignore_index, int64_t reduction,
                             double label_smoothing, SymInt first_class, optional<SymInt> classes) {
  return formulas::loss_backward(
      grad, check_loss_backward(grad, input, target, weight, stats, divisor, ignore_index,
                                reduction, label_smoothing, first_class, classes));
}

LossResults loss_forward(DispatchKeySet keys, const Tensor& input, const Tensor& target,
                         const optional<Tensor>& weight, int64_t ignore_index, int64_t reduction,
                         double label_smoothing, ScalarType dtype, SymInt first_class,
                         optional<SymInt> classes) {
  const bool reverse = compute_requires_grad(input, target);
  if (has_tangent(input, target) || is_differentiated(weight) || (reverse && classes)) {
    return loss_forward_formula(input, target, weight, ignore_index, reduction, label_smoothing,
                                dtype, first_class, classes);
  }
  LossResults results =
      below_autograd(ops::loss_forward(), keys, input, target, weight, ignore_index, reduction,
                     label_smoothing, dtype, first_class, classes);
  if (reverse) {
    const auto& [loss, stats, divisor] = results;
    auto* node = BackwardNode<LossRule>::attach(loss, collect_next_edges(input, target),
                                                {ignore_index, reduction, label_smoothing});
    node->save(LossRule::kInput, input);
    node->save(LossRule::kTarget, target);
    node->save(LossRule::kWeight, weight);
    node->save(LossRule::kStats, stats);
    node->save(LossRule::kDivisor, divisor);
    node->announce();
  }
  return results;
}

Tensor loss_backward(DispatchKeySet keys, const Tensor& grad, const Tensor& input,
                     const Tensor& target, const optional<Tensor>& weight, const Tensor& stats,
                     const Tensor& divisor, int64_t ignore_index, int64_t reduction,
                     double label_smoothing, SymInt first_class, optional<SymInt> classes) {
  if (is_differentiated(grad, input, target, weight)) {
    return loss_backward_formula(grad, input, target, weight, stats, divisor, ignore_index,
                                 reduction, label_smoothing, first_class, classes);
  }
  return below_autograd(ops::loss_backward(), keys, grad, input, target, weight, stats, divisor,
                        ignore_index, reduction, label_smoothing, first_class, classes);
}

struct SoftmaxOutputRule {
  enum { kSaved, kLabel, kTensors };
  enum {
    kDim,
    kBatchDims,
    kGradScale,
    kIgnoreLabel,
    kUseIgnore,
    kNormalization,
    kAlpha,
    kOutGrad,
    kIsData,
    kSettings
  };

  static std::string name(const IValue*) { return "SoftmaxOutputExtBackward"; }

  static variable_list backward(const Tensor& head, const std::array<Tensor, kTensors>& tensors,
                                const IValue* settings, int64_t) {
    const bool uses_head = settings[kOutGrad].toBool();
    if (uses_head && !head.defined()) return variable_list(1);
    const LabelRule rule{settings[kDim].toInt(),          settings[kBatchDims].toInt(),
                         settings[kGradScale].toDouble(), settings[kIgnoreLabel].toInt(),
                         settings[kUseIgnore].toBool(),   settings[kNormalization].toInt(),
                         settings[kAlpha].toDouble(),     uses_head};
    return {
        label_gradient(head, tensors[kSaved], settings[kIsData].toBool(), tensors[kLabel], rule)};
  }
};

Tensor labelled_softmax(DispatchKeySet keys, const Tensor& data, const Tensor& label, int64_t dim,
                        int64_t batch_dims, double grad_scale, int64_t ignore_label,
                        bool use_ignore, int64_t normalization, double smooth_alpha,
                        bool out_grad) {
  Tensor output =
      below_autograd(ops::labelled_softmax(), keys, data, label, dim, batch_dims, grad_scale,
                     ignore_label, use_ignore, normalization, smooth_alpha, out_grad);
  if (!is_differentiated(data)) return output;
  const Options options = check_softmax(false, data, dim, {}, {}, {}, false, {}, {});
  if (compute_requires_grad(data)) {
    // A 16-bit output has lost the digits that p - 1 needs. And a second derivative needs a p with
    // the history of a true softmax, which an alias cannot have in an outer transform.
    const bool is_data = data.element_size() < 4 || has_tangent(data) ||
                         data.key_set().has_any(c10::functorch_transforms_ks);
    const Tensor saved = is_data ? data : output.detach();
    if (!is_data) record_softmax(saved, data, options);
    auto* node = BackwardNode<SoftmaxOutputRule>::attach(
        output, collect_next_edges(data),
        {dim, batch_dims, grad_scale, ignore_label, use_ignore, normalization, smooth_alpha,
         out_grad, is_data});
    node->save(SoftmaxOutputRule::kSaved, saved);
    node->save(SoftmaxOutputRule::kLabel, label.dim() < data.dim() ? label.to(at::kLong) : label);
    node->announce();
  }
  if (has_tangent(data)) set_tangent(output, data, options);
  return output;
}

}  // namespace

void record_learned_scale(const Tensor& output, const Tensor& input, const Tensor& scale,
                          const Options& options) {
  // A float mask is otherwise never saved, so its owner may write to it.
  const optional<Tensor> mask =
      options.mask && !is_boolean(options.mask) ? options.mask->clone() : options.mask;
  auto* node = BackwardNode<LearnedScaleRule>::attach(
      output, collect_next_edges(input, scale, mask),
      {static_cast<int64_t>(options.dims), options.log, options.is_causal, options.safe});
  node->save(LearnedScaleRule::kInput, input);
  node->save(LearnedScaleRule::kScale, scale);
  node->save(LearnedScaleRule::kMask, mask);
  node->announce();
}

TORCH_LIBRARY_IMPL(softmax_ext, Autograd, library) {
  library.impl("softmax", TORCH_FN(softmax<false>));
  library.impl("log_softmax", TORCH_FN(softmax<true>));
  library.impl("_softmax_backward", TORCH_FN(softmax_backward));
  library.impl("_cross_entropy_forward", TORCH_FN(loss_forward));
  library.impl("_cross_entropy_backward", TORCH_FN(loss_backward));
  library.impl("_labelled_softmax", TORCH_FN(labelled_softmax));
}

// Under vmap the loss is its formula, around the batched log-softmax.
TORCH_LIBRARY_IMPL(softmax_ext, FuncTorchBatchedDecomposition, library) {
  library.impl("_cross_entropy_forward", TORCH_FN(loss_forward_formula));
  library.impl("_cross_entropy_backward", TORCH_FN(loss_backward_formula));
}

}  // namespace softmax_ext
