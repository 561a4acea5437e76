#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds both passes of the head and its loss to the module.
void define_head(nanobind::module_& module);

}  // namespace octavo::bindings
