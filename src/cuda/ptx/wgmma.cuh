// The tensor core instruction: a warpgroup adds a[64, K] b[N, K]ᵀ to sums in its registers. K spans
// 32 bytes, which are 32 FP8 codes or 16 values of 16 bits.
//
// Sum i of lane l in warp w is row 16w + l / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (l % 4)
// + i % 2.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/address.cuh"
#include "numerics/formats.h"

namespace octavo::cuda::ptx {

inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaDepth = 32;  ///< in bytes
/// A 2:4 sparse `a` covers twice the depth with the same number of codes.
inline constexpr int kSparseWgmmaDepth = 2 * kWgmmaDepth;

/// A `wgmma` descriptor for rows of 128 bytes in shared memory, in the 128-byte swizzle, starting
/// on a multiple of 1024.
class MatrixDescriptor {
 public:
  __device__ explicit MatrixDescriptor(const void* first_row)
      : start_(shared_address(first_row) % kAddressRange / kUnitBytes) {}

  /// Moves by whole groups of eight rows, or along K within the row.
  __device__ MatrixDescriptor moved(std::uint32_t bytes, std::uint32_t times = 1) const {
    MatrixDescriptor next = *this;
    next.start_ += bytes / kUnitBytes * times;
    return next;
  }

  __device__ std::uint64_t bits() const { return kSwizzle128 | kEightRowStride | start_; }

 private:
  static constexpr std::uint32_t kUnitBytes = 16;
  static constexpr std::uint32_t kAddressRange = 1U << 18;
  static constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 / kUnitBytes} << 32;
  static constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;

  std::uint32_t start_;
};

/// Keeps uses of the accumulators from moving across `wgmma_wait`, which names no registers.
template <int Count>
__device__ inline void fence_operand(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

/// Must stand between ordinary use of the registers and the first `wgmma` on them.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Inline assembly has to spell out every register. The sums come last, so that one list serves
// all widths; that makes the operands before them outputs in name only.
// clang-format off
#define OCTAVO_NAMES_32 \
  "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
  "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31, %32, %33, %34"
#define OCTAVO_NAMES_64 OCTAVO_NAMES_32 ", " \
  "%35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63, %64, %65, %66"
#define OCTAVO_NAMES_96 OCTAVO_NAMES_64 ", " \
  "%67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, " \
  "%95, %96, %97, %98"
#define OCTAVO_NAMES_128 OCTAVO_NAMES_96 ", " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, " \
  "%127, %128, %129, %130"
#define OCTAVO_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define OCTAVO_SUMS_16(i) \
  OCTAVO_SUMS_4(i), OCTAVO_SUMS_4((i) + 4), OCTAVO_SUMS_4((i) + 8), OCTAVO_SUMS_4((i) + 12)
#define OCTAVO_SUMS_32(i) OCTAVO_SUMS_16(i), OCTAVO_SUMS_16((i) + 16)
#define OCTAVO_SUMS_64(i) OCTAVO_SUMS_32(i), OCTAVO_SUMS_32((i) + 32)
#define OCTAVO_SUMS_96(i) OCTAVO_SUMS_64(i), OCTAVO_SUMS_32((i) + 64)
#define OCTAVO_SUMS_128(i) OCTAVO_SUMS_64(i), OCTAVO_SUMS_64((i) + 64)

#define OCTAVO_WGMMA(columns, count, depth, types, transposes)                        \
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k" #depth ".f32." types  \
               " {" OCTAVO_NAMES_##count "}, %0, %1, keep, 1, 1" transposes "; }"     \
               : "+l"(a_bits), "+l"(b_bits), "+r"(keep), OCTAVO_SUMS_##count(0))
