// A step takes each parameter as a tuple, which _core.pyi spells out.
#include "bindings/adamw.h"

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "bindings/tensors.h"
#include "ops/adamw.h"
#include "plan/layout.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;

constexpr std::string_view kOperation = "optim.AdamW";

/// A row of codes may span several dimensions of a contiguous tensor. Any other view stays as it
/// is, and then fails the check of its shape.
View with_rows(const View& view, std::int64_t rows) {
  const Shape shape = view.shape;
  const bool is_packed = is_row_major(view) && view.strides.row == shape.columns;
  if (!is_packed || rows == 0 || shape.rows % rows != 0) return view;
  return View::contiguous(view.data, view.dtype, {1, rows, shape.elements() / rows});
}

class AdamWTensors : public Tensors {
 public:
  AdamWTensors() : Tensors(kOperation) {}

  AdamWParameter parameter(handle tuple) {
    const auto [weight, gradient, number, state, settings, origin] = unpack<6>(tuple);
    AdamWParameter read;
    read.weight = matrix("a parameter", weight);
    read.gradient = matrix("a gradient", gradient);
    read.number = nb::cast<std::uint32_t>(number);
    read.state = read_state(state);
    read_settings(settings, read);
    if (const std::optional<View>& scales = read.state.first_scales) {
      for (View* view : {&read.weight, &read.gradient, &read.state.first, &read.state.second}) {
        *view = with_rows(*view, scales->shape.rows);
      }
    }
    if (!origin.is_none()) {
      const auto [row, column, whole_columns] = unpack<3>(origin);
      read.origin = {nb::cast<std::int64_t>(row), nb::cast<std::int64_t>(column),
                     nb::cast<std::int64_t>(whole_columns)};
    }
    return read;
  }

  /// Null for None.
  const float* scalar(std::string_view name, handle tensor) {
    return static_cast<const float*>(vector(name, tensor, DType::float32, 1));
  }

 private:
  AdamWState read_state(handle tuple) {
    const auto [steps, first, second, first_scales, root_scales] = unpack<5>(tuple);
    const auto moment = [&, is_float = first_scales.is_none()](handle tensor) -> View {
      if (is_float) return matrix("a moment", tensor);
      const codec::Payload codes = payload("a moment", tensor);
      return {codes.data, DType::e4m3, {1, codes.rows, codes.width}, {0, codes.row_stride, 1}};
    };
    const Indices count = indices("a step count", steps);
    if (!count.is_wide || count.count != 1) {
      Checks(kOperation).fail("a step count must be one int64; restore state by load_state_dict");
    }
    // NOLINTNEXTLINE(*-const-cast): other operations only read their indices.
    return {static_cast<std::int64_t*>(const_cast<void*>(count.data)), moment(first),
            moment(second), optional_matrix("a moment's scale", first_scales),
            optional_matrix("a moment's scale", root_scales)};
  }

  void read_settings(handle tuple, AdamWParameter& parameter) {
    const auto [rate, beta1, beta2, epsilon, weight_decay, seed] = unpack<6>(tuple);
    const bool is_number = nb::isinstance<nb::float_>(rate);
    parameter.learning_rate = is_number ? nullptr : scalar("lr", rate);
    parameter.settings = {is_number ? nb::cast<float>(rate) : 0,
                          static_cast<float>(1 - nb::cast<double>(beta1)),
                          static_cast<float>(1 - nb::cast<double>(beta2)),
                          nb::cast<float>(epsilon),
                          nb::cast<float>(weight_decay),
                          nb::cast<std::uint64_t>(seed)};
  }
};

void run_step(handle host, const nb::list& given, handle gradient_scale, handle found_infinity) {
  if (given.empty()) return;
  AdamWTensors tensors;
  std::vector<AdamWParameter> parameters;
  parameters.reserve(given.size());
  for (const handle tuple : given) parameters.push_back(tensors.parameter(tuple));
  const LossScaling scaling{tensors.scalar("grad_scale", gradient_scale),
                            tensors.scalar("found_inf", found_infinity)};
  tensors.run(host, [&](const Context& context) { step_adamw(parameters, scaling, context); });
}

}  // namespace

void define_adamw(nb::module_& module) {
  module.def("step_adamw", run_step, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
}

}  // namespace octavo::bindings
