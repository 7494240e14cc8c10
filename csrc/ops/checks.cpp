// The checks on the ops' arguments, which real and fake tensors share.
#include <ATen/EmptyTensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <Python.h>

#include <bit>

#include "ops/schemas.h"

namespace softmax_ext {
namespace {

std::string name_of(ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

// For a symbolic size this records an assertion, where a comparison would specialise the graph.
bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }

// One op's checks, whose messages name the op and the argument.
struct Check {
  const char* op;

  void computes_in(const char* name, ScalarType dtype) const {
    TORCH_CHECK_NOT_IMPLEMENTED(is_supported(dtype), op, ": ", name, " is ", name_of(dtype),
                                ", but only float32, float64, bfloat16 and float16 are supported. "
                                "Pass one of them as dtype=");
  }

  void floating(const char* name, ScalarType dtype) const {
    TORCH_CHECK_TYPE(is_supported(dtype), op, ": ", name,
                     " must be float32, float64, bfloat16 or float16, not ", name_of(dtype));
  }

  void dtype(const char* name, const Tensor& tensor, ScalarType expected) const {
    TORCH_CHECK_TYPE(tensor.scalar_type() == expected, op, ": ", name, " must be ",
                     name_of(expected), ", not ", name_of(tensor.scalar_type()));
  }

  // Every tensor but the input itself passes through here.
  void device(const char* name, const Tensor& tensor, const Tensor& input) const {
    TORCH_CHECK_VALUE(tensor.device() == input.device(), op, ": ", name, " is on device ",
                      tensor.device(), ", but the input is on ", input.device());
    check_storage(op, name, tensor);
  }

  // Stock ops serve nested tensors, and those lack what these options need.
  void nested(const Tensor& input, const Options& options) const {
    const bool is_jagged = input.layout() == at::kJagged;
    const auto is_ragged = [&](int64_t dim) {
      const SymInt size = input.sym_size(dim);
      return size.is_symbolic() && size.toSymNodeImplUnowned()->is_nested_int();
    };
    const at::DimVector dims = members(options.dims);
    const char* const option =
        options.load.is_causal ? "is_causal"
        : dims.size() > 1 && (!is_jagged || std::ranges::any_of(dims, is_ragged))
            ? "this tuple as dim"
        : !is_jagged && options.load.mask ? "mask"
        : !is_jagged && options.load.safe ? "safe"
                                          : nullptr;
    TORCH_CHECK_NOT_IMPLEMENTED(!option, op, ": input is a nested tensor, which cannot take ",
                                option);
  }

  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const {
    const auto sizes = tensor.sym_sizes();
    TORCH_CHECK_VALUE(
        std::ranges::equal(sizes, expected, [](auto& a, auto& b) { return holds(a.sym_eq(b)); }),
        op, ": ", name, " must have shape ", expected, ", not ", sizes);
  }

  void broadcasts(const char* name, const Tensor& tensor, const Tensor& input) const {
    bool fits = tensor.dim() <= input.dim();
    for (int64_t dim = -tensor.dim(); fits && dim < 0; ++dim) {
      const SymInt size = tensor.sym_size(dim);
      fits = size.maybe_as_int() == 1 ||
             holds(size.sym_eq(1).sym_or(size.sym_eq(input.sym_size(dim))));
    }
    TORCH_CHECK_VALUE(fits, op, ": ", name, " of shape ", tensor.sym_sizes(),
                      " does not broadcast to the input's shape ", input.sym_sizes());
  }

  DimSet dims(IntArrayRef dims, const Tensor& input) const {
    const int64_t rank = std::max<int64_t>(input.dim(), 1);
    TORCH_CHECK_VALUE(rank <= kMaxDims, op, ": input has ", rank,
                      " dims, but at most 64 are supported");
    TORCH_CHECK_VALUE(!dims.empty(), op, ": dim must name at least one dim");
    DimSet set = 0;
    for (const int64_t dim : dims) {
      TORCH_CHECK_INDEX(-rank <= dim && dim < rank, op,
                        ": dim out of range (expected to be in range of [", -rank, ", ", rank - 1,
                        "], but got ", dim, ")");
      const DimSet bit = DimSet{1} << (dim < 0 ? dim + rank : dim);
      TORCH_CHECK_VALUE(!(set & bit), op, ": dim ", dims, " has a repeated dim");
      set |= bit;
    }
    return set;
  }

