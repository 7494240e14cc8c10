// A tensor as lines: its reduced dims make the length, and its other dims number the lines.
#pragma once

#include <initializer_list>

#include "cpu/kernels.h"
#include "ops/schemas.h"

namespace softmax_ext {

class Lines {
 public:
  // Dims are taken in the order in which they lie in `lead`. Those of size 1 are dropped, which is
  // the reshape shortcut: with trailing ones `inner` is 1, and the last-dim kernel runs.
  Lines(const Tensor& lead, DimSet dims);

  int64_t outer = 1, length = 1, inner = 1;

  // Whether one stride leads through a whole line of the tensor.
  bool can_walk(const Tensor& tensor) const;

  // How many neighbouring lines one stride leads through, in the tensor.
  int64_t run_in(const Tensor& tensor) const;

  // Whether the lines that are neighbours in the tensor lie along a slower dim of the lead.
  bool are_crossed_in(const Tensor& tensor) const;

  // The tensor's stride along the lead's fastest dim: `inner` if there is one, or the length.
  int64_t innermost_stride(const Tensor& tensor) const;

  // Whether the lines come in the order of their indices.
  bool are_in_order() const { return std::ranges::is_sorted(kept_); }

  // Dense strides in the lines' order, for a tensor with an element a line after any first dim of
  // its own.
  at::DimVector strides_in_order(const Tensor& tensor) const;

  // For the permute route: a new tensor like the lead, with the reduced dims together in memory.
  Tensor regrouped(ScalarType dtype) const;

  // A tensor that broadcasts to the lead, or one with an element a line, in the lead's dims.
  // arrange() finds the step, unless lines have one element: then `step` stands.
  cpu::Operand operand(const Tensor& tensor, int64_t step = 1) const;
  cpu::Operand line_operand(const Tensor& tensor) const;
  // The position in the lead's last dim but one.
  cpu::Operand query_index() const;

  // Merges every pair of dims that all the operands allow, and rewrites their strides to match.
  // Null operands are skipped.
  cpu::Shape arrange(std::initializer_list<cpu::Operand*> operands) const;

 private:
  const Tensor& lead_;
  DimSet dims_;
  at::DimVector kept_, reduced_;
};

}  // namespace softmax_ext
