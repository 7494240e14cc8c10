// The ops: their schemas, and the structs that their arguments are unpacked into. checks.cpp checks
// those. Exported programs store calls to the ops, so a schema may only gain arguments at its end.
#pragma once

#include <ATen/core/Reduction.h>

#include "ops/op.h"
#include "ops/tensors.h"

namespace softmax_ext {

// ---- Softmax and log-softmax.

// A set of dims, one bit each.
using DimSet = uint64_t;
inline constexpr int64_t kMaxDims = 64;
at::DimVector members(DimSet dims);

// The options of the load step, which turns an input into logits. Whatever applies them takes this
// apart with a structured binding, and so stops compiling when it gains a field.
struct Load {
  optional<Scalar> scale;
  optional<Tensor> mask;
  bool is_causal = false, safe = false;
  optional<Tensor> row_scale;  // In place of `scale`: one value a row, in the compute type.

  bool is_masked() const { return mask || is_causal; }

  // The internal ops end in these fields, in this order.
  static constexpr auto kSchema =
      "Scalar? scale=None, Tensor? mask=None, bool is_causal=False, bool safe=False, "
      "Tensor? row_scale=None";
  auto append_to(const auto& function, const auto&... arguments) const {
    const auto& [scale, mask, is_causal, safe, row_scale] = *this;
    return function(arguments..., scale, mask, is_causal, safe, row_scale);
  }
};

inline bool resolve_safe(optional<bool> safe, bool has_mask, bool is_causal) {
  return safe.value_or(has_mask || is_causal);
}

// What the two passes share. `dtype` is that of the pass's result.
struct Options {
  DimSet dims;
  ScalarType dtype;
  bool log;
  Load load;
};

struct Softmax {
  const Tensor& input;
  Options options;
  MemoryFormat memory_format = MemoryFormat::Contiguous;
};

struct SoftmaxBackward {
  const Tensor &grad, &output;
  Options options;
};

Softmax check_softmax(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype, bool log,
                      optional<MemoryFormat> memory_format = {}, Load load = {});
SoftmaxBackward check_softmax_backward(const Tensor& grad, const Tensor& output, IntArrayRef dim,
                                       ScalarType input_dtype, bool log, Load load);
void check_tensor_scale(const Softmax& call, const Tensor& scale);

// Whether a tensor that broadcasts to the input is constant along `dims`, by its shape alone.
bool has_one_value_a_row(const Tensor& tensor, const Tensor& input, DimSet dims);

// ---- Cross-entropy.

struct Loss {
  const Tensor &input, &target;
  optional<Tensor> weight;
  int64_t ignore_index, reduction;
  double smoothing;
  ScalarType dtype;
  SymInt first_class, classes;

  int64_t class_dim() const { return input.dim() > 1; }
  bool is_shard() const { return classes != input.sym_size(class_dim()); }
  bool has_probabilities() const { return target.is_floating_point(); }
  // The input's shape without its class dim.
  c10::SymDimVector row_sizes() const;
};

struct LossBackward {
  const Tensor &grad, &stats, &divisor;
  Loss loss;
};

// The loss, each row's peak and log-sum, and what a mean divides by.
using LossResults = std::tuple<Tensor, Tensor, Tensor>;

Loss check_loss(const Tensor& input, const Tensor& target, const optional<Tensor>& weight,
                int64_t ignore_index, int64_t reduction, double label_smoothing, ScalarType dtype,
                SymInt first_class, optional<SymInt> classes);
LossBackward check_loss_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                                 const optional<Tensor>& weight, const Tensor& stats,
                                 const Tensor& divisor, int64_t ignore_index, int64_t reduction,
                                 double label_smoothing, SymInt first_class,
                                 optional<SymInt> classes);

// ---- MXNet's SoftmaxOutput.

enum Normalization : int64_t { kNull, kBatch, kValid };

// How the gradient comes from a label. That holds probabilities in the shape of the data, or else
// classes, and lacks their `dim`. The first `batch_dims` dims are vmap's, and are normalised apart.
struct LabelRule {
  int64_t dim, batch_dims;
  double grad_scale;
  int64_t ignore_label;
  bool use_ignore;
  int64_t normalization;
  double smooth_alpha;
  bool out_grad;
};

