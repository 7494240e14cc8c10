// The ops that are made of other ops, and what autocast does to the public ones.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "autograd.h"
#include "formulas.h"
#include "peek.h"

namespace softmax_ext {
namespace {

// Whether the tensor can have no derivative but that of an ordinary backward pass.
bool is_plain(const Tensor& tensor) {
  return can_peek(tensor) && !tensor._fw_grad(/*level=*/0).defined();
}

// Inside a torch.func transform, a tensor does not show what an outer one wants of it.
bool may_be_differentiated(const Tensor& tensor) {
  return (tensor.requires_grad() && at::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined() ||
         tensor.key_set().has_any(c10::functorch_transforms_ks);
}

// logits * scale, where neither a hidden entry nor an infinite one gives the scale a NaN.
Tensor scale_logits(const Tensor& logits, const Tensor& scale, const Options& options,
                    bool preserve) {
  const bool is_learned = may_be_differentiated(scale);
  if (!is_learned && !options.is_masked()) return logits * scale;
  if (can_peek(logits)) {
    if (Tensor product = logits * scale; is_known_finite(product)) return product;
  }
  Tensor visible = formulas::hide(logits, options, 0);
  // A product takes the layout of its first factor, where hide() takes the mask's.
  if (preserve && !visible.is_same(logits)) visible = at::ones_like(logits) * visible;
  if (!is_learned) return visible * scale;
  // An infinite logit has no probability to gain or lose.
  const Tensor infinite = visible.isinf();
  return at::where(infinite, visible * scale.detach(), at::where(infinite, 0, visible) * scale);
}

template <bool Log>
Tensor softmax_with_tensor_scale(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                                 const optional<Tensor>& scale, const optional<Tensor>& mask,
                                 bool is_causal, optional<bool> safe,
                                 optional<MemoryFormat> memory_format) {
  const auto& softmax = ops::softmax<Log>();
  if (!given(scale)) {
    return softmax.call(input, dim, dtype, {}, mask, is_causal, safe, memory_format);
  }
  const Options options =
      check_softmax(Log, input, dim, dtype, {}, mask, is_causal, safe, memory_format);
  check_tensor_scale(Log, input, *scale);
  const Tensor logits = readable_as(input, options.dtype);
  const ScalarType compute = compute_type(options.dtype);
  const bool is_number = can_peek(*scale) && scale->numel() == 1;
  const auto fused = [&](ScalarType result) {
    return softmax.call(logits, dim, result, scale->item(), mask, is_causal, safe, memory_format);
  };
  if (is_number && !may_be_differentiated(*scale)) {
    // As below, a gradient comes from the output before it is rounded.
    const bool is_saved =
        may_be_differentiated(input) || (given(mask) && may_be_differentiated(*mask));
    return fused(is_saved ? compute : options.dtype).to(options.dtype);
  }
  if (is_number && logits.element_size() == 2 && compute == at::kFloat && is_plain(*scale) &&
      is_plain(logits) && is_plain(options.mask.value_or(logits))) {
    const Tensor output = [&] {
      const at::NoGradGuard guard;
      return fused(options.dtype);
    }();
    record_learned_scale(output, logits, *scale, options);
    return output;
  }
  const Tensor scaled = scale_logits(logits.to(compute), scale->to(compute), options,
                                     memory_format == MemoryFormat::Preserve);
  return softmax.call(scaled, dim, {}, {}, mask, is_causal, safe, memory_format).to(options.dtype);
}

Tensor logits(const Tensor& input, ScalarType dtype, const optional<Scalar>& scale,
              const optional<Tensor>& mask, bool is_causal) {
  return formulas::logits(input,
                          check_softmax(false, input, -1, dtype, scale, mask, is_causal, {}, {}));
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
  return std::get<0>(ops::loss_forward().call(
      readable_as(input, result_dtype), wrapped ? target.squeeze(0) : target, weight, ignore_index,
      check_reduction(reduction), label_smoothing, result_dtype, 0, {}));
}

void implement_composites(torch::Library& library) {
  library.impl("softmax.tensor_scale", TORCH_FN(softmax_with_tensor_scale<false>));
  library.impl("log_softmax.tensor_scale", TORCH_FN(softmax_with_tensor_scale<true>));
  library.impl("_logits", TORCH_FN(logits));
  library.impl("cross_entropy", TORCH_FN(cross_entropy));
}

// Autocast asks for float32, and leaves alone float64 and an explicit dtype.
optional<ScalarType> autocast_dtype(optional<ScalarType> dtype, ScalarType natural) {
  return dtype || !c10::isFloatingType(natural) ? dtype : compute_type(natural);
}

template <bool Log, class Scale>
Tensor autocast_softmax(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                        const optional<Scale>& scale, const optional<Tensor>& mask, bool is_causal,
                        optional<bool> safe, optional<MemoryFormat> memory_format) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  return ops::softmax<Log, Scale>().call(input, dim, autocast_dtype(dtype, input.scalar_type()),
                                         scale, mask, is_causal, safe, memory_format);
}

Tensor autocast_cross_entropy(const Tensor& input, const Tensor& target,
                              const optional<Tensor>& weight, int64_t ignore_index,
                              std::string_view reduction, double label_smoothing,
                              optional<ScalarType> dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  return ops::cross_entropy().call(input, target, weight, ignore_index, reduction, label_smoothing,
                                   autocast_dtype(dtype, loss_dtype(input, target, weight)));
}

template <class... Options>
Tensor autocast_softmax_output(const Tensor& data, const Tensor& label, Options... options) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  check_storage("softmax_output", "data", data);
  const ScalarType dtype = autocast_dtype({}, data.scalar_type()).value_or(data.scalar_type());
  return ops::softmax_output().call(data.to(dtype), label, options...);
}

void implement_autocast(torch::Library& library) {
  library.impl("softmax", TORCH_FN((autocast_softmax<false, Scalar>)));
  library.impl("log_softmax", TORCH_FN((autocast_softmax<true, Scalar>)));
  library.impl("softmax.tensor_scale", TORCH_FN((autocast_softmax<false, Tensor>)));
  library.impl("log_softmax.tensor_scale", TORCH_FN((autocast_softmax<true, Tensor>)));
  library.impl("cross_entropy", TORCH_FN(autocast_cross_entropy));
  library.impl("softmax_output", static_cast<SoftmaxOutputOp*>(autocast_softmax_output));
}

}  // namespace

TORCH_LIBRARY_IMPL(softmax_ext, CompositeImplicitAutograd, library) {
  implement_composites(library);
}
TORCH_LIBRARY_IMPL(softmax_ext, FuncTorchBatchedDecomposition, library) {
  implement_composites(library);
}

TORCH_LIBRARY_IMPL(softmax_ext, AutocastCPU, library) {
  library.impl("cross_entropy", TORCH_FN(autocast_cross_entropy));
}

// The devices on which torch's own softmax is float32 under autocast.
TORCH_LIBRARY_IMPL(softmax_ext, AutocastCUDA, library) { implement_autocast(library); }
TORCH_LIBRARY_IMPL(softmax_ext, AutocastXPU, library) { implement_autocast(library); }
TORCH_LIBRARY_IMPL(softmax_ext, AutocastMPS, library) { implement_autocast(library); }
TORCH_LIBRARY_IMPL(softmax_ext, AutocastMTIA, library) { implement_autocast(library); }
TORCH_LIBRARY_IMPL(softmax_ext, AutocastMAIA, library) { implement_autocast(library); }

}  // namespace softmax_ext
