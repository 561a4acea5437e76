// Casts whose blocks find the amax of a strip of tiles together.
#include <cstdint>

#include "harness/cast_forms.h"
#include "harness/device_test.h"
#include "harness/reference.h"

namespace octavo::test::strips_test {
namespace {

constexpr Granularity kLines[] = {Granularity::row, Granularity::column};

class Strips : public OnEachDevice {
 protected:
  /// `lines` is the shape of a cast by rows, and is transposed for one by columns.
  Verdict casts(Shape lines, Granularity granularity, DType dtype, const Layout& x_layout,
                const Layout& code_layout) {
    const Shape shape =
        granularity == Granularity::row ? lines : Shape{lines.batches, lines.columns, lines.rows};
    const DType fp8 = random_.pick(kFp8Types);
    const auto name = join(dtype, ' ', shape, " in ", x_layout, " by ", granularity, " to ", fp8,
                           " in ", code_layout);
    return in_case(name, [&] {
      const ScaleRule rule = ScaleRule::standard(fp8);
      const Tensor x(device(), random_.activations(dtype, shape), x_layout);
      const Tensor amax(device(), Array(DType::float32, scale_shape(shape, granularity)), kPacked);
      const auto out =
          QuantizedTensor::poisoned(device(), fp8, shape, granularity, code_layout, kPacked);
      StripCastJob job{x.view(), local_form(out, rule), {}};
      job.form.source = ScaleSource::amax;
      job.form.amax = ScaleMap::of(amax.view(), granularity);
      const Tensor counters(device(), Array(DType::float32, {1, 1, job.order().strips()}), kPacked);
      job.counters = static_cast<std::uint32_t*>(counters.view().data);
      const Verdict resets = resets_counters(device(), [&](CounterReset reset) {
        job.reset = reset;
        backend()->cast_strips(job);
      });
      return resets &
             has_bits("the form", out, reference::quantize(x.read(), fp8, granularity, rule));
    });
  }
};

// A strip's last block has two whole tiles, a whole and a short one, or only one.
TEST_P(Strips, SmallCastsOfEachEnding) {
  for (const Granularity granularity : kLines) {
    for (const Layout& codes : {kAligned, kAlignedColumns}) {
      for (const DType dtype : kFloatTypes) {
        ASSERT_TRUE(casts({1, 136, 512}, granularity, dtype, kAligned, codes));
      }
      for (const std::int64_t length : {256, 384, 401}) {
        ASSERT_TRUE(casts({2, 128, length}, granularity, DType::bfloat16, kAligned, codes));
      }
    }
  }
}

TEST_P(Strips, ReadAnyLayout) {
  for (const Layout& layout : kInputLayouts) {
    ASSERT_TRUE(casts({1, 130, 515}, random_.pick(kLines), random_.pick(kFloatTypes), layout,
                      random_.pick(kCodeLayouts)));
  }
}

// A strip with more blocks than a GPU runs at once stands in for a GPU that is busy with other
// work: the first blocks wait in vain for the rest, and have to get by without them.
TEST_P(Strips, AreCastRightThoughTheirBlocksCannotSynchronize) {
  for (const Granularity granularity : kLines) {
    ASSERT_TRUE(
        casts({1, 3, 1200 * kTileLength + 5}, granularity, DType::bfloat16, kAligned, kAligned));
  }
}

OCTAVO_RUN_ON_EACH_DEVICE(Strips);

}  // namespace
}  // namespace octavo::test::strips_test