// Only the 16-bit forms could transpose their operands, so only they have to say that they don't.
#define OCTAVO_WGMMA_TYPES(columns, count)                    \
  if constexpr (std::is_same_v<A, BFloat16>) {                \
    OCTAVO_WGMMA(columns, count, 16, "bf16.bf16", ", 0, 0");  \
  } else if constexpr (std::is_same_v<A, Float16>) {          \
    OCTAVO_WGMMA(columns, count, 16, "f16.f16", ", 0, 0");    \
  } else if constexpr (std::is_same_v<A, E5M2>) {             \
    OCTAVO_WGMMA(columns, count, 32, "e5m2.e4m3", "");        \
  } else if constexpr (std::is_same_v<B, E5M2>) {             \
    OCTAVO_WGMMA(columns, count, 32, "e4m3.e5m2", "");        \
  } else {                                                    \
    OCTAVO_WGMMA(columns, count, 32, "e4m3.e4m3", "");        \
  }
// Input operands are numbered after the sums, so the caller passes their numbers.
#define OCTAVO_SPARSE_WGMMA(columns, count, b_type, operands, ...)                    \
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n"                        \
               "wgmma.mma_async.sp.sync.aligned.m64n" #columns "k64.f32.e4m3." b_type \
               " {" OCTAVO_NAMES_##count "}, " operands ", 0, keep, 1, 1; }"          \
               : "+r"(metadata), "+l"(b_bits), "+r"(keep), OCTAVO_SUMS_##count(0)     \
               : __VA_ARGS__)
#define OCTAVO_SPARSE_WGMMA_TYPES(columns, count, ...)         \
  if constexpr (std::is_same_v<B, E5M2>) {                     \
    OCTAVO_SPARSE_WGMMA(columns, count, "e5m2", __VA_ARGS__);  \
  } else {                                                     \
    OCTAVO_SPARSE_WGMMA(columns, count, "e4m3", __VA_ARGS__);  \
  }
// clang-format on

/// N is twice `Count`. Without `accumulate` the sums are overwritten, which saves zeroing them.
template <typename A, typename B, int Count>
__device__ inline void wgmma(float (&sums)[Count], MatrixDescriptor a, MatrixDescriptor b,
                             bool accumulate) {
  static_assert(Fp8<A> ? std::is_same_v<A, E4M3> || std::is_same_v<B, E4M3> : std::is_same_v<A, B>);
  std::uint64_t a_bits = a.bits();
  std::uint64_t b_bits = b.bits();
  std::uint32_t keep = accumulate ? 1 : 0;
  if constexpr (Count == 32) {
    OCTAVO_WGMMA_TYPES(64, 32)
  } else if constexpr (Count == 64) {
    OCTAVO_WGMMA_TYPES(128, 64)
  } else if constexpr (Count == 96) {
    OCTAVO_WGMMA_TYPES(192, 96)
  } else {
    static_assert(Count == 128);
    OCTAVO_WGMMA_TYPES(256, 128)
  }
}

/// Adds the product of a sparse `a` in e4m3. Lane l gives the metadata of row l / 4 + 8 * (l % 2)
/// of its warp, for the 32 columns from 32 * (l / 2 % 2) on.
template <Fp8 B>
__device__ inline void sparse_wgmma(float (&sums)[128], MatrixDescriptor a, std::uint32_t metadata,
                                    MatrixDescriptor b) {
  std::uint64_t b_bits = b.bits();
  std::uint32_t keep = 1;
  OCTAVO_SPARSE_WGMMA_TYPES(256, 128, "%131, %1, %0", "l"(a.bits()))
}

/// Half as wide, with `a` in registers: a warp's 16 rows of 32 codes, as `ldmatrix` gives them.
template <Fp8 B>
__device__ inline void sparse_wgmma(float (&sums)[64], uint4 a, std::uint32_t metadata,
                                    MatrixDescriptor b, bool accumulate) {
  std::uint64_t b_bits = b.bits();
  std::uint32_t keep = accumulate ? 1 : 0;
  OCTAVO_SPARSE_WGMMA_TYPES(128, 64, "{%67, %68, %69, %70}, %1, %0", "r"(a.x), "r"(a.y), "r"(a.z),
                            "r"(a.w))
}

}  // namespace octavo::cuda::ptx
