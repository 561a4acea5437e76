// The backward pass of a gated product.
//
// The job runs twice. The values that it stores are held to float64, and its forms and sums must
// then be what those values give. So a failure tells whether a formula or a cast is at fault.
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/cast_forms.h"
#include "harness/device_test.h"
#include "harness/fused_reference.h"

namespace octavo::test {
namespace {

constexpr DType kFp8 = DType::e4m3;

/// What is wanted of one of the job's matrices, as a set of bits.
enum Part : std::uint8_t {
  kRowTiles = 1,
  kColumnTiles = 2,
  kFolds = 4,  ///< in both of those
  kSums = 8,
  kValues = 16,
  kGivenRows = 32,
  kGivenTensor = 64,
  kBlocks = 128,
};

constexpr unsigned kTiles = kRowTiles | kColumnTiles;

struct Wanted {
  const char* name;
  std::array<unsigned, 3> parts;  ///< of the gate's gradient, up's, and the product
};

constexpr std::array kNames{"the gate's gradient", "up's gradient", "the product"};
constexpr Wanted kRecipes[] = {
    {"rowwise", {kTiles | kFolds | kSums, kTiles | kFolds | kSums, kGivenRows}},
    {"blockwise", {kTiles, kTiles, kBlocks}},
    {"tensorwise", {kValues, kValues, kGivenTensor}}};
constexpr Wanted kPartial[] = {
    {"dX alone", {kRowTiles | kFolds, kRowTiles | kFolds, 0}},
    {"every dW", {kColumnTiles | kFolds, kColumnTiles | kFolds, kGivenRows}},
    {"the gate's dW", {kColumnTiles, 0, 0}},
    {"up's dW and bias", {0, kColumnTiles | kFolds | kSums, 0}},
    {"the biases", {kSums, kSums, 0}},
    {"down's dW", {0, 0, kBlocks}},
    {"a mixture", {kValues | kSums, kTiles | kValues, kGivenRows}}};

/// The outputs for one matrix, and what they should come to hold.
class Outputs {
 public:
  Outputs(DeviceKind device, unsigned parts, const Array& values, Random& random)
      : device_(device), values_(values) {
    const auto fold = [&](Granularity by) {
      return (parts & kFolds) != 0 ? std::optional(by) : std::nullopt;
    };
    if (parts & kRowTiles) add_local(Granularity::row_tile, fold(Granularity::column), random);
    if (parts & kColumnTiles) add_local(Granularity::column_tile, fold(Granularity::row), random);
    if (parts & kBlocks) add_local(Granularity::block, std::nullopt, random);
    if (parts & kGivenRows) add_given(Granularity::row, random);
    if (parts & kGivenTensor) add_given(Granularity::tensor, random);
    if (parts & kSums) {
      sums_.emplace(device, DType::float32, scale_shape(values.shape, Granularity::column_tile));
      job_.tile_column_sums = static_cast<float*>(sums_->view().data);
    }
    if (parts & kValues) {
      job_.values = stored_.emplace(device, values.dtype, values.shape, kAligned).view();
    }
  }

  const TileOutputs& for_job() const { return job_; }

  Verdict verdict(const char* name) const {
    Verdict verdict = testing::AssertionSuccess();
    if (stored_) verdict = has_bits("the values of a second run", *stored_, values_);
    if (sums_) verdict = verdict & has_tile_sums(*sums_, values_);
    for (const auto& [out, wanted] : forms_) {
      verdict = verdict & has_bits(join("the form by ", out.granularity), out, wanted);
    }
    return verdict ? verdict
                   : testing::AssertionFailure() << "\n  of " << name << verdict.message();
  }

 private:
  struct Form {
    QuantizedTensor out;
    QuantizedArray wanted;
  };

  void add_local(Granularity tiles, std::optional<Granularity> fold_by, Random& random) {
    constexpr ScaleRule kRule = ScaleRule::for_gradients(kFp8);
    ScaleMap fold_map;
    Array input = values_;
    if (fold_by) {
      const Array fold = random.powers_of_two(scale_shape(input.shape, *fold_by), -11, -5);
      fold_map = ScaleMap::of(folds_.emplace_back(device_, fold).view(), *fold_by);
      input = folded(input, fold, *fold_by);
    }
    const bool by_rows = tiles == Granularity::row_tile;
    forms_.push_back({QuantizedTensor::poisoned(device_, kFp8, input.shape, tiles,
                                                by_rows ? kAligned : kAlignedColumns,
                                                by_rows ? kPackedColumns : kPacked),
                      reference::quantize(input, kFp8, tiles, kRule)});
    job_.forms.at(job_.form_count++) = local_form(forms_.back().out, kRule, fold_map);
  }

