// ext.override(): serves torch's own softmax and log-softmax with these ops, or gives them back.
#include "ops/schemas.h"

namespace softmax_ext {
namespace {

template <bool Log>
Tensor forward(const Tensor& input, int64_t dim, bool half_to_float) {
  return ops::softmax_along(input, dim, half_to_float ? optional(at::kFloat) : std::nullopt, Log);
}

template <bool Log>
Tensor backward(const Tensor& grad, const Tensor& output, int64_t dim, ScalarType input_dtype) {
  // Stock torch narrows only from float32 to float16, and its result is always contiguous.
  const bool narrows = grad.scalar_type() == at::kFloat && input_dtype == at::kHalf;
  return Load().append_to(ops::softmax_backward, grad, output.contiguous(), dim,
                          narrows ? input_dtype : grad.scalar_type(), Log);
}

void implement(torch::Library& library) {
  library.impl("_softmax", forward<false>);
  library.impl("_log_softmax", forward<true>);
  library.impl("_softmax_backward_data", backward<false>);
  library.impl("_log_softmax_backward_data", backward<true>);
}

// The dispatcher warns of every kernel that is registered over another.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void set_override(bool enabled) {
  // Never destroyed, since the dispatcher may be gone first at exit.
  static auto& kernels = *new optional<Kernels>;
  kernels.reset();
  if (!enabled) return;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  kernels = Kernels({DispatchKey::CPU, DispatchKey::CUDA}, implement, "aten");
}

}  // namespace softmax_ext
