#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds Recorder and Snapshot, which do what a tape of nn/_fusion does at every operation.
void define_recorder(nanobind::module_& module);

}  // namespace octavo::bindings
