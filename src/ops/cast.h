// Puts a cast together from a back end's jobs.
#pragma once

#include <optional>
#include <span>

#include "ops/call.h"

namespace octavo {

struct CastTarget {
  QuantizedView out;  ///< of the input's shape; its data is row-major or column-major
  ScaleRule rule;
  bool scale_is_given = false;
  ScaleMap fold = {};  ///< see CastForm

  CastTarget transposed() const {
    return {out.transposed(), rule, scale_is_given, fold.transposed()};
  }
};

/// Makes up to two FP8 forms of `x`, and a matrix's column sums, in as few reads as can be.
void cast(Call& call, const View& x, std::span<const CastTarget> targets,
          const std::optional<View>& column_sums = std::nullopt);

/// Casts by rows into the codec's buckets. `x` isn't empty, and may have any strides.
void cast_into_buckets(Call& call, const View& x, const CastTarget& target, const Buckets& buckets);

inline void cast(Call& call, const View& x, const CastTarget& target) {
  cast(call, x, std::span(&target, 1));
}

}  // namespace octavo
