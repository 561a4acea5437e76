// An array laid out in a device's memory, with poison wherever it has no element.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "harness/array.h"
#include "harness/buffer.h"

namespace octavo::test {

/// A line is a row, or a column if `by_columns`.
struct Layout {
  enum class Lines : std::uint8_t {
    packed,   ///< follow each other without a gap
    aligned,  ///< lie a multiple of 16 bytes apart, with a gap; so do matrices
    odd,      ///< lie an odd number of elements apart, with a gap
    shared,   ///< are all the same memory
  };

  const char* name;
  Lines lines;
  bool by_columns = false;
  int step = 1;    ///< from one element of a line to the next
  int offset = 0;  ///< of the first element from an aligned address
  bool has_guards = false;

  friend std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
    return stream << layout.name;
  }
};

inline constexpr Layout kPacked{"packed rows", Layout::Lines::packed};
inline constexpr Layout kAligned{"aligned rows", Layout::Lines::aligned};
inline constexpr Layout kOdd{"odd rows", Layout::Lines::odd};
inline constexpr Layout kShifted{"rows one past aligned", Layout::Lines::aligned, false, 1, 1};
inline constexpr Layout kPackedColumns{"packed columns", Layout::Lines::packed, true};
inline constexpr Layout kAlignedColumns{"aligned columns", Layout::Lines::aligned, true};
inline constexpr Layout kOddColumns{"odd, shifted columns", Layout::Lines::odd, true, 1, 1};
inline constexpr Layout kScattered{"every other element", Layout::Lines::odd, false, 2};
inline constexpr Layout kOneRow{"one row repeated", Layout::Lines::shared};
inline constexpr Layout kOneColumn{"one column repeated", Layout::Lines::shared, true};

inline constexpr Layout kRowMajorLayouts[] = {kAligned, kPacked, kOdd, kShifted};
inline constexpr Layout kOddStartLayouts[] = {
    kPacked, kShifted, {"packed rows from 3 past aligned", Layout::Lines::packed, false, 1, 3}};
inline constexpr Layout kCodeLayouts[] = {kAligned,        kPacked,        kOdd,       kShifted,
                                          kAlignedColumns, kPackedColumns, kOddColumns};
inline constexpr Layout kScaleLayouts[] = {kPacked, kPackedColumns, kScattered, kOddColumns};
inline constexpr Layout kInputLayouts[] = {kAligned,   kPacked,         kOdd,
                                           kShifted,   kAlignedColumns, kOddColumns,
                                           kScattered, kOneRow,         kOneColumn};

/// With a line of poison before and after it, where a stray write shows even without a sanitizer.
constexpr Layout guarded(Layout layout) {
  layout.has_guards = true;
  return layout;
}

class Tensor {
 public:
  /// An output: all poison.
  Tensor(DeviceKind device, DType dtype, Shape shape, const Layout& layout = kPacked);
  /// An input. Where elements share memory the last one wins, so expectations start from `read`.
  Tensor(DeviceKind device, const Array& array, const Layout& layout = kPacked);

  const View& view() const { return view_; }

  struct Contents {
    Array array;
    std::vector<std::int64_t> stray_writes;  ///< in elements from the view's start
  };

  Contents inspect() const;
  Array read() const { return inspect().array; }

 private:
  View view_;
  std::int64_t guard_;  ///< in elements, on each side
  std::int64_t offset_;
  Buffer buffer_;
};

inline float* floats_of(const Tensor& tensor) { return static_cast<float*>(tensor.view().data); }

struct QuantizedTensor {
  /// An output.
  static QuantizedTensor poisoned(DeviceKind device, DType dtype, Shape shape,
                                  Granularity granularity, const Layout& code_layout,
                                  const Layout& scale_layout);
  /// An input.
  static QuantizedTensor of(DeviceKind device, const QuantizedArray& array,
                            const Layout& code_layout, const Layout& scale_layout);

  QuantizedView view() const { return {codes.view(), scales.view(), granularity}; }
  QuantizedArray read() const { return {codes.read(), scales.read(), granularity}; }

  Tensor codes;
  Tensor scales;
  Granularity granularity;
};

}  // namespace octavo::test
