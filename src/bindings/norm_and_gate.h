// The tuples of a norm, a residual and a gate, and the passes that run those without a product.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "bindings/tensors.h"
#include "layers/gate.h"
#include "layers/norm.h"

namespace octavo::bindings {

Norm read_norm(Tensors& tensors, nanobind::handle tuple, const View& statistics);
/// From a tuple or None.
std::optional<Residual> read_residual(Tensors& tensors, nanobind::handle tuple);
Gate read_gate(Tensors& tensors, nanobind::handle tuple);

void define_norm_and_gate(nanobind::module_& module);

}  // namespace octavo::bindings
