#include "bindings/codec.h"

#include <cstdint>

#include "bindings/tensors.h"
#include "octavo/codec.h"
#include "plan/row_cast_plan.h"

namespace octavo::bindings {
namespace {

using nanobind::handle;

codec::Direction direction_of(bool backward) {
  return backward ? codec::Direction::backward : codec::Direction::forward;
}

Workspace workspace_to_encode(std::int64_t columns) {
  return columns <= kMaxColumnsWithoutWorkspace ? Workspace::none : Workspace::measured;
}

void encode(handle host, handle x, handle payload, bool backward) {
  Tensors tensors("codec.encode");
  const View input = tensors.matrix("x", x);
  const codec::Payload bytes = tensors.payload("the payload", payload);
  tensors.run(host, workspace_to_encode(input.shape.columns), [&](const Context& context) {
    codec::encode(input, bytes, direction_of(backward), context);
  });
}

void decode(handle host, handle payload, handle out, bool backward) {
  Tensors tensors("codec.decode");
  const codec::Payload bytes = tensors.payload("the payload", payload);
  const View result = tensors.matrix("dtype", out);
  tensors.run(host, Workspace::none, [&](const Context& context) {
    codec::decode(bytes, result, direction_of(backward), context);
  });
}

void encode_padded(handle host, handle x, handle payload, bool backward, std::int64_t row_dim) {
  Tensors tensors("codec.encode_padded");
  const View input = tensors.matrix("x", x);
  const codec::Payload bytes = tensors.payload("the payload", payload);
  tensors.run(host, workspace_to_encode(row_dim), [&](const Context& context) {
    codec::encode_padded(input, bytes, direction_of(backward), row_dim, context);
  });
}

void decode_padded(handle host, handle payload, handle out, bool backward, std::int64_t row_dim) {
  Tensors tensors("codec.decode_padded");
  const codec::Payload bytes = tensors.payload("the payload", payload);
  const View result = tensors.matrix("dtype", out);
  tensors.run(host, [&](const Context& context) {
    codec::decode_padded(bytes, result, direction_of(backward), row_dim, context);
  });
}

}  // namespace

void define_codec(nanobind::module_& module) {
  module.def("encode", encode);
  module.def("decode", decode);
  module.def("encode_padded", encode_padded);
  module.def("decode_padded", decode_padded);
}

}  // namespace octavo::bindings
