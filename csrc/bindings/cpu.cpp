// Hands tensors to the CPU kernels of the best instruction set.
#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Version.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/tuning.h"
#include "ops/backend.h"

namespace softmax_ext {
namespace {

template <class Call>
void run(const Call& call) {
#ifdef __x86_64__
  if (cpu_capability() == "AVX512") return cpu::AVX512::run(call);
  if (cpu_capability() == "AVX2") return cpu::AVX2::run(call);
#endif
  cpu::DEFAULT::run(call);
}

#ifdef __GLIBC__
// Whether malloc gave the block a mapping of its own. Such a block starts just inside a page, and
// unlike one in the heap it may use its last page to the end.
bool is_own_mapping(const c10::Storage& storage) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(storage.data()), page = getpagesize();
  return storage.allocator() == c10::GetDefaultCPUAllocator() && start % page == c10::gAlignment &&
         (start + malloc_usable_size(storage.mutable_data())) % page == 0;
}
#endif

// Faulting a large result in 4 KB at a time takes several times longer than computing it, so
// huge pages are asked for. In the heap, that advice would outlive the result.
Tensor advised(Tensor tensor) {
#ifdef __GLIBC__
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.nbytes() < 2 * kHugePage || !is_own_mapping(tensor.storage())) return tensor;
  const auto start = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage,
                  last = (start + tensor.nbytes()) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return tensor;
}

// at::scalar_tensor would refuse a value that overflows the dtype.
Tensor scalar(double value, ScalarType dtype) {
  Tensor result = at::detail::empty_cpu({}, dtype);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, dtype, "cross_entropy",
                                  [&] { *result.mutable_data_ptr<scalar_t>() = value; });
  return result;
}

Tensor as_dtype(const Tensor& tensor, ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// The kernels take int64 classes, and weights of the compute type.
struct Labels {
  Labels(const LossTensors& tensors, const Loss& loss)
      : target(loss.has_probabilities() ? tensors.target : as_dtype(tensors.target, at::kLong)),
        weight(tensors.weight ? as_dtype(*tensors.weight, compute_type(loss.dtype)) : Tensor()) {}

  Tensor target, weight;
};

cpu::Loss describe(const Lines& lines, const LossTensors& tensors, const Labels& labels,
                   const Loss& loss, cpu::Operand* first, cpu::Operand* second) {
  // The two halves of `stats`, without the cost of a view of each.
  cpu::Operand peaks = lines.operand(tensors.stats);
  peaks.strides[0] = 0;
  std::swap(peaks.strides[0], peaks.strides[loss.class_dim()]);
  cpu::Operand log_sums = peaks;
  log_sums.data = static_cast<char*>(peaks.data) + tensors.stats.nbytes() / 2;

  cpu::Loss call{.input = lines.operand(tensors.input),
                 .target = loss.has_probabilities() ? lines.operand(labels.target)
                                                    : lines.line_operand(labels.target),
                 .peaks = std::move(peaks),
                 .log_sums = std::move(log_sums),
                 .weight = tensors.weight ? labels.weight.const_data_ptr() : nullptr,
                 .ignore_index = loss.ignore_index,
                 .smoothing = loss.smoothing,
                 .first_class = loss.first_class.expect_int(),
                 .classes = loss.classes.expect_int()};
  call.shape =
      lines.arrange({&call.input, &call.target, &call.peaks, &call.log_sums, first, second});
  return call;
}

cpu::Load describe(const Lines& lines, const Load& load) {
  const auto& [scale, mask, is_causal, safe, row_scale] = load;
  cpu::Load described{.scale = scale ? scale->toDouble() : 1, .safe = safe};
  if (row_scale) described.scales = lines.operand(*row_scale, /*step=*/0);
  if (mask) described.mask = lines.operand(*mask);
  if (is_causal) described.query = lines.query_index();
  return described;
}

class CpuBackend final : public Backend {
  Tensor allocate(const Tensor& like, ScalarType dtype, bool preserve) const override {
    return preserve && !like.is_contiguous() ? advised(at::empty_like(like, dtype))
                                             : allocate(like, like.sizes(), dtype);
  }

  Tensor allocate(const Tensor&, IntArrayRef sizes, ScalarType dtype) const override {
    return advised(at::detail::empty_cpu(sizes, dtype));
  }

  void copy(const Tensor& result, const Tensor& source) const override {
    const Lines elements(result, /*dims=*/0);
    cpu::Copy call{{}, elements.operand(result), elements.operand(source)};
    call.sizes = elements.arrange({&call.result, &call.source}).sizes;
    run(call);
  }

  bool can_read(const Lines& lines, const Tensor& tensor) const override {
    if (!lines.can_walk(tensor)) return false;
    return lines.inner == 1 || (lines.run_in(tensor) >= std::min(lines.inner, cpu::kMinColumnRun) &&
                                !lines.are_crossed_in(tensor));
  }

  bool masks_any_dim() const override { return true; }

  void softmax(const Lines& lines, const Tensor& result, const Tensor& source,
               const optional<Tensor>& grad, const Options& options) const override {
    cpu::SoftmaxBackward call{{.result = lines.operand(result),
                               .source = lines.operand(source),
                               .load = describe(lines, options.load),
                               .log = options.log}};
    if (grad) call.grad = lines.operand(*grad);
    call.shape = lines.arrange({&call.result, &call.source, pointer_to(call.grad),
                                pointer_to(call.load.scales), pointer_to(call.load.mask),
                                pointer_to(call.load.query)});
    grad ? run(call) : run<cpu::Softmax>(call);
  }

  std::pair<Tensor, Tensor> cross_entropy(const Lines& lines, const LossTensors& tensors,
                                          const Loss& loss) const override {
    const Tensor& stats = tensors.stats;
    cpu::LossTotals totals;
    cpu::CrossEntropy call{.totals = &totals};
    Tensor losses;
    if (loss.reduction == at::Reduction::None) {
      losses = row_losses(stats, stats.scalar_type());
      call.losses = lines.line_operand(losses);
    }
    const Labels labels(tensors, loss);
    call.loss = describe(lines, tensors, labels, loss, pointer_to(call.losses), nullptr);
    run(call);
    if (loss.reduction == at::Reduction::Mean) totals.loss /= totals.weight;
    return {losses.defined() ? losses.to(loss.dtype) : scalar(totals.loss, loss.dtype),
            scalar(totals.weight, stats.scalar_type())};
  }

  void cross_entropy_backward(const Lines& lines, const Tensor& result, const Tensor& grad,
                              const Tensor& divisor, const LossTensors& tensors,
                              const Loss& loss) const override {
    const Tensor rows = formulas::row_gradient(grad, divisor, loss);
    const Labels labels(tensors, loss);
    cpu::CrossEntropyBackward call{{}, lines.operand(result), lines.line_operand(rows)};
    call.loss = describe(lines, tensors, labels, loss, &call.result, &call.grad);
    run(call);
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

// Torch's own choice, which follows ATEN_CPU_CAPABILITY.
std::string_view cpu_capability() {
  static const std::string name = at::get_cpu_capability();
  return name.starts_with("AVX") ? std::string_view(name) : "DEFAULT";
}

}  // namespace softmax_ext
