// The registered ops, as C++ calls them through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace softmax_ext {

using at::IntArrayRef;
using at::MemoryFormat;
using at::Scalar;
using at::ScalarType;
using at::Tensor;
using c10::SymInt;
using std::optional;

// The loss, each row's peak and log-sum, and what a mean divides by.
using LossResults = std::tuple<Tensor, Tensor, Tensor>;

template <class Scale>
using SoftmaxOp = Tensor(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                         const optional<Scale>& scale, const optional<Tensor>& mask, bool is_causal,
                         optional<bool> safe, optional<MemoryFormat> memory_format);
using SoftmaxBackwardOp = Tensor(const Tensor& grad, const Tensor& output, IntArrayRef dim,
                                 ScalarType input_dtype, bool log, const optional<Scalar>& scale,
                                 const optional<Tensor>& mask, bool is_causal, bool safe);
using CrossEntropyOp = Tensor(const Tensor& input, const Tensor& target,
                              const optional<Tensor>& weight, int64_t ignore_index,
                              std::string_view reduction, double label_smoothing,
                              optional<ScalarType> dtype);
using LossForwardOp = LossResults(const Tensor& input, const Tensor& target,
                                  const optional<Tensor>& weight, int64_t ignore_index,
                                  int64_t reduction, double label_smoothing, ScalarType dtype,
                                  SymInt first_class, optional<SymInt> classes);
using LossBackwardOp = Tensor(const Tensor& grad, const Tensor& input, const Tensor& target,
                              const optional<Tensor>& weight, const Tensor& stats,
                              const Tensor& divisor, int64_t ignore_index, int64_t reduction,
                              double label_smoothing, SymInt first_class, optional<SymInt> classes);
using SoftmaxOutputOp = Tensor(const Tensor& data, const Tensor& label, double grad_scale,
                               double ignore_label, bool use_ignore, bool multi_output,
                               bool preserve_shape, std::string_view normalization, bool out_grad,
                               double smooth_alpha);
using LabelledSoftmaxOp = Tensor(const Tensor& data, const Tensor& label, int64_t dim,
                                 int64_t batch_dims, double grad_scale, int64_t ignore_label,
                                 bool use_ignore, int64_t normalization, double smooth_alpha,
                                 bool out_grad);

namespace ops {

template <class Signature>
auto find(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

template <bool Log, class Scale = Scalar>
const auto& softmax() {
  static const auto op =
      find<SoftmaxOp<Scale>>(Log ? "softmax_ext::log_softmax" : "softmax_ext::softmax",
                             std::is_same_v<Scale, Tensor> ? "tensor_scale" : "");
  return op;
}

inline const auto& softmax_backward() {
  static const auto op = find<SoftmaxBackwardOp>("softmax_ext::_softmax_backward");
  return op;
}

inline const auto& cross_entropy() {
  static const auto op = find<CrossEntropyOp>("softmax_ext::cross_entropy");
  return op;
}

inline const auto& loss_forward() {
  static const auto op = find<LossForwardOp>("softmax_ext::_cross_entropy_forward");
  return op;
}

inline const auto& loss_backward() {
  static const auto op = find<LossBackwardOp>("softmax_ext::_cross_entropy_backward");
  return op;
}

inline const auto& softmax_output() {
  static const auto op = find<SoftmaxOutputOp>("softmax_ext::softmax_output");
  return op;
}

inline const auto& labelled_softmax() {
  static const auto op = find<LabelledSoftmaxOp>("softmax_ext::_labelled_softmax");
  return op;
}

}  // namespace ops
}  // namespace softmax_ext
