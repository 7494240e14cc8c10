// What a tensor is in Python. No op is told, and some subclasses keep their meaning there.
#pragma once

#include <ATen/core/Tensor.h>
#include <Python.h>

#include <string_view>

namespace softmax_ext {

// Needs no GIL, since the tensor keeps its Python object, and so the type, alive.
inline bool has_python_type(const at::Tensor& tensor, std::string_view name) {
  PyObject* const object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  for (PyTypeObject* type = object ? Py_TYPE(object) : nullptr; type; type = type->tp_base) {
    if (type->tp_name == name) return true;
  }
  return false;
}

}  // namespace softmax_ext
