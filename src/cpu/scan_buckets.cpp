#include <cstdint>
#include <cstring>

#include "cpu/jobs.h"
#include "plan/buckets.h"

namespace octavo::cpu {

void scan_buckets(const BucketScanJob& job) {
  const Shape shape = job.tags.shape;
  for (std::int64_t batch = 0; batch < shape.batches; ++batch) {
    std::int64_t* starts = job.starts + batch * (shape.rows + 1);
    starts[0] = 0;
    for (std::int64_t bucket = 0; bucket < shape.rows; ++bucket) {
      std::int32_t tag = 0;
      std::memcpy(&tag, job.tags.at<float>(batch, bucket, 0), sizeof(tag));
      starts[bucket + 1] = starts[bucket] + bucket_values(job.bucket_codes, tag);
    }
  }
}

}  // namespace octavo::cpu
