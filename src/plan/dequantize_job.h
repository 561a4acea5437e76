// The jobs that turn FP8 codes back into values.
#pragma once

#include <cstdint>

#include "octavo/view.h"
#include "plan/scale_map.h"

namespace octavo {

/// A prefix sum of `bucket_values` over each matrix of buckets. A matrix may have no buckets.
struct BucketScanJob {
  View tags;  ///< [batches, buckets, 1]; int32, though its dtype says float32
  std::int64_t bucket_codes = 0;
  /// Contiguous [batches, buckets + 1]: where each bucket's values start, and where the last ends.
  std::int64_t* starts = nullptr;
};

struct DequantizeJob {
  View codes;  ///< any strides
  ScaleMap scales;
  View out;  ///< row-major, with the codes' shape unless there are `starts`
  /// Use the codec's `wire_value` and not `real_value`. There is then one scale for each row.
  bool from_wire = false;
  /// If set, `out` is [batches, 1, width], and each row of codes yields the values between its
  /// start and the next. Those past the width are dropped. Columns that no row reaches aren't
  /// written.
  const std::int64_t* starts = nullptr;
};

}  // namespace octavo
