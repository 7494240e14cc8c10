#include "override.h"

#include <torch/library.h>

#include "ops.h"

namespace softmax_ext {
namespace {

template <bool Log>
Tensor forward(const Tensor& input, int64_t dim, bool half_to_float) {
  return ops::softmax<Log>().call(input, dim, half_to_float ? optional(at::kFloat) : std::nullopt,
                                  {}, {}, false, {}, {});
}

template <bool Log>
Tensor backward(const Tensor& grad, const Tensor& output, int64_t dim, ScalarType input_dtype) {
  // Stock torch narrows only from float32 to float16, and its result is always contiguous.
  const bool narrows = grad.scalar_type() == at::kFloat && input_dtype == at::kHalf;
  return ops::softmax_backward().call(grad, output.contiguous(), dim,
                                      narrows ? input_dtype : grad.scalar_type(), Log, {}, {},
                                      false, false);
}

// The dispatcher warns of every kernel that is registered over another.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void set_override(bool enabled) {
  // Never destroyed, since the dispatcher may be gone first at exit.
  static auto& libraries = *new std::vector<torch::Library>;
  libraries.clear();
  if (!enabled) return;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    auto& library = libraries.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("_softmax", TORCH_FN(forward<false>));
    library.impl("_log_softmax", TORCH_FN(forward<true>));
    library.impl("_softmax_backward_data", TORCH_FN(backward<false>));
    library.impl("_log_softmax_backward_data", TORCH_FN(backward<true>));
  }
}

}  // namespace softmax_ext