  void add_given(Granularity granularity, Random& random) {
    const Array scales = random.scales(scale_shape(values_.shape, granularity), -9, -3);
    forms_.push_back({{Tensor(device_, kFp8, values_.shape, kAlignedColumns),
                       Tensor(device_, scales), granularity},
                      reference::quantize_with(values_, kFp8, granularity, scales)});
    CastForm& form = job_.forms.at(job_.form_count++);
    form = local_form(forms_.back().out, ScaleRule::standard(kFp8));
    form.source = ScaleSource::given;
  }

  DeviceKind device_;
  Array values_;
  TileOutputs job_{};
  std::vector<Form> forms_;
  std::vector<Tensor> folds_;
  std::optional<Tensor> sums_;
  std::optional<Tensor> stored_;
};

struct Case {
  Shape shape;
  DType dtype;
  Activation activation;
  bool spoiled = false;
};

class FusedTiles : public OnEachDevice {
 protected:
  Verdict differentiates(const Case& c, const Wanted& wanted) {
    return in_case(join("cast_gated_gradient, ", c.activation, ", of ", c.dtype, ' ', c.shape,
                        c.spoiled ? ", with NaN" : "", "; for ", wanted.name),
                   [&] { return run_and_compare(c, wanted); });
  }

 private:
  Verdict run_and_compare(const Case& c, const Wanted& wanted) {
    Array gates = random_.gates(c.dtype, c.shape);
    Array ups = random_.activations(c.dtype, c.shape);
    Array gradients = random_.uniform(c.dtype, c.shape, -2, 2);
    if (c.spoiled) {
      for (Array* array : {&gates, &ups, &gradients}) random_.spoil(*array);
    }
    const Tensor gate(device(), gates, kAligned);
    const Tensor up(device(), ups, kPacked);
    const Tensor gradient(device(), gradients, kAligned);
    GatedGradientJob job{{gate.view(), up.view(), c.activation}, gradient.view(), {}, {}, {}, {}};
    const std::array results{&job.gate_gradient, &job.up_gradient, &job.product};

    const std::array exact{reference::gate_gradient(c.activation, gates, ups, gradients),
                           reference::activated_times(c.activation, gates, gradients),
                           reference::activated_times(c.activation, gates, ups)};
    std::vector<Tensor> values;
    for (TileOutputs* result : results) {
      result->values = values.emplace_back(device(), c.dtype, c.shape, kAligned).view();
    }
    backend()->cast_gated_gradient(job);
    Verdict verdict = testing::AssertionSuccess();
    std::vector<Outputs> outputs;
    for (std::size_t i = 0; i < results.size(); ++i) {
      verdict = verdict & is_within(kNames[i], values[i], exact[i]);
      *results[i] =
          outputs.emplace_back(device(), wanted.parts[i], values[i].read(), random_).for_job();
    }
    if (!verdict) return verdict;

    verdict = resets_counters(device(), [&](CounterReset reset) {
      job.reset = reset;
      backend()->cast_gated_gradient(job);
    });
    for (std::size_t i = 0; i < results.size(); ++i) {
      verdict = verdict & outputs[i].verdict(kNames[i]);
    }
    return verdict;
  }
};

TEST_P(FusedTiles, SmallShapes) {
  for (const Shape shape : {Shape{1, 128, 128}, Shape{1, 1, 8}, Shape{1, 17, 144}}) {
    for (const Wanted& recipe : kRecipes) {
      ASSERT_TRUE(differentiates({shape, DType::bfloat16, Activation::silu}, recipe));
    }
  }
}

TEST_P(FusedTiles, EveryDtypeAndActivation) {
  for (const DType dtype : kFloatTypes) {
    for (const Activation activation : kActivations) {
      for (const Wanted& recipe : kRecipes) {
        ASSERT_TRUE(differentiates({{1, 131, 136}, dtype, activation}, recipe));
      }
    }
  }
}

TEST_P(FusedTiles, ManyTiles) {
  for (const Shape shape : {Shape{1, 385, 520}, Shape{1, 2, kMostGatedColumns}}) {
    ASSERT_TRUE(differentiates({shape, DType::bfloat16, Activation::silu}, kRecipes[0]));
  }
}

TEST_P(FusedTiles, SmallPartsOfTheResults) {
  for (const Wanted& part : kPartial) {
    ASSERT_TRUE(differentiates({{1, 131, 40}, random_.pick(kFloatTypes), Activation::silu}, part));
  }
}

TEST_P(FusedTiles, ConfineNanAndInfinityToTheirGroups) {
  for (const Activation activation : kActivations) {
    for (const Wanted& recipe : kRecipes) {
      ASSERT_TRUE(
          differentiates({{1, 131, 264}, random_.pick(kFloatTypes), activation, true}, recipe));
    }
  }
}

OCTAVO_RUN_ON_EACH_DEVICE(FusedTiles);

}  // namespace
}  // namespace octavo::test
