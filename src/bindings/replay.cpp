#include "bindings/replay.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "bindings/objects.h"
#include "bindings/tensors.h"
#include "plan/layout.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;

/// Bytes that are equal for tensors that differ in nothing but values and addresses. None unless
/// each item is None, or is of one of `types` and can be read as it lies.
nb::object signature(const nb::tuple& types, const nb::tuple& tensors) {
  thread_local std::vector<std::int64_t> words;
  words.clear();
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) {
      words.push_back(-1);
      continue;
    }
    bool is_plain = false;
    for (const nb::handle type : types) is_plain = is_plain || type.is(tensor.type());
    const std::optional<DLTensor> found = is_plain ? describe_if_readable(tensor) : std::nullopt;
    if (!found) return nb::none();
    const auto address = reinterpret_cast<std::intptr_t>(found->data) +
                         static_cast<std::int64_t>(found->byte_offset);
    words.insert(words.end(), {found->ndim, found->device.device_type, found->device.device_id,
                               found->dtype.code, found->dtype.bits, address % kRowAlignmentBytes});
    words.insert(words.end(), found->shape, found->shape + found->ndim);
    words.insert(words.end(), found->strides, found->strides + found->ndim);
  }
  return nb::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

/// A copy of nested tuples, with `values[i]` in the place of each list `[i]`.
nb::object substitute(nb::handle pattern, const nb::tuple& values) {
  if (PyList_CheckExact(pattern.ptr())) {
    return values[nb::cast<std::size_t>(nb::handle(PyList_GetItem(pattern.ptr(), 0)))];
  }
  if (!PyTuple_CheckExact(pattern.ptr())) return nb::borrow(pattern);
  const Py_ssize_t size = PyTuple_Size(pattern.ptr());
  nb::object copy = checked(PyTuple_New(size));
  for (Py_ssize_t i = 0; i < size; ++i) {
    nb::object item = substitute(PyTuple_GetItem(pattern.ptr(), i), values);
    PyTuple_SetItem(copy.ptr(), i, item.release().ptr());
  }
  return copy;
}

/// Gives the outputs, which each allocator that isn't None makes from `tensors[like]`, once
/// `function` has filled them. Its arguments are a pattern of the tensors and then the outputs.
nb::tuple replay(nb::handle function, const nb::tuple& pattern, const nb::tuple& allocators,
                 std::size_t like, const nb::tuple& tensors) {
  std::vector<nb::object> allocated;
  allocated.reserve(allocators.size());
  const nb::object source = tensors[like];
  for (const nb::handle allocate : allocators) {
    allocated.push_back(allocate.is_none() ? nb::none() : allocate(source));
  }
  nb::tuple outputs = tuple_of(allocated);
  const nb::object arguments = substitute(pattern, nb::borrow<nb::tuple>(tensors + outputs));
  checked(PyObject_CallObject(function.ptr(), arguments.ptr()));
  return outputs;
}

}  // namespace

void define_replay(nb::module_& module) {
  module.def("signature", signature);
  module.def("replay", replay);
}

}  // namespace octavo::bindings
