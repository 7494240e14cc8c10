// Hands tensors to the Triton launchers in torch_softmax_ext._gpu.
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>

#include "ops/backend.h"

namespace softmax_ext {
namespace {

// One of a kernel's tensors, or None.
struct Argument {
  optional<Tensor> tensor;
  optional<cpu::Operand> walked;  // Only if the tiles walk it.
};

Argument walked(const Lines& lines, const optional<Tensor>& tensor, int64_t step = 1) {
  return tensor ? Argument{tensor, lines.operand(*tensor, step)} : Argument();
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
  const auto& [tensor, walked] = argument;
  if (!tensor) return py::none();
  const bool aligned = reinterpret_cast<uintptr_t>(tensor->const_data_ptr()) % 16 == 0;
  return py::make_tuple(tensor->scalar_type(), aligned, strides_of(walked));
}

const py::module_& launchers() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::module_> stored;
  const auto import = [] { return py::module_::import("torch_softmax_ext._gpu"); };
  return stored.call_once_and_store_result(import).get_stored();
}

// Describes one call to a launcher, and makes it. settings() ends the description, once `query` is
// arranged. `values` follow the tensors, and may change from call to call.
void launch(const char* launcher, const Lines& lines, cpu::Operand* query, const auto& settings,
            const auto& values, Argument first, auto... rest) {
  const cpu::Shape shape =
      lines.arrange({query, pointer_to(first.walked), pointer_to(rest.walked)...});
  const c10::DeviceGuard device(first.tensor->device());
  const py::gil_scoped_acquire gil;
  const std::tuple common(device.current_device(),
                          py::make_tuple(lines.outer, shape.length, shape.inner),
                          to_tuple(shape.sizes), py::make_tuple(form_of(first), form_of(rest)...));
  std::apply([&](auto... numbers) {
    launchers().attr("run")(launchers().attr(launcher), std::tuple_cat(common, settings()),
                            first.tensor, rest.tensor..., numbers...);
  }, values);
}

// Kernels cross `inner` with one stride. A scale that needs more is written out for every row.
optional<Tensor> readable_scale(const Lines& lines, const optional<Tensor>& scale, Tensor rows,
                                DimSet dims) {
  if (!scale || lines.inner == 1 || lines.run_in(scale->expand_as(rows)) >= lines.inner)
    return scale;
  for (const int64_t dim : members(dims)) rows = rows.narrow(dim, 0, 1);
  return at::empty_like(rows, scale->scalar_type()).copy_(*scale);
}

void launch_loss(const char* launcher, const Lines& lines, const LossTensors& tensors,
                 const Loss& loss, auto setting, auto... own) {
  const auto& [input, target, weight, stats] = tensors;
  const auto settings = [&] {
    return std::tuple(setting, loss.ignore_index, loss.smoothing, loss.first_class.expect_int(),
                      loss.classes.expect_int());
  };
  launch(launcher, lines, nullptr, settings, std::tuple(), walked(lines, input),
         loss.has_probabilities() ? walked(lines, target) : Argument{target}, Argument{weight},
         Argument{stats}, own...);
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

  void softmax(const Lines& lines, const Tensor& result, const Tensor& source,
               const optional<Tensor>& grad, const Options& options) const override {
    const auto& [scale, mask, is_causal, safe, row_scale] = options.load;
    auto query = is_causal ? optional(lines.query_index()) : std::nullopt;
    const auto settings = [&, safe = safe] {
      return std::tuple(strides_of(query), options.log, safe);
    };
    launch("softmax", lines, pointer_to(query), settings, std::tuple(scale ? scale->toDouble() : 1),
           walked(lines, result), walked(lines, source), walked(lines, grad), walked(lines, mask),
           walked(lines, readable_scale(lines, row_scale, result, options.dims), /*step=*/0));
  }

  std::pair<Tensor, Tensor> cross_entropy(const Lines& lines, const LossTensors& tensors,
                                          const Loss& loss) const override {
    const Tensor& stats = tensors.stats;
    const bool reduces = loss.reduction != at::Reduction::None;
    const Tensor result = reduces ? stats.new_empty({}, loss.dtype) : row_losses(stats, loss.dtype),
                 sums = at::empty_like(stats), divisor = stats.new_empty({});
    launch_loss("cross_entropy", lines, tensors, loss, loss.reduction == at::Reduction::Mean,
                reduces ? Argument() : Argument{result}, Argument{sums},
                reduces ? Argument{result} : Argument(), Argument{divisor});
    return {result, divisor};
  }

  void cross_entropy_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                              const Tensor& divisor, const LossTensors& tensors,
                              const Loss& loss) const override {
    launch_loss("cross_entropy_backward", lines, tensors, loss, int{grad.numel() > 1},
                walked(lines, result), Argument{grad},
                loss.reduction == at::Reduction::Mean ? Argument{divisor} : Argument());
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
