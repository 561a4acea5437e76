#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds sparse_sizes, sparsify, dequantize_sparse and matmul_sparse.
void define_sparse(nanobind::module_& module);

}  // namespace octavo::bindings
