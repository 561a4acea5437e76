#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds the cost model's predictions, and the terms that calibration fits its factors to.
void define_costs(nanobind::module_& module);

}  // namespace octavo::bindings