  // Also drops undefined tensors, which is how some callers say None.
  void load(Load& load, const Tensor& input, DimSet dims, ScalarType output_dtype) const {
    auto& [scale, mask, is_causal, safe, row_scale] = load;
    if (!given(mask)) mask.reset();
    if (!given(row_scale)) row_scale.reset();
    TORCH_CHECK_TYPE(!scale || !scale->isComplex(), op, ": scale must be real");
    TORCH_CHECK_VALUE(!is_causal || input.dim() >= 2, op,
                      ": is_causal needs an input of at least two dims, not ", input.dim());
    if (mask) {
      // Its elements are uninitialised: the triangle is in its Python attributes.
      TORCH_CHECK_TYPE(!has_python_type(*mask, "CausalBias"), op,
                       ": mask is a CausalBias, which an op cannot read. Pass it to "
                       "torch_softmax_ext.",
                       op, " as torch made it: a cast, a copy or an export drops its lengths");
      TORCH_CHECK_TYPE(is_boolean(mask) || is_supported(mask->scalar_type()), op,
                       ": mask must be boolean or floating-point, not ",
                       name_of(mask->scalar_type()));
      device("mask", *mask, input);
      broadcasts("mask", *mask, input);
    }
    if (row_scale) {
      TORCH_CHECK_VALUE(!scale, op, ": row_scale cannot be combined with scale");
      dtype("row_scale", *row_scale, compute_type(output_dtype));
      device("row_scale", *row_scale, input);
      broadcasts("row_scale", *row_scale, input);
      TORCH_CHECK_VALUE(has_one_value_a_row(*row_scale, input, dims), op,
                        ": row_scale must have size 1 along dim");
    }
  }
};

Check softmax_check(bool log) { return {log ? "log_softmax" : "softmax"}; }

}  // namespace

// Needs no GIL, since the tensor keeps its Python object, and so the type, alive.
bool has_python_type(const Tensor& tensor, std::string_view name) {
  PyObject* const object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  for (PyTypeObject* type = object ? Py_TYPE(object) : nullptr; type; type = type->tp_base) {
    if (type->tp_name == name) return true;
  }
  return false;
}

void check_storage(const char* op, const char* name, const Tensor& tensor) {
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) {
    return check_storage(op, name, batched->value());
  }
  if (!tensor.has_storage() || tensor.is_nested() || tensor._is_zerotensor() ||
      !(tensor.is_cpu() || tensor.is_cuda()) || at::isTensorSubclassLike(tensor)) {
    return;
  }
  const size_t held = tensor.storage().nbytes(),
               needed = at::detail::computeStorageNbytes(
                   tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(held >= needed, op, ": the storage of ", name, " was freed or shrunk. It has ", held,
              " bytes, but its shape needs ", needed);
}

void check_not_nested(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_nested(), op, ": ", name,
                              " is a nested tensor, which is not supported");
}

int64_t check_choice(const char* op, const char* name, std::string_view value,
                     const std::array<const char*, 3>& choices) {
  const auto found = std::find(choices.begin(), choices.end(), value);
  TORCH_CHECK_VALUE(found != choices.end(), op, ": ", name, " must be '", choices[0], "', '",
                    choices[1], "' or '", choices[2], "', not '", value, "'");
  return found - choices.begin();
}

at::DimVector members(DimSet dims) {
  at::DimVector list;
  for (; dims; dims &= dims - 1) list.push_back(std::countr_zero(dims));
  return list;
}

bool has_one_value_a_row(const Tensor& tensor, const Tensor& input, DimSet dims) {
  return std::ranges::all_of(members(dims), [&](int64_t dim) {
    const int64_t own = dim - (input.dim() - tensor.dim());
    return own < 0 || tensor.dim() == 0 || tensor.sym_size(own).maybe_as_int() == 1;
  });
}

Softmax check_softmax(const Tensor& input, IntArrayRef dim, optional<ScalarType> dtype, bool log,
                      optional<MemoryFormat> memory_format, Load load) {
  const Check check = softmax_check(log);
  const ScalarType result_dtype = dtype.value_or(input.scalar_type());
  check.computes_in(dtype ? "dtype" : "the input's dtype", result_dtype);
  const MemoryFormat format = memory_format.value_or(MemoryFormat::Contiguous);
  TORCH_CHECK_VALUE(format == MemoryFormat::Contiguous || format == MemoryFormat::Preserve,
                    check.op,
                    ": memory_format must be torch.contiguous_format or torch.preserve_format");
  check_storage(check.op, "input", input);
  Softmax call{input, {check.dims(dim, input), result_dtype, log, std::move(load)}, format};
  check.load(call.options.load, input, call.options.dims, result_dtype);
  if (input.is_nested()) check.nested(input, call.options);
  return call;
}

void check_tensor_scale(const Softmax& call, const Tensor& scale) {
  const Check check = softmax_check(call.options.log);
  TORCH_CHECK_TYPE(!scale.is_complex(), check.op, ": scale must be real");
  // As in any torch product, a 0-d CPU tensor serves every device.
  if (scale.dim() > 0 || !scale.is_cpu()) check.device("scale", scale, call.input);
  check_storage(check.op, "scale", scale);
  check.broadcasts("scale", scale, call.input);
}

