// The codec has no jobs of its own but a scan: it lays views over a payload, and hands them to the
// row quantizer and the dequantizer.
#include "octavo/codec.h"

#include <cstddef>
#include <cstdint>
#include <limits>

#include "numerics/wire_format.h"
#include "ops/cast.h"
#include "plan/layout.h"

namespace octavo::codec {
namespace {

constexpr int kWordBytes = 4;
constexpr std::int64_t kMaxTag = std::numeric_limits<std::int32_t>::max();
static_assert(encoded_width(0) == kBucketTrailerBytes);

View bytes_of(const Payload& payload) {
  return {payload.data, DType::e4m3, {1, payload.rows, payload.width}, {0, payload.row_stride, 1}};
}

/// Views a non-empty payload as a stack, with a matrix for each row and a row for each bucket.
struct BucketViews {
  View codes;
  View multipliers;
  View tags;

  BucketViews(const Payload& payload, Direction direction, std::int64_t bucket_codes) {
    const std::int64_t bucket_bytes = bucket_codes + kBucketTrailerBytes;
    const Shape words{payload.rows, payload.width / bucket_bytes, 1};
    const Strides word_strides{payload.row_stride / kWordBytes, bucket_bytes / kWordBytes, 1};
    std::byte* const trailer = static_cast<std::byte*>(payload.data) + bucket_codes;
    codes = {payload.data,
             direction == Direction::forward ? DType::e4m3 : DType::e5m2,
             {words.batches, words.rows, bucket_codes},
             {payload.row_stride, bucket_bytes, 1}};
    multipliers = {trailer, DType::float32, words, word_strides};
    tags = {trailer + kWordBytes, DType::float32, words, word_strides};
  }

