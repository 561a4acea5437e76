#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds the recipes, the activations and the layers' passes to the module.
void define_layers(nanobind::module_& module);

}  // namespace octavo::bindings
