#include "harness/codec_fixture.h"

#include <string>

namespace octavo::test {
namespace {

std::string describe(Direction direction, std::int64_t row_dim, const Layout& payload_layout) {
  return join(direction == Direction::forward ? "forward" : "backward",
              row_dim == kPlain ? "" : join(", row_dim ", row_dim), "; payload in ",
              payload_layout);
}

}  // namespace

Verdict CodecTest::encodes(const Array& values, Direction direction, std::int64_t row_dim,
                           const Layout& layout) {
  const Layout payload_layout = random_.pick(kPayloadLayouts);
  const std::string description = join("encoding ", values.dtype, ' ', values.shape, " in ", layout,
                                       "; ", describe(direction, row_dim, payload_layout));
  return in_case(description, [&] {
    const Tensor x(device(), values, layout);
    const Array wanted = row_dim == kPlain ? wire::encode(x.read(), direction)
                                           : wire::encode_padded(x.read(), direction, row_dim);
    const Tensor bytes(device(), wire::kByte, wanted.shape, payload_layout);
    const codec::Payload payload = wire::payload_of(bytes.view());
    run([&](const Context& context) {
      row_dim == kPlain ? codec::encode(x.view(), payload, direction, context)
                        : codec::encode_padded(x.view(), payload, direction, row_dim, context);
    });
    return has_bits("the payload", bytes, wanted);
  });
}

Verdict CodecTest::decodes(const Array& bytes, Direction direction, std::int64_t row_dim,
                           DType dtype, std::int64_t columns, const Layout& layout) {
  const Layout payload_layout = random_.pick(kPayloadLayouts);
  const std::string description = join("decoding ", bytes.shape, " into ", layout, "; ",
                                       describe(direction, row_dim, payload_layout));
  return in_case(description, [&] {
    const Tensor input(device(), bytes, payload_layout);
    const Tensor out(device(), dtype, {1, bytes.shape.rows, columns}, layout);
    const Array wanted = row_dim == kPlain
                             ? wire::decode(bytes, out.read(), direction)
                             : wire::decode_padded(bytes, out.read(), direction, row_dim);
    const codec::Payload payload = wire::payload_of(input.view());
    run([&](const Context& context) {
      row_dim == kPlain ? codec::decode(payload, out.view(), direction, context)
                        : codec::decode_padded(payload, out.view(), direction, row_dim, context);
    });
    return has_bits("the output", out, wanted);
  });
}

}  // namespace octavo::test
