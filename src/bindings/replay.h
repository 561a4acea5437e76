#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds signature and replay, which repeat a pass for tensors of a known layout.
void define_replay(nanobind::module_& module);

}  // namespace octavo::bindings
