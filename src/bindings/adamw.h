#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds the optimizer's step to the module.
void define_adamw(nanobind::module_& module);

}  // namespace octavo::bindings
