#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds the scans of modules' attributes that the guards of fusions make at every call.
void define_module_state(nanobind::module_& module);

}  // namespace octavo::bindings
