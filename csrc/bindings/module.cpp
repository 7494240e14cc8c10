// The module torch_softmax_ext._C. Its entries skip the argument parsing of torch.ops, which costs
// more than a tiny softmax, and still go through the dispatcher. They take eager arguments of
// the exact types only, and answer NotImplemented to anything else.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <span>

#include "cpu/plan.h"
#include "ops/backend.h"

namespace softmax_ext {

void set_override(bool enabled);  // In override.cpp.

namespace {

// About a microsecond's work.
constexpr int64_t kTinyElements = 2048;

// Each parse() says whether the object is exactly of the type, and no subclass or stand-in.
bool parse(PyObject* object, Tensor& value) {
  if (!THPVariable_CheckExact(object)) return false;
  value = THPVariable_Unpack(object);
  return true;
}

bool parse(PyObject* object, int64_t& value) {
  int overflow = 1;
  if (PyLong_CheckExact(object)) value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

bool parse(PyObject* object, double& value) {
  if (int64_t integer; parse(object, integer)) return value = integer, true;
  if (!PyFloat_CheckExact(object)) return false;
  value = PyFloat_AS_DOUBLE(object);
  return true;
}

bool parse(PyObject* object, bool& value) {
  value = object == Py_True;
  return PyBool_Check(object);
}

bool parse(PyObject* object, Scalar& value) {
  if (int64_t integer; parse(object, integer)) return value = integer, true;
  if (double real; parse(object, real)) return value = real, true;
  return false;
}

bool parse(PyObject* object, std::string_view& value) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_COMPACT_ASCII(object)) return false;
  value = PyUnicode_AsUTF8(object);
  return true;
}

bool parse(PyObject* object, ScalarType& value) {
  if (!THPDtype_Check(object)) return false;
  value = reinterpret_cast<THPDtype*>(object)->scalar_type;
  return true;
}

bool parse(PyObject* object, MemoryFormat& value) {
  if (!THPMemoryFormat_Check(object)) return false;
  value = reinterpret_cast<THPMemoryFormat*>(object)->memory_format;
  return true;
}

bool parse(PyObject* object, at::DimVector& dims) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) {
    return parse(object, dims.emplace_back(0));
  }
  const std::span items(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
  return std::ranges::all_of(items,
                             [&](PyObject* dim) { return parse(dim, dims.emplace_back(0)); });
}

template <class T>
bool parse(PyObject* object, optional<T>& value) {
  return object == Py_None || parse(object, value.emplace());
}

template <class T>
bool is_tiny(const T& argument) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return argument.is_cpu() && !argument.is_nested() &&
           argument.sym_numel().maybe_as_int() <= kTinyElements;
  }
  return true;
}

// What holds an argument that an op takes as a T.
template <class T>
using Holder = std::conditional_t<std::is_same_v<T, IntArrayRef>, at::DimVector, std::decay_t<T>>;

// Calls the op with all its arguments by position, unless they do not parse.
template <class... Arguments>
optional<Tensor> try_call(const Op<Tensor(Arguments...)>& op, PyObject* const* objects,
                          size_t count) {
  return std::apply([&](auto&&... values) -> optional<Tensor> {
    if (count != sizeof...(values) || !(parse(*objects++, values) && ...)) return {};
    // Handing over the GIL costs more than a tiny call holds it.
    optional<pybind11::gil_scoped_release> release;
    if (!(is_tiny(values) && ...)) release.emplace();
    return op(values...);
  }, std::tuple<Holder<Arguments>...>());
}

template <const auto&... Overloads>
PyObject* enter(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const bool is_watched = at::impl::torch_function_mode_enabled() ||
                          c10::impl::tls_is_dispatch_key_included(DispatchKey::Tracer);
  optional<Tensor> result;
  if (is_watched || !((result = try_call(Overloads, objects, count)) || ...))
    Py_RETURN_NOTIMPLEMENTED;
  return THPVariable_Wrap(*std::move(result));
  END_HANDLE_TH_ERRORS
}

template <const auto&... Overloads>
PyMethodDef entry(const char* name) {
  const auto function = &enter<Overloads...>;
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL};
}

PyMethodDef entries[] = {entry<ops::softmax, ops::softmax_tensor_scale>("softmax"),
                         entry<ops::log_softmax, ops::log_softmax_tensor_scale>("log_softmax"),
                         entry<ops::cross_entropy>("cross_entropy"),
                         entry<ops::softmax_output>("softmax_output"),
                         {}};

// For tests: how this thread's latest call ran on the CPU.
py::dict last_cpu_plan() {
  using namespace py::literals;
  const cpu::Plan& plan = cpu::last_plan();
  constexpr const char* kSchedules[] = {"in registers", "in tiles", "pipelined"};
  constexpr const char* kKept[] = {"nowhere", "in result", "in scratch", "in ring"};
  return py::dict("schedule"_a = kSchedules[int(plan.schedule)], "rows"_a = plan.rows,
                  "is_short"_a = plan.is_short, "may_pack"_a = plan.may_pack,
                  "streams"_a = plan.streams, "prefetches"_a = plan.prefetches,
                  "kept"_a = kKept[int(plan.kept)], "tiles"_a = plan.tiles > 1,
                  "blocks"_a = plan.block_dim >= 0, "chunks"_a = plan.chunks.parts() > 1,
                  "segments"_a = plan.segments.parts() > 1, "shares_chunks"_a = plan.shares_chunks);
}

}  // namespace

PYBIND11_MODULE(_C, module, pybind11::mod_gil_not_used()) {
  if (PyModule_AddFunctions(module.ptr(), entries) < 0) throw pybind11::error_already_set();
  module.def("cpu_capability", cpu_capability);
  module.def("last_cpu_plan", last_cpu_plan);
  module.def("interpreting", [] { return interpreting.load(); });
  module.def("set_interpret", [](bool enabled) { return interpreting.exchange(enabled); });
  module.def("resolve_safe", resolve_safe);
  module.def("set_override", set_override);
}

}  // namespace softmax_ext
