// Feeds damaged payloads to both decoders on the CPU. `make fuzz` runs it under AddressSanitizer
// and UBSan, where every buffer is a heap block of its exact size.
//
//   octavo_fuzzer [CASES [FIRST_SEED]]
//
// A decoder must refuse just the sizes that the format rules out, and else match the reference.
#include <algorithm>
#include <cstdint>
#include <exception>
#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include "harness/codec_fixture.h"
#include "octavo/error.h"

namespace octavo::test {
namespace {

struct Case {
  bool padded;
  Direction direction;
  std::int64_t bucket_codes;  ///< the padded format's row_dim
  std::int64_t columns;       ///< of the output
  Array bytes;
  Layout layout;
};

bool one_in(Random& random, int count) { return random.between(1, count) == 1; }

Case draw_sound_case(Random& random) {
  // A few are large enough to be shared among threads.
  const bool large = one_in(random, 200);
  const Shape shape{1, random.between(0, large ? 200 : 6), random.between(0, large ? 1500 : 300)};
  const Array x = random.activations(DType::float32, shape);
  const Direction direction = random.pick(kDirections);
  const bool padded = !one_in(random, 3);
  const std::int64_t codes = padded ? 4 * random.between(1, one_in(random, 4) ? 80 : 8)
                                    : codec::encoded_width(shape.columns) - 8;
  return {padded,
          direction,
          codes,
          shape.columns,
          padded ? wire::encode_padded(x, direction, codes) : wire::encode(x, direction),
          random.pick(kPayloadLayouts)};
}

void damage_contents(Random& random, Case& c) {
  using Limits = std::numeric_limits<std::int32_t>;
  const auto codes = static_cast<int>(c.bucket_codes);
  const int rarity = random.between(1, 20);
  for_each_index(c.bytes.shape, [&](Index index) {
    if (index.column % 4 != 0 || index.column % (codes + 8) < codes) return;
    // As multipliers, these are zeros, subnormals, NaNs and an infinity.
    const std::int32_t words[] = {
        random.between(-2, codes + 2),  codes, Limits::max(), Limits::min(), 0x7F800000,
        static_cast<int>(random.bits())};
    if (one_in(random, rarity)) wire::set_word(c.bytes, index, random.pick(words));
  });
  if (one_in(random, 10)) c.bytes = random.patterns(wire::kByte, c.bytes.shape);
}

void damage_sizes(Random& random, Case& c) {
  const auto nudged = [&](std::int64_t size) {
    const std::int64_t units[] = {1, 4, c.bucket_codes + 8};
    const std::int64_t unit = random.pick(units);
    return size + unit * random.between(-3, 3);
  };
  if (one_in(random, 6)) {
    const std::int64_t width = std::max<std::int64_t>(0, nudged(c.bytes.shape.columns));
    // The bytes stay as they lie, so later rows take codes for tags.
    c.bytes.shape.columns = width;
    c.bytes.elements.resize(c.bytes.shape.elements(), 0xA5);
  }
  if (one_in(random, 4)) c.columns = std::max<std::int64_t>(0, nudged(c.columns));
  if (one_in(random, 10)) c.bucket_codes = nudged(c.bucket_codes);
  if (one_in(random, 20)) c.layout = random.pick(kRowMajorLayouts);
}

bool is_decodable(const Case& c, const codec::Payload& payload) {
  const bool aligned =
      c.layout.offset % 4 == 0 && (payload.rows == 1 || payload.row_stride % 4 == 0);
  if (!aligned && !c.bytes.elements.empty()) return false;
  if (!c.padded) return payload.width == codec::encoded_width(c.columns);
  return c.bucket_codes > 0 && c.bucket_codes % 4 == 0 && payload.width % (c.bucket_codes + 8) == 0;
}

void decode(const Case& c, const codec::Payload& payload, const View& out) {
  const auto operation = [&](const Context& context) {
    c.padded ? codec::decode_padded(payload, out, c.direction, c.bucket_codes, context)
             : codec::decode(payload, out, c.direction, context);
  };
  Context context{.device = {}, .threads = 2, .workspace = {}};
  const Buffer workspace(DeviceKind::cpu,
                         std::vector(workspace_bytes(context, operation), kPoison));
  context.workspace = workspace.bytes();
  operation(context);
}

Verdict survives(std::uint64_t seed, std::uint64_t& refusals) {
  Random random(seed);
  Case c = draw_sound_case(random);
  damage_contents(random, c);
  damage_sizes(random, c);

  const Tensor input(DeviceKind::cpu, c.bytes, c.layout);
  const codec::Payload payload = wire::payload_of(input.view());
  const DType dtype = random.pick(kFloatTypes);
  const Tensor out(DeviceKind::cpu, dtype, {1, payload.rows, c.columns},
                   random.pick(kRowMajorLayouts));
  const Array poison = out.read();
  try {
    decode(c, payload, out.view());
  } catch (const ValueError& error) {
    ++refusals;
    if (is_decodable(c, payload)) return testing::AssertionFailure() << error.what();
    return has_bits("the refused output", out, poison);
  }
  if (!is_decodable(c, payload)) return testing::AssertionFailure() << "wrong sizes were accepted";
  return has_bits("the output", out,
                  c.padded ? wire::decode_padded(c.bytes, poison, c.direction, c.bucket_codes)
                           : wire::decode(c.bytes, poison, c.direction));
}

int fuzz(std::uint64_t cases, std::uint64_t first_seed) {
  std::uint64_t refusals = 0;
  for (std::uint64_t seed = first_seed; seed < first_seed + cases; ++seed) {
    if (const Verdict verdict = survives(seed, refusals); !verdict) {
      std::cerr << "Seed " << seed << " fails: " << verdict.message() << '\n';
      return 1;
    }
  }
  std::cout << cases - refusals << " payloads were decoded, and " << refusals << " refused.\n";
  return 0;
}

}  // namespace
}  // namespace octavo::test

int main(int count, char** arguments) try {
  return octavo::test::fuzz(count > 1 ? std::stoull(arguments[1]) : 20000,
                            count > 2 ? std::stoull(arguments[2]) : 0);
} catch (const std::exception& error) {
  std::cerr << "octavo_fuzzer [CASES [FIRST_SEED]]: " << error.what() << '\n';
  return 1;
}
