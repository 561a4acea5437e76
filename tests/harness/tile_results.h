// The outputs of a tile job for one matrix, and what they should come to hold.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "harness/compare.h"
#include "harness/grouping.h"
#include "harness/random.h"
#include "plan/fused_jobs.h"

namespace octavo::test {

/// What is wanted of the matrix, as a set of bits.
enum Part : std::uint16_t {
  kRowTiles = 1,
  kColumnTiles = 2,
  kFolds = 4,  ///< in both of those
  kSums = 8,
  kValues = 16,
  kGivenRows = 32,
  kGivenTensor = 64,
  kBlocks = 128,
  kGivenColumns = 256,
};

inline constexpr unsigned kTiles = kRowTiles | kColumnTiles;

class TileResults {
 public:
  /// With a grouping, `values` are the unpadded rows. Whatever belongs to the rest is then poison,
  /// in folds and given scales as in the outputs.
  TileResults(DeviceKind device, unsigned parts, Array values, Random& random,
              const Grouping* grouping = nullptr);

  const TileOutputs& for_job() const { return job_; }

  Verdict verdict(std::string_view name) const;

 private:
  struct Form {
    QuantizedTensor out;
    QuantizedArray wanted;
  };

  void add_local(Granularity tiles, std::optional<Granularity> fold_by, Random& random);
  void add_given(Granularity granularity, Random& random);

  /// Of folds and given scales. Those of columns differ from group to group.
  Shape factor_shape(Granularity granularity) const;
  Array spoil_unused(Array factors, Granularity granularity) const;
  Index factor_of(Index element, Granularity granularity) const;
  Array pad(const Array& x) const { return grouping_ != nullptr ? grouping_->pad(x) : x; }

  DeviceKind device_;
  Array values_;
  const Grouping* grouping_;
  Shape out_shape_;
  TileOutputs job_{};
  std::vector<Form> forms_;
  std::vector<Tensor> folds_;
  std::optional<Tensor> sums_;
  std::optional<Tensor> stored_;
};

}  // namespace octavo::test
