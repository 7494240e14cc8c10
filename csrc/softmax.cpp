// Softmax and log-softmax below autograd: from checked arguments to a back end, by some route.
//   reshape  The reduced dims are innermost, so the rows kernel runs on the same memory.
//   columns  They lie together further out, and are reduced where they lie.
//   permute  For anything else, they are moved together and the result is moved back.
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <bit>

#include "backend.h"
#include "formulas.h"

namespace softmax_ext {
namespace {

// Calls launch(backend, lines, target) so that `result` is filled.
template <class Launch>
void route(const Tensor& result, DimSet dims, const Launch& launch) {
  const Lines lines(result, dims);
  if (lines.can_walk(result)) return launch(backend_for(result), lines, result);
  const Tensor moved = lines.regrouped(result.scalar_type());
  launch(backend_for(result), Lines(moved, dims), moved);
  moved_to(result, moved);
}

// Whether the kernels apply the masks themselves.
bool can_fuse(const Tensor& result, const Options& options) {
  if (!options.is_masked()) return true;
  if (!options.is_causal && backend_for(result).masks_any_dim())
    return std::has_single_bit(options.dims);
  return options.dims == DimSet{1} << std::max<int64_t>(result.dim() - 1, 0) &&
         Lines(result, options.dims).inner == 1;
}

Options without_masks(Options options) {
  options.mask.reset();
  options.is_causal = false;
  return options;
}

void fill_softmax(const Tensor& output, const Tensor& input, const Options& options) {
  if (!can_fuse(output, options)) {
    Options rest = without_masks(options);
    rest.scale.reset();
    return fill_softmax(output, formulas::logits(input, options), rest);
  }
  route(output, options.dims,
        [&](const Backend& backend, const Lines& lines, const Tensor& target) {
    backend.softmax(lines, target, readable(lines, input, target), options);
  });
}

void fill_gradient(const Tensor& result, const Tensor& grad, const Tensor& output,
                   const Options& options) {
  if (!can_fuse(result, options)) {
    fill_gradient(result, options.log ? grad : formulas::hide(grad, options, 0), output,
                  without_masks(options));
    moved_to(result, formulas::hide(result, options, 0));
    return;
  }
  route(result, options.dims,
        [&](const Backend& backend, const Lines& lines, const Tensor& target) {
    backend.softmax_backward(lines, target, readable(lines, grad, target),
                             readable(lines, output, target), options);
  });
}

template <bool Log, By Means>
Tensor softmax(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
               const optional<Scalar>& scale, const optional<Tensor>& mask, bool is_causal,
               optional<bool> safe, optional<MemoryFormat> memory_format) {
  const Options options =
      check_softmax(Log, input, dim, dtype, scale, mask, is_causal, safe, memory_format);
  const bool preserve = memory_format == MemoryFormat::Preserve;
  if constexpr (Means == By::kKernels) {
    Tensor output = backend_for(input).allocate(input, options.dtype, preserve);
    if (output.numel() > 0) fill_softmax(output, readable_as(input, options.dtype), options);
    return output;
  } else {
    if (input.is_nested() || input.layout() != at::kStrided)
      return formulas::softmax(input, options);
    Tensor output =
        at::empty_like(input, options.dtype, memory_format.value_or(MemoryFormat::Contiguous));
    return Means == By::kFormula ? output.copy_(formulas::softmax(input, options)) : output;
  }
}

template <By Means>
Tensor softmax_backward(const Tensor& grad, const Tensor& output, IntArrayRef dim,
                        ScalarType input_dtype, bool log, const optional<Scalar>& scale,
                        const optional<Tensor>& mask, bool is_causal, bool safe) {
  const Options options =
      check_softmax_backward(grad, output, dim, input_dtype, log, scale, mask, is_causal, safe);
  if constexpr (Means == By::kKernels) {
    Tensor result = backend_for(output).allocate(output, input_dtype, /*preserve=*/true);
    if (result.numel() > 0) fill_gradient(result, grad, output, options);
    return result;
  } else {
    Tensor result = at::empty_like(output, input_dtype);
    return Means == By::kFormula ? result.copy_(formulas::softmax_backward(grad, output, options))
                                 : result;
  }
}

template <By Means>
void implement_forward(torch::Library& library) {
  library.impl("softmax", TORCH_FN((softmax<false, Means>)));
  library.impl("log_softmax", TORCH_FN((softmax<true, Means>)));
}

template <By Means>
void implement(torch::Library& library) {
  implement_forward<Means>(library);
  library.impl("_softmax_backward", TORCH_FN(softmax_backward<Means>));
}

}  // namespace

TORCH_LIBRARY_IMPL(softmax_ext, CPU, library) { implement<By::kKernels>(library); }
TORCH_LIBRARY_IMPL(softmax_ext, CUDA, library) { implement<By::kKernels>(library); }
TORCH_LIBRARY_IMPL(softmax_ext, Meta, library) { implement<By::kShapeAlone>(library); }
TORCH_LIBRARY_IMPL(softmax_ext, CompositeExplicitAutograd, library) {
  implement<By::kFormula>(library);
}
TORCH_LIBRARY_IMPL(softmax_ext, CompositeImplicitAutogradNestedTensor, library) {
  implement_forward<By::kFormula>(library);
}

}  // namespace softmax_ext