  ScaleMap scales() const { return ScaleMap::of(multipliers, Granularity::row); }
};

/// Views each row as a matrix of `pieces` rows of `length`. The last may run past the row's end.
View cut_rows(const View& matrix, std::int64_t pieces, std::int64_t length) {
  const std::int64_t step = is_row_major(matrix) ? 1 : matrix.strides.column;
  return {matrix.data,
          matrix.dtype,
          {matrix.shape.rows, pieces, length},
          {matrix.strides.row, length * step, step}};
}

void check_input(const Checks& check, const View& x, const Payload& payload, std::int64_t width) {
  if (x.shape.batches != 1) check.fail("x has the shape ", x.shape, ", but must be one matrix");
  check.shape("the payload", bytes_of(payload), {1, x.shape.rows, width});
  check.word_rows("the payload", bytes_of(payload));
  check.no_overlap("", "the payload", bytes_of(payload));
}

void check_output(const Checks& check, const Payload& payload, const View& out) {
  check.word_rows("the payload", bytes_of(payload));
  check.output("the output", out, {1, payload.rows, out.shape.columns});
}

void check_row_dim(const Checks& check, std::int64_t row_dim) {
  if (row_dim <= 0 || row_dim % kWordBytes != 0 || row_dim > kMaxTag) {
    check.fail("row_dim is ", row_dim, ", but must be a positive multiple of 4 below 2^31");
  }
}

void cast_to_wire(Call& call, const View& x, const BucketViews& wire, bool has_floor,
                  const Buckets& buckets) {
  const CastTarget target{{wire.codes, wire.multipliers, Granularity::row},
                          wire_rule(wire.codes.dtype, has_floor)};
  cast_into_buckets(call, cut_rows(x, wire.codes.shape.rows, wire.codes.shape.columns), target,
                    buckets);
}

}  // namespace

void encode(const View& x, const Payload& payload, Direction direction, const Context& context) {
  Call call("codec.encode", context);
  call.check().float_view("x", x);
  check_input(call.check(), x, payload, encoded_width(x.shape.columns));
  if (x.shape.rows == 0) return;

  const BucketViews wire(payload, direction, payload.width - kBucketTrailerBytes);
  if (x.shape.columns == 0) {
    call.run(&Backend::fill, wire.multipliers, 0.0F);
    call.run(&Backend::fill, wire.tags, 0.0F);
    return;
  }
  cast_to_wire(call, x, wire, x.shape.rows > kMaxRowsWithoutFloor,
               {.tagged = true, .unused_columns = wire.codes.shape.columns - x.shape.columns});
}

void decode(const Payload& payload, const View& out, Direction direction, const Context& context) {
  const Call call("codec.decode", context);
  const Checks& check = call.check();
  if (payload.width < kBucketTrailerBytes || payload.width % kWordBytes != 0) {
    check.fail("the payload has rows of ", payload.width,
               " bytes, but encoded rows have a multiple of 4, and at least 8");
  }
  check_output(check, payload, out);
  if (encoded_width(out.shape.columns) != payload.width) {
    check.fail("the output has ", out.shape.columns, " columns, which take ",
               encoded_width(out.shape.columns), " bytes, but the payload has rows of ",
               payload.width);
  }
  if (out.shape.elements() == 0) return;

  // With one bucket to a row, the stack is one matrix.
  const BucketViews wire(payload, direction, payload.width - kBucketTrailerBytes);
  const View codes{payload.data, wire.codes.dtype, out.shape, bytes_of(payload).strides};
  const ScaleMap scales{wire.scales().data, {.row = wire.scales().strides.batch}};
  call.run(&Backend::dequantize,
           DequantizeJob{.codes = codes, .scales = scales, .out = out, .from_wire = true});
}

void encode_padded(const View& x, const Payload& payload, Direction direction, std::int64_t row_dim,
                   const Context& context) {
  Call call("codec.encode_padded", context);
  const Checks& check = call.check();
  check_row_dim(check, row_dim);
  check.float_view("x", x);
  const std::int64_t buckets = ceil_div(x.shape.columns, row_dim);
  if (buckets > kMaxTag) {
    check.fail("a row makes ", buckets, " buckets, but tags count below 2^31; raise row_dim");
  }
  check_input(check, x, payload, padded_width(x.shape.columns, row_dim));
  if (x.shape.elements() == 0) return;

  // FBGEMM tags each earlier bucket with minus its distance to the last one, but with several rows
  // it counts to the end of the last whole bucket. Decoders only test whether a tag is positive.
  const std::int64_t distance = x.shape.rows == 1 ? buckets - 1 : x.shape.columns / row_dim;
  const std::int64_t unused = buckets * row_dim - x.shape.columns;
  cast_to_wire(call, x, BucketViews(payload, direction, row_dim), /*has_floor=*/false,
               {.tagged = true,
                .unused_columns = unused,
                .first_tag = static_cast<std::int32_t>(-distance),
                .last_tag = static_cast<std::int32_t>(unused)});
}

void decode_padded(const Payload& payload, const View& out, Direction direction,
                   std::int64_t row_dim, const Context& context) {
  Call call("codec.decode_padded", context);
  const Checks& check = call.check();
  check_row_dim(check, row_dim);
  if (payload.width % (row_dim + kBucketTrailerBytes) != 0) {
    check.fail("the payload has rows of ", payload.width, " bytes, but a row_dim of ", row_dim,
               " makes buckets of ", row_dim + kBucketTrailerBytes,
               "; pass the row_dim that it was encoded with");
  }
  check_output(check, payload, out);
  if (out.shape.elements() == 0 || payload.width == 0) return;

  const BucketViews wire(payload, direction, row_dim);
  std::int64_t* const starts =
      call.take_array<std::int64_t>(payload.rows * (wire.tags.shape.rows + 1));
  call.run(&Backend::scan_buckets, BucketScanJob{wire.tags, row_dim, starts});
  call.run(&Backend::dequantize, DequantizeJob{.codes = wire.codes,
                                               .scales = wire.scales(),
                                               .out = cut_rows(out, 1, out.shape.columns),
                                               .from_wire = true,
                                               .starts = starts});
}

}  // namespace octavo::codec
