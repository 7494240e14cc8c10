// Hands tensors to the Triton launchers in torch_softmax_ext._gpu.
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <cstdlib>

#include "ops/backend.h"

namespace softmax_ext {
namespace {

// One of a kernel's tensors, which may be undefined.
struct Argument {
  const Tensor& tensor;
  optional<cpu::Operand> walked{};  // Only if the tiles walk it.
};

const Tensor& or_undefined(const optional<Tensor>& tensor) {
  static const Tensor undefined;
  return tensor ? *tensor : undefined;
}

Argument walked(const Lines& lines, const Tensor& tensor) {
  return tensor.defined() ? Argument{tensor, lines.operand(tensor)} : Argument{tensor};
}

py::tuple to_tuple(IntArrayRef values, optional<int64_t> last = {}) {
  py::tuple tuple(values.size() + last.has_value());
  for (size_t i = 0; i < values.size(); ++i) tuple[i] = values[i];
  if (last) tuple[values.size()] = *last;
  return tuple;
}

py::object strides_of(const optional<cpu::Operand>& operand) {
  return operand ? py::object(to_tuple(operand->strides, operand->step)) : py::none();
}

// None, or the fields of a `Form` in operands.py.
py::object form_of(const Argument& argument) {
  const Tensor& tensor = argument.tensor;
  if (!tensor.defined()) return py::none();
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  return py::make_tuple(tensor.scalar_type(), aligned, strides_of(argument.walked));
}

// Holds the device and the GIL while it describes one call to a launcher, and makes it.
template <size_t N>
class Launch {
 public:
  Launch(const Lines& lines, std::array<Argument, N> arguments, cpu::Operand* query = nullptr)
      : arguments_(std::move(arguments)),
        device_(arguments_[0].tensor.device()),
        outer_(lines.outer),
        shape_(std::apply([&](auto&... each) {
          return lines.arrange({query, pointer_to(each.walked)...});
        }, arguments_)) {}

  // `settings` end the description. `values` follow the tensors, and may change from call to call.
  template <class... Settings, class... Values>
  void operator()(const char* launcher, const std::tuple<Settings...>& settings,
                  const Values&... values) const {
    PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::module_> stored;
    const py::module_& module = stored
                                    .call_once_and_store_result([] {
      return py::module_::import("torch_softmax_ext._gpu");
    }).get_stored();
    std::apply([&](const auto&... each) {
      const std::tuple common(device_.current_device(),
                              py::make_tuple(outer_, shape_.length, shape_.inner),
                              to_tuple(shape_.sizes), py::make_tuple(form_of(each)...));
      module.attr("run")(module.attr(launcher), std::tuple_cat(common, settings), each.tensor...,
                         values...);
    }, arguments_);
  }

 private:
  std::array<Argument, N> arguments_;
  c10::DeviceGuard device_;
  int64_t outer_;
  cpu::Shape shape_;
  py::gil_scoped_acquire gil_;
};

// Kernels cross `inner` with one stride. A scale that needs more is written out for every row.
Argument row_scales(const Lines& lines, const Tensor& result, DimSet dims, Tensor& scale) {
  if (!scale.defined()) return {scale};
  if (lines.inner > 1 && lines.run_in(scale.expand_as(result)) < lines.inner) {
    Tensor rows = result;
    for (const int64_t dim : members(dims)) rows = rows.narrow(dim, 0, 1);
    scale = at::empty_like(rows, scale.scalar_type()).copy_(scale);
  }
  return {scale, lines.constant_operand(scale)};
}

void launch_softmax(const Lines& lines, const Tensor& result, const Tensor& source,
                    const Tensor& grad, const Options& options) {
  const auto& [scale, mask, is_causal, safe, row_scale] = options.load;
  Tensor scales = or_undefined(row_scale);
  auto query = is_causal ? optional(lines.query_index()) : std::nullopt;
  const Launch launch(lines,
                      std::array{walked(lines, result), walked(lines, source), walked(lines, grad),
                                 walked(lines, or_undefined(mask)),
                                 row_scales(lines, result, options.dims, scales)},
                      pointer_to(query));
  launch("softmax", std::tuple(strides_of(query), options.log, safe),
         scale ? scale->toDouble() : 1);
}

template <class Setting, class... Arguments>
void launch_loss(const char* launcher, const Lines& lines, const LossTensors& tensors,
                 const Loss& loss, Setting setting, Arguments... own) {
  const Launch launch(
      lines, std::array{walked(lines, tensors.input),
                        loss.has_probabilities() ? walked(lines, tensors.target)
                                                 : Argument{tensors.target},
                        Argument{or_undefined(tensors.weight)}, Argument{tensors.stats}, own...});
  launch(launcher, std::tuple(setting, loss.ignore_index, loss.smoothing,
                              loss.first_class.expect_int(), loss.classes.expect_int()));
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

  // Neighbouring threads must read neighbouring elements, or the same one.
  bool can_read(const Lines& lines, const Tensor& tensor) const override {
    return lines.can_walk(tensor) && lines.run_in(tensor) >= lines.inner &&
           lines.innermost_stride(tensor) <= 1;
  }

  bool masks_any_dim() const override { return false; }

  void softmax(const Lines& lines, const Tensor& output, const Tensor& input,
               const Options& options) const override {
    launch_softmax(lines, output, input, {}, options);
  }

  void softmax_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                        const Tensor& output, const Options& options) const override {
    launch_softmax(lines, result, output, grad, options);
  }

  std::pair<Tensor, Tensor> cross_entropy(const Lines& lines, const LossTensors& tensors,
                                          const Loss& loss) const override {
    const Tensor& stats = tensors.stats;
    const bool reduces = loss.reduction != at::Reduction::None;
    const Tensor result = reduces ? stats.new_empty({}, loss.dtype) : row_losses(stats, loss.dtype),
                 sums = at::empty_like(stats), divisor = stats.new_empty({}), none;
    launch_loss("cross_entropy", lines, tensors, loss, loss.reduction == at::Reduction::Mean,
                Argument{reduces ? none : result}, Argument{sums},
                Argument{reduces ? result : none}, Argument{divisor});
    return {result, divisor};
  }

  void cross_entropy_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                              const Tensor& divisor, const LossTensors& tensors,
                              const Loss& loss) const override {
    const Tensor none;
    launch_loss("cross_entropy_backward", lines, tensors, loss, int{grad.numel() > 1},
                walked(lines, result), Argument{grad},
                Argument{loss.reduction == at::Reduction::Mean ? divisor : none});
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
