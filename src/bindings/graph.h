#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds the submodule `graph`: the rewriter's IR, and its pipeline.
void define_graph(nanobind::module_& module);

}  // namespace octavo::bindings