SoftmaxBackward check_softmax_backward(const Tensor& grad, const Tensor& output, IntArrayRef dim,
                                       ScalarType input_dtype, bool log, Load load) {
  const Check check{"_softmax_backward"};
  check.floating("output", output.scalar_type());
  check_storage(check.op, "output", output);
  check.floating("input_dtype", input_dtype);
  check.dtype("grad", grad, output.scalar_type());
  check.device("grad", grad, output);
  check.shape("grad", grad, output.sym_sizes());
  if (given(load.mask)) check.dtype("mask", *load.mask, at::kBool);
  const DimSet dims = check.dims(dim, output);
  check.load(load, output, dims, output.scalar_type());
  return {grad, output, {dims, input_dtype, log, std::move(load)}};
}

c10::SymDimVector Loss::row_sizes() const {
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.erase(sizes.begin() + class_dim());
  return sizes;
}

Loss check_loss(const Tensor& input, const Tensor& target, const optional<Tensor>& weight,
                int64_t ignore_index, int64_t reduction, double label_smoothing, ScalarType dtype,
                SymInt first_class, optional<SymInt> classes) {
  const Check check{"cross_entropy"};
  check_storage(check.op, "input", input);
  check.computes_in(dtype == input.scalar_type() ? "the input's dtype" : "dtype", dtype);
  TORCH_CHECK_TYPE(widens(input.scalar_type(), dtype), check.op, ": dtype ", name_of(dtype),
                   " does not hold the input's ", name_of(input.scalar_type()));
  TORCH_CHECK_VALUE(input.dim() > 0 && input.dim() <= kMaxDims, check.op,
                    ": input must have 1 to 64 dims, not ", input.dim());
  TORCH_CHECK_VALUE(reduction >= 0 && reduction < at::Reduction::END, check.op,
                    ": reduction must be 0, 1 or 2, not ", reduction);
  TORCH_CHECK_VALUE(label_smoothing >= 0 && label_smoothing <= 1, check.op,
                    ": label_smoothing must be between 0 and 1, not ", label_smoothing);

  const SymInt length = input.sym_size(input.dim() > 1);
  const Loss loss{input,        target,      given(weight) ? weight : std::nullopt,
                  ignore_index, reduction,   label_smoothing,
                  dtype,        first_class, classes.value_or(length)};
  TORCH_CHECK_VALUE(
      holds(first_class.sym_ge(0)) && holds(first_class.sym_le(loss.classes - length)), check.op,
      ": first_class ", first_class, " and the input's ", length, " classes do not fit in classes ",
      loss.classes);
  TORCH_CHECK_VALUE(!classes || (!loss.has_probabilities() && holds(length.sym_gt(0))), check.op,
                    ": classes needs class targets, and an input with at least one class");

  check.device("target", target, input);
  if (loss.has_probabilities()) {
    check.floating("target", target.scalar_type());
    check.shape("a floating-point target holds probabilities, and so", target, input.sym_sizes());
    TORCH_CHECK_VALUE(ignore_index < 0, check.op,
                      ": ignore_index has no meaning for a target of probabilities");
  } else {
    TORCH_CHECK_TYPE(at::isIntegralType(target.scalar_type(), /*includeBool=*/false), check.op,
                     ": target must hold integer classes or floating-point probabilities, not ",
                     name_of(target.scalar_type()));
    check.shape("an integer target holds classes, and so", target, loss.row_sizes());
  }
  if (loss.weight) {
    check.floating("weight", weight->scalar_type());
    check.device("weight", *weight, input);
    check.shape("weight", *weight, {loss.classes});
  }
  return loss;
}

LossBackward check_loss_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                                 const optional<Tensor>& weight, const Tensor& stats,
                                 const Tensor& divisor, int64_t ignore_index, int64_t reduction,
                                 double label_smoothing, SymInt first_class,
                                 optional<SymInt> classes) {
  const Check check{"_cross_entropy_backward"};
  check.floating("stats", stats.scalar_type());
  check.dtype("stats", stats,
              compute_type(input.scalar_type() == at::kDouble ? at::kDouble : stats.scalar_type()));
  const Loss loss = check_loss(input, target, weight, ignore_index, reduction, label_smoothing,
                               stats.scalar_type(), std::move(first_class), std::move(classes));
  auto sizes = loss.row_sizes();
  check.floating("grad", grad.scalar_type());
  check.device("grad", grad, input);
  check.shape("grad", grad, reduction == at::Reduction::None ? sizes : c10::SymDimVector());
  sizes.insert(sizes.begin(), 2);
  check.device("stats", stats, input);
  check.shape("stats", stats, sizes);
  check.dtype("divisor", divisor, loss.dtype);
  check.device("divisor", divisor, input);
  check.shape("divisor", divisor, {});
  return {grad, stats, divisor, loss};
}

}  // namespace softmax_ext
