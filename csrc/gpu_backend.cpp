// Hands tensors to the Triton launchers in torch_softmax_ext._gpu.
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>

#include "backend.h"

namespace softmax_ext {
namespace {

py::tuple to_tuple(const cpu::Dims& values, int64_t last) {
  py::tuple tuple(values.size() + 1);
  for (size_t i = 0; i < values.size(); ++i) tuple[i] = values[i];
  tuple[values.size()] = last;
  return tuple;
}

// The launchers' `masking`: None, or (mask, sizes, mask_strides, query_strides).
py::object describe_masking(const Lines& lines, const Options& options, cpu::Masking& masking) {
  if (!options.is_masked()) return py::none();
  const cpu::Shape shape = lines.arrange({pointer_to(masking.mask), pointer_to(masking.query)});
  const py::tuple mask_strides = masking.mask ? to_tuple(masking.mask->strides, masking.mask->step)
                                              : to_tuple(cpu::Dims(shape.sizes.size()), 0);
  const py::object query_strides =
      masking.query ? py::object(to_tuple(masking.query->strides, 0)) : py::none();
  return py::make_tuple(options.mask, to_tuple(shape.sizes, shape.length), mask_strides,
                        query_strides);
}

// Holds the tensor's device and the GIL for one call of a launcher.
class Launch {
 public:
  explicit Launch(const Tensor& tensor) : device_(tensor.device()) {}

  template <class... Arguments>
  void operator()(const char* launcher, const Arguments&... arguments) const {
    PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::module_> launchers;
    launchers
        .call_once_and_store_result([] { return py::module_::import("torch_softmax_ext._gpu"); })
        .get_stored()
        .attr(launcher)(arguments...);
  }

 private:
  c10::DeviceGuard device_;
  py::gil_scoped_acquire gil_;
};

template <class... Tensors>
void launch_softmax(const char* launcher, const Lines& lines, const Options& options,
                    const Tensor& result, const Tensors&... inputs) {
  const Launch launch(result);
  cpu::Masking masking = masking_of(lines, options);
  launch(launcher, result, inputs..., lines.outer, lines.length, lines.inner, options.log,
         masking.scale, masking.safe, describe_masking(lines, options, masking));
}

void launch_loss(const char* launcher, const Lines& lines, const Tensor& first,
                 const Tensor& second, const LossTensors& tensors, const Loss& loss) {
  const Launch launch(first);
  launch(launcher, first, second, tensors.stats, tensors.input, tensors.target, tensors.weight,
         lines.outer, lines.length, lines.inner, loss.ignore_index, loss.smoothing,
         loss.first_class.expect_int(), loss.classes.expect_int());
}

class GpuBackend final : public Backend {
  Tensor allocate(const Tensor& like, ScalarType dtype, bool preserve) const override {
    return at::empty_like(like, dtype,
                          preserve ? MemoryFormat::Preserve : MemoryFormat::Contiguous);
  }

  Tensor allocate(const Tensor& like, IntArrayRef sizes, ScalarType dtype) const override {
    return like.new_empty(sizes, dtype);
  }

  void copy(const Tensor& result, const Tensor& source) const override { result.copy_(source); }

  bool can_read(const Lines& lines, const Tensor& tensor) const override {
    return lines.is_dense(tensor);
  }
  bool can_read_logits(const Lines& lines, const Tensor& input) const override {
    return lines.is_dense(input) && lines.are_in_order();
  }

  bool masks_any_dim() const override { return false; }

  void softmax(const Lines& lines, const Tensor& output, const Tensor& input,
               const Options& options) const override {
    launch_softmax("softmax", lines, options, output, input);
  }

  void softmax_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                        const Tensor& output, const Options& options) const override {
    launch_softmax("softmax_backward", lines, options, result, grad, output);
  }

  std::pair<Tensor, Tensor> cross_entropy(const Lines& lines, const LossTensors& tensors,
                                          const Loss& loss) const override {
    const Tensor losses = tensors.stats.new_empty(tensors.stats.sizes().slice(1)),
                 weights = at::empty_like(losses);
    launch_loss("cross_entropy", lines, losses, weights, tensors, loss);
    return formulas::reduce_losses(losses, weights, loss);
  }

  void cross_entropy_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                              const LossTensors& tensors, const Loss& loss) const override {
    launch_loss("cross_entropy_backward", lines, result, grad, tensors, loss);
  }
};

}  // namespace

std::atomic<bool> interpreting = [] {
  const char* setting = std::getenv("SOFTMAX_EXT_INTERPRET");
  return setting && std::string_view(setting) == "1";
}();

const Backend& gpu_backend() {
  static const GpuBackend backend;
  return backend;
}

}  // namespace softmax_ext
