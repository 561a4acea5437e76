// The prefix sum that gives each bucket's place in the output. A block scans one matrix of buckets.
#include <cub/block/block_scan.cuh>

#include "cuda/jobs.h"
#include "cuda/runtime/launch.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBucketsPerThread = 16;

__global__ void __launch_bounds__(kThreads)
    scan_buckets_kernel(const __grid_constant__ BucketScanJob job) {
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const std::int64_t buckets = job.tags.shape.rows;
  std::int64_t* const starts = job.starts + blockIdx.x * (buckets + 1);
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) starts[0] = 0;

  std::int64_t before = 0;
  for (std::int64_t round = 0; round < buckets; round += kThreads * kBucketsPerThread) {
    const std::int64_t first = round + threadIdx.x * kBucketsPerThread;
    std::int64_t ends[kBucketsPerThread] = {};
#pragma unroll
    for (int i = 0; i < kBucketsPerThread; ++i) {
      if (first + i >= buckets) continue;
      ends[i] = bucket_values(job.bucket_codes,
                              *job.tags.at<const std::int32_t>(blockIdx.x, first + i, 0));
    }
    std::int64_t total = 0;
    Scan(storage).InclusiveSum(ends, ends, total);
#pragma unroll
    for (int i = 0; i < kBucketsPerThread; ++i) {
      if (first + i < buckets) starts[first + i + 1] = before + ends[i];
    }
    before += total;
    __syncthreads();
  }
}

}  // namespace

void scan_buckets(const BucketScanJob& job, cudaStream_t stream) {
  launch(scan_buckets_kernel, {.blocks = job.tags.shape.batches, .threads = kThreads}, stream, job);
}

}  // namespace octavo::cuda
