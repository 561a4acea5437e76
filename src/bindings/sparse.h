#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds sparsify, dequantize_sparse and matmul_sparse.
void define_sparse(nanobind::module_& module);

}  // namespace octavo::bindings
