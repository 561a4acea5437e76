// Python objects at the least cost, for code that runs at every operation of a model.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <span>

namespace octavo::bindings {

/// Keep it in a static: looking an attribute up by a C string builds a new string each time.
inline nanobind::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// Takes over a new reference from Python's C interface, which gives null after an error.
inline nanobind::object checked(PyObject* result) {
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

/// Moves the items into a tuple.
inline nanobind::tuple tuple_of(std::span<nanobind::object> items) {
  nanobind::object tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
  for (std::size_t i = 0; i < items.size(); ++i) {
    PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(i), items[i].release().ptr());
  }
  return nanobind::steal<nanobind::tuple>(tuple.release());
}

/// Null if the dictionary lacks the key.
inline nanobind::handle lookup(nanobind::handle dictionary, nanobind::handle key) {
  PyObject* const found = PyDict_GetItemWithError(dictionary.ptr(), key.ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) throw nanobind::python_error();
  return found;
}

}  // namespace octavo::bindings
