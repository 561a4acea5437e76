#include "cuda/runtime/tensor_map.h"

#include <array>

#include "cuda/runtime/driver.h"
#include "plan/layout.h"
#include "plan/swizzle.h"

namespace octavo::cuda {
namespace {

/// TMA only moves FP8 codes, so they are declared as bytes.
CUtensorMapDataType type_of(DType dtype) {
  if (dtype == DType::float32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  if (dtype == DType::float16) return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  return is_fp8(dtype) ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
}

}  // namespace

CUtensorMap make_tensor_map(const View& view, int box_rows) {
  const int bytes = element_bytes(view.dtype);
  const auto [batches, rows, columns] = view.shape;
  // An axis of length 1 may come with any stride, but TMA checks it all the same.
  const cuuint64_t row_bytes =
      rows > 1 ? view.strides.row * bytes : round_up(columns * bytes, kRowAlignmentBytes);
  const cuuint64_t batch_bytes = batches > 1 ? view.strides.batch * bytes : row_bytes;

  const std::array lengths{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows),
                           static_cast<cuuint64_t>(batches)};
  const std::array strides{row_bytes, batch_bytes};
  const std::array<cuuint32_t, 3> box{static_cast<cuuint32_t>(kSwizzleRowBytes / bytes),
                                      static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> every_element{1, 1, 1};
  CUtensorMap map{};
  check(driver().encode_tensor_map(&map, type_of(view.dtype), lengths.size(), view.data,
                                   lengths.data(), strides.data(), box.data(), every_element.data(),
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA");
  return map;
}

}  // namespace octavo::cuda