// ---- The ops.
namespace ops {

// `Scalar`, unlike `float`, refuses a 0-d tensor, which then finds the `tensor_scale` overload.
inline std::string softmax_schema(const char* scale) {
  return c10::str("(Tensor input, int[1] dim=-1, ScalarType? dtype=None, ", scale,
                  "? scale=None, Tensor? mask=None, bool is_causal=False, bool? safe=None, "
                  "MemoryFormat? memory_format=None) -> Tensor");
}

// A tensor as scale is left out, for composites.cpp to apply.
template <bool Log, class Scale>
Softmax unpack_softmax(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype,
                       const optional<Scale>& scale, const optional<Tensor>& mask, bool is_causal,
                       optional<bool> safe, optional<MemoryFormat> memory_format) {
  Load load{{}, mask, is_causal, resolve_safe(safe, given(mask), is_causal)};
  if constexpr (std::is_same_v<Scale, Scalar>) load.scale = scale;
  return check_softmax(input, dim, dtype, Log, memory_format, std::move(load));
}

template <bool Log, class Scale>
using SoftmaxOp = StructOp<Tensor, &unpack_softmax<Log, Scale>>;

inline const SoftmaxOp<false, Scalar> softmax("softmax", softmax_schema("Scalar"));
inline const SoftmaxOp<true, Scalar> log_softmax("log_softmax", softmax_schema("Scalar"));
inline const SoftmaxOp<false, Tensor> softmax_tensor_scale("softmax.tensor_scale",
                                                           softmax_schema("Tensor"));
inline const SoftmaxOp<true, Tensor> log_softmax_tensor_scale("log_softmax.tensor_scale",
                                                              softmax_schema("Tensor"));

// With no option but those that torch's own softmax has.
inline Tensor softmax_along(const Tensor& input, int64_t dim, optional<ScalarType> dtype,
                            bool log) {
  return log ? log_softmax(input, dim, dtype, {}, {}, false, {}, {})
             : softmax(input, dim, dtype, {}, {}, false, {}, {});
}

// Either softmax with any `Load`, which the public ops cannot spell.
inline Softmax unpack_forward(const Tensor& input, IntArrayRef dim, ScalarType dtype, bool log,
                              optional<MemoryFormat> memory_format, const optional<Scalar>& scale,
                              const optional<Tensor>& mask, bool is_causal, bool safe,
                              const optional<Tensor>& row_scale) {
  return check_softmax(input, dim, dtype, log, memory_format,
                       {scale, mask, is_causal, safe, row_scale});
}
inline const StructOp<Tensor, unpack_forward> softmax_forward(
    "_softmax_forward",
    c10::str("(Tensor input, int[1] dim, ScalarType dtype, bool log, MemoryFormat? memory_format, ",
             Load::kSchema, ") -> Tensor"));

inline SoftmaxBackward unpack_backward(const Tensor& grad, const Tensor& output, IntArrayRef dim,
                                       ScalarType input_dtype, bool log,
                                       const optional<Scalar>& scale, const optional<Tensor>& mask,
                                       bool is_causal, bool safe,
                                       const optional<Tensor>& row_scale) {
  return check_softmax_backward(grad, output, dim, input_dtype, log,
                                {scale, mask, is_causal, safe, row_scale});
}
inline const StructOp<Tensor, unpack_backward> softmax_backward(
    "_softmax_backward",
    c10::str("(Tensor grad, Tensor output, int[1] dim, ScalarType input_dtype, bool log, ",
             Load::kSchema, ") -> Tensor"));

// The load step alone, for rows that are sharded.
inline Softmax unpack_logits(const Tensor& input, ScalarType dtype, const optional<Scalar>& scale,
                             const optional<Tensor>& mask, bool is_causal) {
  return check_softmax(input, -1, dtype, /*log=*/false, {}, {scale, mask, is_causal});
}
inline const StructOp<Tensor, unpack_logits> logits(
    "_logits",
    "(Tensor input, ScalarType dtype, Scalar? scale, Tensor? mask, bool is_causal) -> Tensor");

inline const Op<Tensor(const Tensor&, const Tensor&, const optional<Tensor>&, int64_t,
                       std::string_view, double, optional<ScalarType>)>
    cross_entropy("cross_entropy",
                  "(Tensor input, Tensor target, Tensor? weight=None, *, int ignore_index=-100, "
                  "str reduction='mean', float label_smoothing=0.0, ScalarType? dtype=None) "
                  "-> Tensor");

inline const StructOp<LossResults, check_loss> loss_forward(
    "_cross_entropy_forward",
    "(Tensor input, Tensor target, Tensor? weight, int ignore_index, int reduction, "
    "float label_smoothing, ScalarType dtype, SymInt first_class=0, SymInt? classes=None) "
    "-> (Tensor loss, Tensor stats, Tensor divisor)");

inline const StructOp<Tensor, check_loss_backward> loss_backward(
    "_cross_entropy_backward",
    "(Tensor grad, Tensor input, Tensor target, Tensor? weight, Tensor stats, Tensor divisor, "
    "int ignore_index, int reduction, float label_smoothing, SymInt first_class=0, "
    "SymInt? classes=None) -> Tensor");

inline const Op<Tensor(const Tensor&, const Tensor&, double, double, bool, bool, bool,
                       std::string_view, bool, double)>
    softmax_output("softmax_output",
                   "(Tensor data, Tensor label, *, float grad_scale=1.0, float ignore_label=-1.0, "
                   "bool use_ignore=False, bool multi_output=False, bool preserve_shape=False, "
                   "str normalization='null', bool out_grad=False, float smooth_alpha=0.0) "
                   "-> Tensor");

// After the tensors come the fields of a `LabelRule`.
inline const Op<Tensor(const Tensor&, const Tensor&, int64_t, int64_t, double, int64_t, bool,
                       int64_t, double, bool)>
    labelled_softmax("_labelled_softmax",
                     "(Tensor data, Tensor label, int dim, int batch_dims, float grad_scale, "
                     "int ignore_label, bool use_ignore, int normalization, float smooth_alpha, "
                     "bool out_grad) -> Tensor");

}  // namespace ops
}  // namespace softmax_ext
