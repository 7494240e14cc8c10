#include "ops/formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <numbers>

namespace softmax_ext::formulas {
namespace {

constexpr double kInfinity = INFINITY;

Tensor row_sum(const Tensor& values, const Options& options) {
  return values.sum(members(options.dims), /*keepdim=*/true);
}

// A jagged tensor takes only a jagged condition.
Tensor condition_for(const Tensor& values, const Tensor& condition) {
  return values.is_nested() && !condition.is_nested() ? at::ones_like(values, at::kBool) & condition
                                                      : condition;
}

// `values`, with `fill` in the rows where `marked` holds `mark` throughout, if the call is safe.
Tensor fill_empty_rows(const Tensor& values, double fill, const Tensor& marked, double mark,
                       const Options& options) {
  if (!options.load.safe) return values;
  return at::where(condition_for(values, row_sum(marked != mark, options) == 0), fill, values);
}

// What an output holds where its logit is -inf.
double nothing(const Options& options) { return options.log ? -kInfinity : 0; }

// Stock torch takes one dim, so several are moved last and flattened.
Tensor stock_softmax(const Tensor& logits, const at::DimVector& dims, bool log) {
  if (dims.size() == 1) {
    // The backward pass of jagged tensors knows the last dim only as -1.
    const int64_t dim = dims[0] == logits.dim() - 1 ? -1 : dims[0];
    return log ? logits.log_softmax(dim) : logits.softmax(dim);
  }
  at::DimVector last(dims.size());
  std::iota(last.begin(), last.end(), logits.dim() - std::ssize(dims));
  const Tensor moved = logits.movedim(dims, last);
  return stock_softmax(moved.flatten(last[0]), {last[0]}, log)
      .reshape_as(moved)
      .movedim(last, dims);
}

// A vector, so that it broadcasts along a loss's classes.
Tensor along_classes(Tensor values, const Loss& loss) {
  while (values.dim() < loss.input.dim() - loss.class_dim()) values = values.unsqueeze(-1);
  return values;
}

// A loss's targets as a mass on each class: a row's loss is -sum(mass * log_softmax(logits)).
struct Targets {
  Tensor mass;
  Tensor weights;  // What each row adds to the divisor of a mean.
  Tensor kept;     // False for an ignored row. It broadcasts to the input.
  Tensor logits;   // Zeros in ignored rows, which then pass on no NaN.

