// Cross-entropy below autograd: from checked arguments to a back end.

#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "backend.h"
#include "formulas.h"

namespace softmax_ext {
namespace {

Tensor contiguous_as(const Tensor& tensor, ScalarType dtype) {
  return (tensor.scalar_type() == dtype ? tensor : tensor.to(dtype)).contiguous();
}

// Calls launch(backend, lines, tensors) with the loss in the form that kernels take.
template <class Launch>
auto route(const Loss& loss, const Tensor& stats, const Launch& launch) {
  const Backend& backend = backend_for(loss.input);
  const DimSet dims = DimSet{1} << loss.class_dim();
  const Tensor input = backend.can_read_logits(Lines(loss.input, dims), loss.input)
                           ? loss.input
                           : loss.input.contiguous();
  const Lines lines(input, dims);
  Tensor target = loss.target;
  if (!loss.has_probabilities()) {
    target = contiguous_as(target, at::kLong);
  } else if (!backend.can_read(lines, target)) {
    target = backend.allocate(input, target.scalar_type(), /*preserve=*/true).copy_(target);
  }
  optional<Tensor> weight;
  if (loss.weight) weight = contiguous_as(*loss.weight, stats.scalar_type());
  return launch(backend, lines, LossTensors{input, target, weight, stats});
}

template <By Means>
LossResults loss_forward(const Tensor& input, const Tensor& target, const optional<Tensor>& weight,
                         int64_t ignore_index, int64_t reduction, double label_smoothing,
                         ScalarType dtype, SymInt first_class, optional<SymInt> classes) {
  const Loss loss = check_loss(input, target, weight, ignore_index, reduction, label_smoothing,
                               dtype, std::move(first_class), std::move(classes));
  if constexpr (Means == By::kFormula) return formulas::loss_forward(loss);

  auto sizes = loss.row_sizes();
  sizes.insert(sizes.begin(), 2);
  const auto with_stats = [](const Tensor& stats, std::pair<Tensor, Tensor> reduced) {
    return LossResults{std::move(reduced.first), stats, std::move(reduced.second)};
  };
  if (Means == By::kKernels && input.numel() > 0) {
    const Tensor stats =
        backend_for(input).allocate(input, C10_AS_INTARRAYREF_SLOW(sizes), compute_type(dtype));
    return with_stats(
        stats, route(loss, stats,
                     [&](const Backend& backend, const Lines& lines, const LossTensors& tensors) {
      return backend.cross_entropy(lines, tensors, loss);
    }));
  }
  const auto zeros = [&](c10::SymIntArrayRef sizes) {
    return input.new_zeros_symint(sizes, compute_type(dtype));
  };
  if constexpr (Means == By::kKernels) {
    TORCH_CHECK_INDEX(loss.has_probabilities() || target.eq(ignore_index).all().item<bool>(),
                      "cross_entropy: a target is out of bounds for 0 classes");
  }
  const Tensor rows = zeros(loss.row_sizes());
  return with_stats(zeros(sizes), formulas::reduce_losses(rows, rows, loss));
}

template <By Means>
Tensor loss_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                     const optional<Tensor>& weight, const Tensor& stats, const Tensor& divisor,
                     int64_t ignore_index, int64_t reduction, double label_smoothing,
                     SymInt first_class, optional<SymInt> classes) {
  const Loss loss =
      check_loss_backward(grad, input, target, weight, stats, divisor, ignore_index, reduction,
                          label_smoothing, std::move(first_class), std::move(classes));
  if constexpr (Means != By::kKernels) {
    Tensor result = at::empty_like(input);
    return Means == By::kFormula ? result.copy_(formulas::loss_backward(grad, loss)) : result;
  }
  const Tensor result = backend_for(input).allocate(input, input.scalar_type(), /*preserve=*/true);
  if (result.numel() == 0) return result;
  const Tensor rows = formulas::row_gradient(grad, divisor, loss).contiguous();
  route(loss, stats.contiguous(),
        [&](const Backend& backend, const Lines& lines, const LossTensors& tensors) {
    const Tensor target = backend.can_read(lines, result) ? result : at::empty_like(tensors.input);
    backend.cross_entropy_backward(lines, target, rows, tensors, loss);
    if (!target.is_same(result)) result.copy_(target);
  });
  return result;
}

template <By Means>
void implement(torch::Library& library) {
  library.impl("_cross_entropy_forward", TORCH_FN(loss_forward<Means>));
  library.impl("_cross_entropy_backward", TORCH_FN(loss_backward<Means>));
}

}  // namespace

TORCH_LIBRARY_IMPL(softmax_ext, CPU, library) { implement<By::kKernels>(library); }
TORCH_LIBRARY_IMPL(softmax_ext, CUDA, library) { implement<By::kKernels>(library); }
TORCH_LIBRARY_IMPL(softmax_ext, Meta, library) { implement<By::kShapeAlone>(library); }
TORCH_LIBRARY_IMPL(softmax_ext, CompositeExplicitAutograd, library) {
  implement<By::kFormula>(library);
}

}  // namespace softmax_ext
