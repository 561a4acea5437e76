#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds both passes of the rotary embedding to the module.
void define_rotary(nanobind::module_& module);

}  // namespace octavo::bindings
