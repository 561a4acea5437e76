#include "ops/adamw.h"

#include <string_view>
#include <vector>

#include "ops/call.h"

namespace octavo {
namespace {

/// Returns its address.
void* checked_state(const Checks& check, const AdamWParameter& parameter, std::string_view name,
                    const View& view, DType dtype, Shape shape) {
  const bool is_packed =
      is_row_major(view) && (shape.rows <= 1 || view.strides.row == shape.columns);
  if (view.dtype != dtype || view.shape != shape || !is_packed) {
    check.fail("the ", name, " of parameter ", parameter.number, " is ", view.dtype, " of ",
               view.shape, ", but must be contiguous ", dtype, " of ", shape,
               "; make a new optimizer after changing a parameter's shape");
  }
  if (is_fp8(dtype)) {
    check.code_view(name, view);
  } else {
    check.float_view(name, view);
  }
  return view.data;
}

ShardOrigin checked_origin(const Checks& check, const AdamWParameter& parameter) {
  const std::int64_t columns = parameter.weight.shape.columns;
  const ShardOrigin origin = parameter.origin.value_or(ShardOrigin{0, 0, columns});
  if (parameter.state.first_scales && origin.column % kTileLength != 0) {
    check.fail("the shard of parameter ", parameter.number, " starts at column ", origin.column,
               ", but moments in FP8 need a multiple of ", kTileLength);
  }
  return origin;
}

AdamWTensor checked_tensor(const Checks& check, const AdamWParameter& parameter) {
  const Shape shape{1, parameter.weight.shape.rows, parameter.weight.shape.columns};
  const Shape tiles = scale_shape(shape, Granularity::row_tile);
  check.float_view("a parameter", parameter.weight, shape);
  check.no_overlap("", "a parameter", parameter.weight);
  check.float_view("a gradient", parameter.gradient, shape);
  if (tiles.elements() > AdamWTensor::kMaxTiles) {
    check.fail("parameter ", parameter.number, " has ", tiles.elements(),
               " tiles of a row, but at most ", AdamWTensor::kMaxTiles, " are possible; split it");
  }

  const AdamWState& state = parameter.state;
  const DType dtype = state.first_scales ? DType::e4m3 : DType::float32;
  AdamWTensor tensor;
  tensor.lay_out(shape, checked_origin(check, parameter));
  tensor.weight = AdamWTensor::Matrix(parameter.weight);
  tensor.gradient = AdamWTensor::Matrix(parameter.gradient);
  tensor.first = checked_state(check, parameter, "first moment", state.first, dtype, shape);
  tensor.second = checked_state(check, parameter, "second moment", state.second, dtype, shape);
  if (state.first_scales) {
    const auto scales = [&](std::string_view name, const View& view) {
      return static_cast<float*>(
          checked_state(check, parameter, name, view, DType::float32, tiles));
    };
    tensor.first_scales = scales("first moment's scale", *state.first_scales);
    tensor.root_scales = scales("second moment's scale", state.root_scales.value_or(View{}));
  }
  return tensor;
}

}  // namespace

void step_adamw(std::span<const AdamWParameter> parameters, const LossScaling& scaling,
                const Context& context) {
  if (parameters.empty()) return;
  Call call("optim.AdamW", context);
  auto* coefficients = call.take_array<AdamWCoefficients>(std::ssize(parameters));
  std::vector<StepCounter> counters;
  std::vector<AdamWTensor> tensors;
  counters.reserve(parameters.size());
  tensors.reserve(parameters.size());
  for (const AdamWParameter& parameter : parameters) {
    // An empty shard counts its steps too, so that all ranks agree on their number.
    counters.push_back({parameter.settings, parameter.learning_rate, parameter.state.steps,
                        coefficients, parameter.number});
    if (parameter.weight.shape.elements() > 0) {
      tensors.push_back(checked_tensor(call.check(), parameter));
      tensors.back().coefficients = coefficients;
    }
    ++coefficients;
  }
  call.run(&Backend::step_adamw, AdamWJob{counters, tensors, scaling});
}

}  // namespace octavo
