#include "ops/lines.h"

#include <ATen/ops/empty_permuted.h>

#include <bit>

namespace softmax_ext {
namespace {

// How many elements one stride leads through, from the last of these dims towards the first.
int64_t run_of(const Tensor& tensor, IntArrayRef dims) {
  const IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t run = 1;
  for (auto dim = dims.rbegin(); dim != dims.rend() && strides[*dim] == run * strides[dims.back()];
       ++dim) {
    run *= sizes[*dim];
  }
  return run;
}

}  // namespace

Lines::Lines(const Tensor& lead, DimSet dims) : lead_(lead), dims_(dims) {
  const IntArrayRef sizes = lead.sizes(), strides = lead.strides();
  // An expanded dim counts as the slowest, unless it is reduced.
  const auto rank = [&](int64_t dim) {
    return static_cast<uint64_t>(strides[dim] - !(dims >> dim & 1));
  };
  const auto slower = [&](int64_t a, int64_t b) { return rank(a) > rank(b); };
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    auto& list = dims >> dim & 1 ? reduced_ : kept_;
    if (sizes[dim] != 1) list.insert(std::ranges::upper_bound(list, dim, slower), dim);
  }
  for (const int64_t dim : reduced_) length *= sizes[dim];
  for (const int64_t dim : kept_) {
    (!reduced_.empty() && slower(reduced_.back(), dim) ? inner : outer) *= sizes[dim];
  }
}

bool Lines::can_walk(const Tensor& tensor) const { return run_of(tensor, reduced_) == length; }

int64_t Lines::run_in(const Tensor& tensor) const { return run_of(tensor, kept_); }

bool Lines::are_crossed_in(const Tensor& tensor) const {
  const auto is_unit = [strides = tensor.strides()](int64_t dim) { return strides[dim] == 1; };
  return std::ranges::any_of(kept_, is_unit) && !is_unit(kept_.back());
}

int64_t Lines::innermost_stride(const Tensor& tensor) const {
  return reduced_.empty() ? 1 : tensor.stride(inner > 1 ? kept_.back() : reduced_.back());
}

at::DimVector Lines::strides_in_order(const Tensor& tensor) const {
  at::DimVector strides(tensor.strides());
  const int64_t own_dims = tensor.dim() - (lead_.dim() - 1);
  int64_t stride = 1;
  for (auto dim = kept_.rbegin(); dim != kept_.rend(); ++dim) {
    strides[own_dims + *dim - (*dim > std::countr_zero(dims_))] = stride;
    stride *= lead_.size(*dim);
  }
  if (own_dims > 0) strides[0] = stride;
  return strides;
}

Tensor Lines::regrouped(ScalarType dtype) const {
  at::DimVector order;
  for (int64_t dim = 0; dim < lead_.dim(); ++dim) {
    if (lead_.size(dim) == 1) order.push_back(dim);
  }
  // The fastest dim stays so, which keeps both copies in runs.
  const bool as_columns = inner > 1;
  order.append(as_columns ? reduced_ : kept_);
  order.append(as_columns ? kept_ : reduced_);
  return at::empty_permuted(lead_.sizes(), order, lead_.options().dtype(dtype));
}

cpu::Operand Lines::operand(const Tensor& tensor, int64_t step) const {
  // Asking for a mutable pointer would make a lazily cloned input copy itself.
  cpu::Operand operand{const_cast<void*>(tensor.const_data_ptr()), tensor.scalar_type(), {}, step};
  const IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  for (int64_t dim = std::ssize(sizes) - lead_.dim(); dim < std::ssize(sizes); ++dim) {
    operand.strides.push_back(dim < 0 || sizes[dim] == 1 ? 0 : strides[dim]);
  }
  return operand;
}

cpu::Operand Lines::line_operand(const Tensor& tensor) const {
  cpu::Operand values = operand(tensor);
  const auto first = values.strides.begin();
  std::rotate(first, first + 1, first + 1 + std::countr_zero(dims_));
  return values;
}

cpu::Operand Lines::query_index() const {
  cpu::Operand index{nullptr, at::kLong, cpu::Dims(lead_.dim()), 0};
  index.strides[lead_.dim() - 2] = 1;
  return index;
}

cpu::Shape Lines::arrange(std::initializer_list<cpu::Operand*> operands) const {
  cpu::Shape shape{{}, length, inner};
  cpu::Dims fastest;  // Of each merged dim.
  for (const int64_t dim : kept_) {
    const int64_t size = lead_.sizes()[dim];
    const auto continues = [&](const cpu::Operand* operand) {
      return !operand || operand->strides[fastest.back()] == operand->strides[dim] * size;
    };
    if (!fastest.empty() && std::ranges::all_of(operands, continues)) {
      shape.sizes.back() *= size;
      fastest.back() = dim;
    } else {
      shape.sizes.push_back(size);
      fastest.push_back(dim);
    }
  }
  if (kept_.empty()) shape.sizes.push_back(1);
  for (cpu::Operand* operand : operands) {
    if (!operand) continue;
    if (!reduced_.empty()) operand->step = operand->strides[reduced_.back()];
    int64_t merged[kMaxDims];
    merged[0] = 0;
    for (size_t i = 0; i < fastest.size(); ++i) merged[i] = operand->strides[fastest[i]];
    operand->strides.clear();
    for (size_t i = 0; i < shape.sizes.size(); ++i) operand->strides.push_back(merged[i]);
  }
  return shape;
}

}  // namespace softmax_ext
