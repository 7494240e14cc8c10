// The ops that are made of other ops, and what autocast does to the public ones.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include "ops/formulas.h"

namespace softmax_ext {
namespace {

// Inside a torch.func transform, a tensor does not show what an outer one wants of it.
bool may_be_differentiated(const Tensor& tensor) {
  return (tensor.requires_grad() && at::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined() ||
         tensor.key_set().has_any(c10::functorch_transforms_ks);
}

// logits * scale, where neither a hidden entry nor an infinite one gives the scale a NaN.
Tensor scale_logits(const Tensor& logits, const Tensor& scale, const Softmax& call) {
  const bool is_learned = may_be_differentiated(scale);
  if (!is_learned && !call.options.load.is_masked()) return logits * scale;
  if (has_host_values(logits)) {
    if (Tensor product = logits * scale; is_known_finite(product)) return product;
  }
  Tensor visible = formulas::hide(logits, call.options.load, 0);
  // A product takes the layout of its first factor, where hide() takes the mask's.
  if (call.memory_format == MemoryFormat::Preserve && !visible.is_same(logits)) {
    visible = at::ones_like(logits) * visible;
  }
  if (!is_learned) return visible * scale;
  // An infinite logit has no probability to gain or lose.
  const Tensor infinite = visible.isinf();
  return at::where(infinite, visible * scale.detach(), at::where(infinite, 0, visible) * scale);
}

// Whether kernels can take the scale as a `row_scale`. Nested tensors and DTensors have no rule for
// that, and neither has a 0-d CPU scale beside an input on another device.
bool can_fuse(const Tensor& scale, const Softmax& call) {
  const auto is_ordinary = [&](const Tensor& tensor) {
    return is_strided(tensor) && tensor.device() == call.input.device() &&
           !has_python_type(tensor, "DTensor");
  };
  return is_ordinary(call.input) && is_ordinary(scale) &&
         is_ordinary(call.options.load.mask.value_or(scale)) &&
         has_one_value_a_row(scale, call.input, call.options.dims);
}

// `WithNumber` is the overload that takes a number as its scale.
template <const auto& WithNumber>
Tensor softmax_tensor_scale(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                            const optional<Tensor>& scale, auto... rest) {
  if (!given(scale)) return WithNumber(input, dim, dtype, {}, rest...);
  const Softmax call = WithNumber.unpack(input, dim, dtype, {}, rest...);
  check_tensor_scale(call, *scale);
  const ScalarType result = call.options.dtype, compute = compute_type(result);
  const bool is_constant = !may_be_differentiated(*scale);
  if (is_constant && can_fuse(*scale, call)) {
    Load load = call.options.load;
    load.row_scale = scale->to(compute);
    return load.append_to(ops::softmax_forward, input, dim, result, call.options.log,
                          call.memory_format);
  }
  if (is_constant && has_host_values(*scale) && scale->numel() == 1) {
    return WithNumber(input, dim, dtype, scale->item(), rest...);
  }
  const Tensor scaled =
      scale_logits(readable_as(input, result).to(compute), scale->to(compute), call);
  return WithNumber(scaled, dim, {}, {}, rest...).to(result);
}

// Probabilities and their weights take part in type promotion, as they do in torch.
ScalarType loss_dtype(const Tensor& input, const Tensor& target, const optional<Tensor>& weight) {
  if (!input.is_floating_point() || !target.is_floating_point()) return input.scalar_type();
  const ScalarType dtype = c10::promoteTypes(input.scalar_type(), target.scalar_type());
  return given(weight) && weight->is_floating_point()
             ? c10::promoteTypes(dtype, weight->scalar_type())
             : dtype;
}

Tensor cross_entropy(const Tensor& input, const Tensor& target, const optional<Tensor>& weight,
                     int64_t ignore_index, std::string_view reduction, double label_smoothing,
                     optional<ScalarType> dtype) {
  check_not_nested("cross_entropy", "input", input);
  check_not_nested("cross_entropy", "target", target);
  check_storage("cross_entropy", "input", input);  // Before a cast reads it.
  const ScalarType result_dtype = dtype ? *dtype : loss_dtype(input, target, weight);
  // Like torch, take the one class of an unbatched input as a vector too.
  const bool wrapped = input.dim() == 1 && target.dim() == 1 && !target.is_floating_point() &&
                       target.sym_size(0) == 1;
  return std::get<0>(ops::loss_forward(
      readable_as(input, result_dtype), wrapped ? target.squeeze(0) : target, weight, ignore_index,
      check_choice("cross_entropy", "reduction", reduction, {"none", "mean", "sum"}),
      label_smoothing, result_dtype, 0, {}));
}

const Kernels composites(kComposite, [](torch::Library& library) {
  ops::softmax_tensor_scale.implement(library, softmax_tensor_scale<ops::softmax>);
  ops::log_softmax_tensor_scale.implement(library, softmax_tensor_scale<ops::log_softmax>);
  ops::logits.implement_unpacked<formulas::logits>(library);
  ops::cross_entropy.implement(library, cross_entropy);
});

// Autocast asks for float32, and leaves alone float64 and an explicit dtype.
optional<ScalarType> autocast_dtype(optional<ScalarType> dtype, ScalarType natural) {
  return dtype || !c10::isFloatingType(natural) ? dtype : compute_type(natural);
}

template <const auto& Op>
Tensor autocast_softmax(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                        auto... rest) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  return Op(input, dim, autocast_dtype(dtype, input.scalar_type()), rest...);
}

Tensor autocast_cross_entropy(const Tensor& input, const Tensor& target,
                              const optional<Tensor>& weight, int64_t ignore_index,
                              std::string_view reduction, double label_smoothing,
                              optional<ScalarType> dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  return ops::cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing,
                            autocast_dtype(dtype, loss_dtype(input, target, weight)));
}

Tensor autocast_softmax_output(const Tensor& data, const Tensor& label, auto... rest) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  check_storage("softmax_output", "data", data);
  const ScalarType dtype = autocast_dtype({}, data.scalar_type()).value_or(data.scalar_type());
  return ops::softmax_output(data.to(dtype), label, rest...);
}

const Kernels cpu_autocast({DispatchKey::AutocastCPU}, [](torch::Library& library) {
  ops::cross_entropy.implement(library, autocast_cross_entropy);
});

// The devices on which torch's own softmax is float32 under autocast.
constexpr DispatchKey kAccelerators[] = {DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU,
                                         DispatchKey::AutocastMPS, DispatchKey::AutocastMTIA,
                                         DispatchKey::AutocastMAIA};

const Kernels autocast(kAccelerators, [](torch::Library& library) {
  ops::softmax.implement(library, autocast_softmax<ops::softmax>);
  ops::log_softmax.implement(library, autocast_softmax<ops::log_softmax>);
  ops::softmax_tensor_scale.implement(library, autocast_softmax<ops::softmax_tensor_scale>);
  ops::log_softmax_tensor_scale.implement(library, autocast_softmax<ops::log_softmax_tensor_scale>);
  ops::cross_entropy.implement(library, autocast_cross_entropy);
  ops::softmax_output.implement(library, autocast_softmax_output);
});

}  // namespace
}  // namespace softmax_ext
