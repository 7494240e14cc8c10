// Cross-entropy below autograd: from checked arguments to a back end.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty_like.h>

#include "ops/backend.h"

namespace softmax_ext {
namespace {

// A loss in the form that kernels take.
class Route {
 public:
  explicit Route(const Loss& loss)
      : backend(backend_for(loss.input)),
        input(logits_for(backend, loss)),
        lines(input, DimSet{1} << loss.class_dim()),
        target_(loss.has_probabilities() ? readable(lines, loss.target, input)
                                         : in_order(loss.target)) {
    if (loss.weight) weight_ = loss.weight->contiguous();
  }

  LossTensors tensors(const Tensor& stats) const { return {input, target_, weight_, stats}; }

  // For a tensor with an element a line: itself if it follows the lines' order, or room that does.
  Tensor room_for(const Tensor& tensor) const {
    if (lines.are_in_order() && tensor.is_contiguous()) return tensor;
    const at::DimVector strides = lines.strides_in_order(tensor);
    if (tensor.strides() == strides) return tensor;
    return backend.allocate(tensor, tensor.sizes(), tensor.scalar_type())
        .as_strided_(tensor.sizes(), strides);
  }
  Tensor in_order(const Tensor& tensor) const { return moved_to(room_for(tensor), tensor); }

  const Backend& backend;
  const Tensor input;
  const Lines lines;

 private:
  static Tensor logits_for(const Backend& backend, const Loss& loss) {
    const Tensor& input = loss.input;
    if (backend.can_read(Lines(input, DimSet{1} << loss.class_dim()), input)) return input;
    return moved_to(backend.allocate(input, input.scalar_type(), /*preserve=*/false), input);
  }

  Tensor target_;
  optional<Tensor> weight_;
};

// Room for the peaks and the log-sums. Each lies in the input's dim order, as kernels meet them.
template <By Means>
Tensor empty_stats(const Loss& loss) {
  const Tensor& input = loss.input;
  const ScalarType dtype = compute_type(loss.dtype);
  auto sizes = loss.row_sizes();
  sizes.insert(sizes.begin(), 2);
  const Tensor stats = Means == By::kKernels ? backend_for(input).allocate(
                                                   input, C10_AS_INTARRAYREF_SLOW(sizes), dtype)
                                             : input.new_empty_symint(sizes, dtype);
  if (input.dim() < 3 || input.is_contiguous_or_false() || input.sym_size(1).maybe_as_int() == 0)
    return stats;
  const Tensor rows = at::empty_like(input.select(1, 0));
  c10::SymDimVector strides(rows.sym_strides().begin(), rows.sym_strides().end());
  strides.insert(strides.begin(), rows.sym_numel());
  return stats.as_strided__symint(sizes, strides);
}

template <By Means>
LossResults loss_forward(const Loss& loss) {
  const Tensor &input = loss.input, &target = loss.target;
  if constexpr (Means == By::kFormula) {
    const auto [result, stats, divisor] = formulas::loss_forward(loss);
    return {result, empty_stats<Means>(loss).copy_(stats), divisor};
  }

  Tensor stats = empty_stats<Means>(loss);
  if (Means == By::kKernels && input.numel() > 0) {
    const Route route(loss);
    const Tensor room = route.room_for(stats);
    auto [result, divisor] = route.backend.cross_entropy(route.lines, route.tensors(room), loss);
    return {result.contiguous(), moved_to(std::move(stats), room), std::move(divisor)};
  }
  if (Means == By::kKernels && !loss.has_probabilities() && target.numel() > 0) {
    constexpr auto kMessage = "cross_entropy: a target is out of bounds for 0 classes";
    const Tensor ignored = target.eq(loss.ignore_index).all();
    if (!ignored.is_cpu()) at::_assert_async(ignored, kMessage);
    TORCH_CHECK_INDEX(!ignored.is_cpu() || ignored.item<bool>(), kMessage);
  }
  const Tensor rows = input.new_zeros_symint(loss.row_sizes(), stats.scalar_type());
  const auto [result, divisor] = formulas::reduce_losses(rows, rows, loss);
  return {result, stats.zero_(), divisor};
}

template <By Means>
Tensor loss_backward(const LossBackward& call) {
  const auto& [grad, stats, divisor, loss] = call;
  const Tensor& input = loss.input;
  if constexpr (Means != By::kKernels) {
    Tensor result = at::empty_like(input);
    return Means == By::kFormula ? result.copy_(formulas::loss_backward(call)) : result;
  }
  const Tensor result = backend_for(input).allocate(input, input.scalar_type(), /*preserve=*/true);
  if (result.numel() == 0) return result;
  const Route route(loss);
  const Tensor room = route.backend.can_read(route.lines, result)
                          ? result
                          : route.lines.regrouped(result.scalar_type());
  route.backend.cross_entropy_backward(route.lines, room,
                                       grad.dim() > 0 ? route.in_order(grad) : grad, divisor,
                                       route.tensors(route.in_order(stats)), loss);
  return moved_to(result, room);
}

template <By Means>
void implement(torch::Library& library) {
  ops::loss_forward.implement_unpacked<loss_forward<Means>>(library);
  ops::loss_backward.implement_unpacked<loss_backward<Means>>(library);
}

const Kernels fused({DispatchKey::CPU, DispatchKey::CUDA}, implement<By::kKernels>);
const Kernels meta({DispatchKey::Meta}, implement<By::kShapeAlone>);
const Kernels elsewhere({DispatchKey::CompositeExplicitAutograd}, implement<By::kFormula>);

// Under vmap the loss is its formula, around the batched log-softmax.
const Kernels batched({DispatchKey::FuncTorchBatchedDecomposition}, [](torch::Library& library) {
  ops::loss_forward.implement_unpacked<formulas::loss_forward>(library);
  ops::loss_backward.implement_unpacked<formulas::loss_backward>(library);
});

}  // namespace
}  // namespace softmax_ext
