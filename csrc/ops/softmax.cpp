// Softmax and log-softmax below autograd: from checked arguments to a back end, by some route.
//   reshape  The reduced dims are innermost, so the rows kernel runs on the same memory.
//   columns  They lie together further out, and are reduced where they lie.
//   permute  For anything else, they are moved together and the result is moved back.
#include <ATen/ops/empty_like.h>

#include <bit>

#include "ops/backend.h"

namespace softmax_ext {
namespace {

// Fills `result`. With a `grad` this is the backward pass.
void route(const Tensor& result, const Tensor& source, optional<Tensor> grad,
           const Options& options) {
  const Lines lines(result, options.dims);
  if (!lines.can_walk(result)) {
    const Tensor moved = lines.regrouped(result.scalar_type());
    route(moved, source, grad, options);
    return void(moved_to(result, moved));
  }
  if (grad) grad = readable(lines, *grad, result);
  backend_for(result).softmax(lines, result, readable(lines, source, result), grad, options);
}

// Whether the kernels apply the masks themselves.
bool can_fuse(const Tensor& result, const Options& options) {
  if (!options.load.is_masked()) return true;
  if (!options.load.is_causal && backend_for(result).masks_any_dim())
    return std::has_single_bit(options.dims);
  return options.dims == DimSet{1} << std::max<int64_t>(result.dim() - 1, 0) &&
         Lines(result, options.dims).inner == 1;
}

void fill_softmax(const Tensor& output, const Tensor& input, const Options& options) {
  if (!can_fuse(output, options)) {
    Options rest = options;
    rest.load = {.safe = options.load.safe};
    return fill_softmax(output, formulas::logits({input, options}), rest);
  }
  route(output, input, {}, options);
}

void fill_gradient(const Tensor& result, const Tensor& grad, const Tensor& output,
                   const Options& options) {
  if (!can_fuse(result, options)) {
    Options unmasked = options;
    unmasked.load.mask.reset();
    unmasked.load.is_causal = false;
    fill_gradient(result, options.log ? grad : formulas::hide(grad, options.load, 0), output,
                  unmasked);
    moved_to(result, formulas::hide(result, options.load, 0));
    return;
  }
  route(result, output, grad, options);
}

template <By Means>
Tensor softmax(const Softmax& call) {
  const auto& [input, options, memory_format] = call;
  if constexpr (Means == By::kKernels) {
    Tensor output =
        backend_for(input).allocate(input, options.dtype, memory_format == MemoryFormat::Preserve);
    if (output.numel() > 0) fill_softmax(output, readable_as(input, options.dtype), options);
    return output;
  } else {
    if (!is_strided(input)) return formulas::softmax(call);
    Tensor output = at::empty_like(input, options.dtype, memory_format);
    return Means == By::kFormula ? output.copy_(formulas::softmax(call)) : output;
  }
}

template <By Means>
Tensor softmax_backward(const SoftmaxBackward& call) {
  const auto& [grad, output, options] = call;
  if constexpr (Means == By::kKernels) {
    Tensor result = backend_for(output).allocate(output, options.dtype, /*preserve=*/true);
    if (result.numel() > 0) fill_gradient(result, grad, output, options);
    return result;
  } else {
    Tensor result = at::empty_like(output, options.dtype);
    return Means == By::kFormula ? result.copy_(formulas::softmax_backward(call)) : result;
  }
}

template <By Means>
void implement_public(torch::Library& library) {
  ops::softmax.implement_unpacked<softmax<Means>>(library);
  ops::log_softmax.implement_unpacked<softmax<Means>>(library);
}

template <By Means>
void implement(torch::Library& library) {
  implement_public<Means>(library);
  ops::softmax_forward.implement_unpacked<softmax<Means>>(library);
  ops::softmax_backward.implement_unpacked<softmax_backward<Means>>(library);
}

const Kernels fused({DispatchKey::CPU, DispatchKey::CUDA}, implement<By::kKernels>);
const Kernels meta({DispatchKey::Meta}, implement<By::kShapeAlone>);
const Kernels elsewhere({DispatchKey::CompositeExplicitAutograd}, implement<By::kFormula>);
const Kernels nested({DispatchKey::CompositeImplicitAutogradNestedTensor},
                     implement_public<By::kFormula>);

}  // namespace
}  // namespace softmax_ext
