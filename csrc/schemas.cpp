// The ops' schemas. Exported programs store calls to them, so arguments may only be appended.
#include <torch/library.h>

#include <string>

TORCH_LIBRARY(softmax_ext, library) {
  const auto define = [&](const std::string& schema) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };
  // `Scalar`, unlike `float`, refuses a 0-d tensor, which then finds the second overload.
  for (const std::string name : {"softmax", "log_softmax"}) {
    for (const auto& [overload, scale] : {std::pair{"", "Scalar"}, {".tensor_scale", "Tensor"}}) {
      define(name + overload + "(Tensor input, int[1] dim=-1, ScalarType? dtype=None, " + scale +
             "? scale=None, Tensor? mask=None, bool is_causal=False, bool? safe=None, "
             "MemoryFormat? memory_format=None) -> Tensor");
    }
  }
  define(
      "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, *, int ignore_index=-100, "
      "str reduction='mean', float label_smoothing=0.0, ScalarType? dtype=None) -> Tensor");
  define(
      "softmax_output(Tensor data, Tensor label, *, float grad_scale=1.0, float ignore_label=-1.0, "
      "bool use_ignore=False, bool multi_output=False, bool preserve_shape=False, "
      "str normalization='null', bool out_grad=False, float smooth_alpha=0.0) -> Tensor");

  define(
      "_logits(Tensor input, ScalarType dtype, Scalar? scale, Tensor? mask, bool is_causal) "
      "-> Tensor");
  define(
      "_softmax_backward(Tensor grad, Tensor output, int[1] dim, ScalarType input_dtype, bool log, "
      "Scalar? scale=None, Tensor? mask=None, bool is_causal=False, bool safe=False) -> Tensor");
  define(
      "_cross_entropy_forward(Tensor input, Tensor target, Tensor? weight, int ignore_index, "
      "int reduction, float label_smoothing, ScalarType dtype, SymInt first_class=0, "
      "SymInt? classes=None) -> (Tensor loss, Tensor stats, Tensor divisor)");
  define(
      "_cross_entropy_backward(Tensor grad, Tensor input, Tensor target, Tensor? weight, "
      "Tensor stats, Tensor divisor, int ignore_index, int reduction, float label_smoothing, "
      "SymInt first_class=0, SymInt? classes=None) -> Tensor");
  define(
      "_labelled_softmax(Tensor data, Tensor label, int dim, int batch_dims, float grad_scale, "
      "int ignore_label, bool use_ignore, int normalization, float smooth_alpha, bool out_grad) "
      "-> Tensor");
}
