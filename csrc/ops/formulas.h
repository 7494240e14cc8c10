// The ops written in stock ATen ops. These serve the derivatives and masks that the kernels do not
// fuse, vmap of the loss, and devices with no kernel here.
#pragma once

#include "ops/schemas.h"

namespace softmax_ext::formulas {

// `values`, with `fill` wherever a boolean mask or causality hides an entry.
Tensor hide(const Tensor& values, const Load& load, double fill);

// `values` times the scale, which is also the derivative of the logits.
Tensor scaled(const Tensor& values, const Load& load);

// input * scale + mask in the compute type, with hidden entries at -inf.
Tensor logits(const Softmax& call);

Tensor softmax(const Softmax& call);
Tensor softmax_backward(const SoftmaxBackward& call);
// Either tangent may be undefined.
Tensor softmax_tangent(const Tensor& output, const Tensor& input_tangent,
                       const Tensor& mask_tangent, const Options& options);

LossResults loss_forward(const Loss& loss);
Tensor loss_backward(const LossBackward& call);
// The gradient of a target of probabilities.
Tensor target_gradient(const LossBackward& call);

// The loss and its divisor, from each row's loss and weight.
std::pair<Tensor, Tensor> reduce_losses(const Tensor& losses, const Tensor& weights,
                                        const Loss& loss);

// The gradient of each row's loss, in the compute type. It has one element, or one a row.
Tensor row_gradient(const Tensor& grad, const Tensor& divisor, const Loss& loss);

// SoftmaxOutput's gradient: grad_scale * (p - target) / divisor, and with `out_grad` times `head`.
// `saved` is p, or with `is_data` the data. Classes are int64.
Tensor label_gradient(const Tensor& head, const Tensor& saved, bool is_data, const Tensor& label,
                      const LabelRule& rule);

}  // namespace softmax_ext::formulas
