#pragma once

#include <nanobind/nanobind.h>

namespace octavo::bindings {

/// Adds encode, decode, encode_padded and decode_padded.
void define_codec(nanobind::module_& module);

}  // namespace octavo::bindings
