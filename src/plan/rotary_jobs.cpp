#include "plan/rotary_jobs.h"

#include <algorithm>
#include <cstdint>

namespace octavo {
namespace {

/// Unlike TMA, a plain load takes a stride of 0.
bool keeps_alignment(std::int64_t length, std::int64_t stride, DType dtype) {
  return length <= 1 || stride * element_bytes(dtype) % kRowAlignmentBytes == 0;
}

RotaryAccess access_of(const View& view) {
  if (view.data == nullptr) return RotaryAccess::bfloat16_chunks;
  const bool is_aligned = is_row_major(view) &&
                          reinterpret_cast<std::uintptr_t>(view.data) % kRowAlignmentBytes == 0 &&
                          keeps_alignment(view.shape.rows, view.strides.row, view.dtype) &&
                          keeps_alignment(view.shape.batches, view.strides.batch, view.dtype);
  if (!is_aligned) return RotaryAccess::elements;
  return view.dtype == DType::bfloat16 ? RotaryAccess::bfloat16_chunks : RotaryAccess::chunks;
}

RotaryAccess access_of(const HeadsView& view) {
  const bool is_aligned = keeps_alignment(view.heads, view.head_stride, view.first.dtype);
  return is_aligned ? access_of(view.first) : RotaryAccess::elements;
}

RotaryAccess access_of(const HeadNorm& norm) {
  return std::max(access_of(norm.weight), access_of(norm.bias));
}

RotaryAccess access_of(const HeadLayout& layout, const RotaryTables& tables) {
  if (!layout.has_whole_chunks()) return RotaryAccess::elements;
  if (layout.gathers_tables()) return RotaryAccess::chunks;
  return std::max(access_of(tables.cos), access_of(tables.sin));
}

}  // namespace

RotaryAccess access_of(const RotaryJob& job) {
  RotaryAccess access = access_of(job.plan.layout, job.tables);
  for (const RotaryJob::Tensor& tensor : job.tensors) {
    access = std::max({access, access_of(tensor.x), access_of(tensor.y), access_of(tensor.norm)});
  }
  return access;
}

RotaryAccess access_of(const RotaryGradientJob& job) {
  RotaryAccess access = access_of(job.plan.layout, job.tables);
  for (const RotaryGradientJob::Tensor& tensor : job.tensors) {
    access = std::max({access, access_of(tensor.x), access_of(tensor.norm),
                       access_of(tensor.gradient), access_of(tensor.x_gradient)});
  }
  return access;
}

}  // namespace octavo
