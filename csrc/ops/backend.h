// The two back ends, as the routes see them. Results are allocated, and nothing is empty.
#pragma once

#include <atomic>

#include "ops/formulas.h"
#include "ops/lines.h"

namespace softmax_ext {

// How an op gets its result on a kind of device.
enum class By { kKernels, kFormula, kShapeAlone };

// A loss in the form that kernels take. The weights are contiguous, and tensors with an element a
// line follow the lines' order. `stats` holds the peaks, then the log-sums.
struct LossTensors {
  const Tensor &input, &target;
  const optional<Tensor>& weight;
  const Tensor& stats;
};

class Backend {
 public:
  // A new contiguous tensor, or with `preserve` one in the dim order of `like`.
  virtual Tensor allocate(const Tensor& like, ScalarType dtype, bool preserve) const = 0;

  // A new contiguous tensor on the device of `like`.
  virtual Tensor allocate(const Tensor& like, IntArrayRef sizes, ScalarType dtype) const = 0;

  // Between two tensors of one shape and dtype.
  virtual void copy(const Tensor& result, const Tensor& source) const = 0;

  // Whether kernels can use this tensor where it lies.
  virtual bool can_read(const Lines& lines, const Tensor& tensor) const = 0;

  // Whether a mask may go along any one dim. Otherwise it is the last, with `inner` of 1, as it
  // always is for causality.
  virtual bool masks_any_dim() const = 0;

  // With a `grad` this is the backward pass, and `source` is the forward pass's result.
  virtual void softmax(const Lines& lines, const Tensor& result, const Tensor& source,
                       const optional<Tensor>& grad, const Options& options) const = 0;

  // Fills `stats`, and returns the loss, which is laid out like them, and its divisor.
  virtual std::pair<Tensor, Tensor> cross_entropy(const Lines& lines, const LossTensors& tensors,
                                                  const Loss& loss) const = 0;
  // `grad` has one element, or one a row.
  virtual void cross_entropy_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                                      const Tensor& divisor, const LossTensors& tensors,
                                      const Loss& loss) const = 0;

 protected:
  ~Backend() = default;

  // Room for each row's loss, laid out like either half of `stats`.
  Tensor row_losses(const Tensor& stats, ScalarType dtype) const {
    const IntArrayRef sizes = stats.sizes().slice(1);
    const Tensor losses = allocate(stats, sizes, dtype);
    return stats.is_contiguous() ? losses : losses.as_strided_(sizes, stats.strides().slice(1));
  }
};

const Backend& cpu_backend();
const Backend& gpu_backend();

// The instruction set of the CPU kernels in use.
std::string_view cpu_capability();

// Whether CPU tensors go to the GPU launchers, and so to Triton's interpreter.
extern std::atomic<bool> interpreting;

inline const Backend& backend_for(const Tensor& tensor) {
  return tensor.is_cpu() && !interpreting ? cpu_backend() : gpu_backend();
}

// `room`, with the values of `tensor` in it.
inline Tensor moved_to(Tensor room, const Tensor& tensor) {
  if (!room.is_same(tensor)) backend_for(room).copy(room, tensor);
  return room;
}

// The tensor if the back end can read it, and otherwise a copy that is laid out like `lead`.
inline Tensor readable(const Lines& lines, const Tensor& tensor, const Tensor& lead) {
  const Backend& backend = backend_for(lead);
  if (backend.can_read(lines, tensor)) return tensor;
  return moved_to(backend.allocate(lead, tensor.scalar_type(), /*preserve=*/true), tensor);
}

inline cpu::Operand* pointer_to(optional<cpu::Operand>& operand) {
  return operand ? &*operand : nullptr;
}

}  // namespace softmax_ext
