#include "harness/tile_results.h"

#include <utility>

#include "harness/cast_forms.h"
#include "harness/device_test.h"

namespace octavo::test {
namespace {

constexpr DType kFp8 = DType::e4m3;

}  // namespace

TileResults::TileResults(DeviceKind device, unsigned parts, Array values, Random& random,
                         const Grouping* grouping)
    : device_(device), values_(std::move(values)), grouping_(grouping), out_shape_(values_.shape) {
  if (grouping != nullptr) out_shape_.rows = grouping->padded_rows();
  const auto fold = [&](Granularity by) {
    return (parts & kFolds) != 0 ? std::optional(by) : std::nullopt;
  };
  if (parts & kRowTiles) add_local(Granularity::row_tile, fold(Granularity::column), random);
  if (parts & kColumnTiles) add_local(Granularity::column_tile, fold(Granularity::row), random);
  if (parts & kBlocks) add_local(Granularity::block, std::nullopt, random);
  if (parts & kGivenRows) add_given(Granularity::row, random);
  if (parts & kGivenColumns) add_given(Granularity::column, random);
  if (parts & kGivenTensor) add_given(Granularity::tensor, random);
  if (parts & kSums) {
    sums_.emplace(device, DType::float32, scale_shape(out_shape_, Granularity::column_tile),
                  guarded(kPacked));
    job_.tile_column_sums = static_cast<float*>(sums_->view().data);
  }
  if (parts & kValues) {
    job_.values = stored_.emplace(device, values_.dtype, values_.shape, kAligned).view();
  }
}

Verdict TileResults::verdict(std::string_view name) const {
  Verdict verdict = testing::AssertionSuccess();
  if (stored_) verdict = has_bits("the values of a second run", *stored_, values_);
  if (sums_) verdict = verdict & has_tile_sums(*sums_, pad(values_));
  for (const auto& [out, wanted] : forms_) {
    verdict = verdict & has_bits(join("the form by ", out.granularity), out, wanted);
  }
  return verdict ? verdict : testing::AssertionFailure() << "\n  of " << name << verdict.message();
}

void TileResults::add_local(Granularity tiles, std::optional<Granularity> fold_by, Random& random) {
  constexpr ScaleRule kRule = ScaleRule::for_layers(kFp8);
  ScaleMap fold_map;
  Array input = values_;
  if (fold_by) {
    const Array fold =
        spoil_unused(random.powers_of_two(factor_shape(*fold_by), -11, -5), *fold_by);
    fold_map = ScaleMap::of(folds_.emplace_back(device_, fold).view(), *fold_by);
    input = Array::generate(DType::float32, input.shape, [&](Index index) {
      return values_.value(index) * fold.value(factor_of(index, *fold_by));
    });
  }
  const QuantizedArray used = reference::quantize(pad(input), kFp8, tiles, kRule);
  const bool by_rows = tiles == Granularity::row_tile;
  forms_.push_back({QuantizedTensor::poisoned(device_, kFp8, out_shape_, tiles,
                                              guarded(by_rows ? kAligned : kAlignedColumns),
                                              guarded(by_rows ? kPackedColumns : kPacked)),
                    {lengthened(used.codes, out_shape_.rows),
                     lengthened(used.scales, scale_shape(out_shape_, tiles).rows), tiles}});
  job_.forms.add(local_form(forms_.back().out, kRule, fold_map));
}

void TileResults::add_given(Granularity granularity, Random& random) {
  const Array scales = spoil_unused(random.scales(factor_shape(granularity), -9, -3), granularity);
  const Array codes = Array::generate(kFp8, values_.shape, [&](Index index) {
    return reference::times_multiplier(values_.value(index),
                                       1 / scales.value(factor_of(index, granularity)));
  });
  forms_.push_back({{Tensor(device_, kFp8, out_shape_, guarded(kAlignedColumns)),
                     Tensor(device_, scales), granularity},
                    {lengthened(pad(codes), out_shape_.rows), scales, granularity}});
  CastForm& form = job_.forms.add(local_form(forms_.back().out, ScaleRule::standard(kFp8)));
  form.source = ScaleSource::given;
}

Shape TileResults::factor_shape(Granularity granularity) const {
  Shape shape = scale_shape(values_.shape, granularity);
  if (grouping_ != nullptr && granularity == Granularity::column)
    shape.batches = grouping_->count();
  return shape;
}

Array TileResults::spoil_unused(Array factors, Granularity granularity) const {
  if (grouping_ == nullptr || granularity != Granularity::row) return factors;
  return grouping_->spoil_rest(std::move(factors));
}

Index TileResults::factor_of(Index element, Granularity granularity) const {
  if (grouping_ != nullptr && granularity == Granularity::column &&
      !grouping_->is_rest(element.row)) {
    element.batch = grouping_->group_of(element.row);
  }
  return reference::group_of(element, granularity);
}

}  // namespace octavo::test