  explicit Targets(const Loss& loss) {
    const int64_t dim = loss.class_dim();
    TORCH_CHECK_NOT_IMPLEMENTED(
        !loss.is_shard(), "cross_entropy: part of the classes has only the fused first derivative");
    const auto options = loss.input.options().dtype(compute_type(loss.dtype));
    const Tensor weight =
        loss.weight ? loss.weight->to(options) : at::ones_symint({loss.classes}, options);
    Tensor probabilities = loss.target;
    if (loss.has_probabilities()) {
      weights = at::ones_symint(loss.row_sizes(), options);
      kept = at::ones({}, options.dtype(at::kBool));
    } else {
      const Tensor target = loss.target.to(at::kLong), counted = target != loss.ignore_index;
      // This is also the range check.
      weights = weight.index_select(0, at::where(counted, target, 0).flatten()).reshape_as(target) *
                counted;
      kept = counted.unsqueeze(dim);
      probabilities =
          target.unsqueeze(dim) == along_classes(at::arange(loss.classes, target.options()), loss);
    }
    const Tensor smoothed = probabilities.to(options) * (1 - loss.smoothing) +
                            at::ones({}, options) * loss.smoothing / loss.classes;
    mass = at::where(kept, smoothed * along_classes(weight, loss), 0);
    logits = at::where(kept, loss.input, 0);
  }
};

Tensor log_probabilities(const Tensor& logits, const Loss& loss) {
  return ops::softmax_along(logits, loss.class_dim(), compute_type(loss.dtype), /*log=*/true);
}

// No mass adds nothing, even at a logit of -inf.
Tensor where_counted(const Tensor& log_p, const Tensor& mass) {
  return at::where((mass == 0) & (log_p == -kInfinity), 0, log_p);
}

}  // namespace

Tensor hide(const Tensor& values, const Load& load, double fill) {
  Tensor result =
      is_boolean(load.mask) ? at::where(condition_for(values, *load.mask), values, fill) : values;
  if (!load.is_causal) return result;
  // Unlike arange, this is a DTensor when `values` is.
  const auto positions = [&](int64_t dim) {
    return values.new_ones_symint({values.sym_size(dim)}, at::kLong).cumsum(0);
  };
  return at::where(positions(-1) <= positions(-2).unsqueeze(1), result, fill);
}

Tensor scaled(const Tensor& values, const Load& load) {
  const auto& [scale, mask, is_causal, safe, row_scale] = load;
  return row_scale ? values * *row_scale : scale ? values * *scale : values;
}

Tensor logits(const Softmax& call) {
  const ScalarType dtype = call.options.dtype, compute = compute_type(dtype);
  const Load& load = call.options.load;
  Tensor result = scaled(readable_as(call.input, dtype).to(compute), load);
  if (load.mask && !is_boolean(load.mask)) result = result + load.mask->to(compute);
  return hide(result, load, -kInfinity);
}

Tensor softmax(const Softmax& call) {
  const Options& options = call.options;
  const Tensor values = logits(call);
  const Tensor result = stock_softmax(fill_empty_rows(values, 0, values, -kInfinity, options),
                                      members(options.dims), options.log);
  return fill_empty_rows(result, nothing(options), values, -kInfinity, options).to(options.dtype);
}

Tensor softmax_backward(const SoftmaxBackward& call) {
  const auto& [grad, output, options] = call;
  const ScalarType compute = compute_type(output.scalar_type());
  const Tensor y = output.to(compute),
               g = options.log ? grad.to(compute) : hide(grad.to(compute), options.load, 0);
  Tensor result =
      options.log ? g - y.exp() * row_sum(g, options) : y * (g - row_sum(g * y, options));
  result = fill_empty_rows(scaled(result, options.load), 0, y, nothing(options), options);
  return hide(result, options.load, 0).to(options.dtype);
}

Tensor softmax_tangent(const Tensor& output, const Tensor& input_tangent,
                       const Tensor& mask_tangent, const Options& options) {
  const ScalarType compute = compute_type(options.dtype);
  Tensor t;
  if (input_tangent.defined()) {
    t = scaled(readable_as(input_tangent, options.dtype).to(compute), options.load);
  }
  if (mask_tangent.defined()) {
    t = t.defined() ? t + mask_tangent.to(compute) : mask_tangent.to(compute).expand_as(output);
  }
  t = hide(t, options.load, 0);
  const Tensor y = output.to(compute);
  const Tensor result =
      options.log ? t - row_sum(y.exp() * t, options) : y * (t - row_sum(y * t, options));
  return fill_empty_rows(result, 0, y, nothing(options), options).to(options.dtype);
}

std::pair<Tensor, Tensor> reduce_losses(const Tensor& losses, const Tensor& weights,
                                        const Loss& loss) {
  const Tensor divisor = weights.sum();
  Tensor result = loss.reduction == at::Reduction::None ? losses : losses.sum();
  if (loss.reduction == at::Reduction::Mean) result = result / divisor;
  return {result.to(loss.dtype), divisor};
}

Tensor row_gradient(const Tensor& grad, const Tensor& divisor, const Loss& loss) {
  const Tensor wide = grad.to(compute_type(loss.dtype));
  return loss.reduction == at::Reduction::Mean ? wide / divisor : wide;
}

LossResults loss_forward(const Loss& loss) {
  const int64_t dim = loss.class_dim();
  const Targets targets(loss);
  const Tensor log_p = log_probabilities(targets.logits, loss);
  const Tensor terms = targets.mass * -where_counted(log_p, targets.mass);
  const auto [result, divisor] = reduce_losses(terms.sum(dim), targets.weights, loss);
  // amax refuses an empty dim, where the statistics mean nothing anyway.
  const auto top = [&](const Tensor& values) {
    const Tensor kept = at::where(targets.kept, values.detach(), 0);
    return loss.classes == 0 ? kept.sum(dim) : kept.amax(dim);
  };
  return {result, at::stack({top(targets.logits).to(log_p.scalar_type()), -top(log_p)}),
          divisor.detach()};
}

Tensor loss_backward(const LossBackward& call) {
  const Loss& loss = call.loss;
  const int64_t dim = loss.class_dim();
  const Targets targets(loss);
  // The divisor is found again, since the saved one hides its dependence on the weights.
  const Tensor rows = row_gradient(call.grad, targets.weights.sum(), loss);
  const Tensor g = at::where(targets.kept, rows.dim() > 0 ? rows.unsqueeze(dim) : rows, 0);
  const Tensor log_p = log_probabilities(targets.logits, loss),
               total = targets.mass.sum(dim, /*keepdim=*/true);
  // Near a probability of 1, expm1 keeps the gradient's digits.
  const Tensor slope =
      at::where(log_p > -std::numbers::ln2, total * log_p.expm1() + (total - targets.mass),
                total * log_p.exp() - targets.mass);
  return (g * slope).to(loss.input.scalar_type());
}

Tensor target_gradient(const LossBackward& call) {
  const Loss& loss = call.loss;
  const Tensor rows = row_gradient(call.grad, call.divisor, loss);
  Tensor log_p = log_probabilities(loss.input, loss);
  if (!is_known_finite(log_p)) log_p = where_counted(log_p, Targets(loss).mass);
  Tensor factor = (rows.dim() > 0 ? rows.unsqueeze(loss.class_dim()) : rows) * (loss.smoothing - 1);
  if (loss.weight) factor = factor * along_classes(*loss.weight, loss).to(log_p.scalar_type());
  const bool is_watched =
      at::GradMode::is_enabled() || at::areAnyTensorSubclassLike({log_p, factor});
  return is_watched ? log_p * factor : log_p.mul_(factor);
}

}  // namespace softmax_ext::formulas
