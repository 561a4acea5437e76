// Checks of arguments. Each error starts with the operation's name.
#pragma once

#include <ostream>
#include <sstream>
#include <string_view>

#include "octavo/error.h"
#include "octavo/quantized.h"

namespace octavo {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Granularity granularity);
std::ostream& operator<<(std::ostream& stream, Shape shape);

class Checks {
 public:
  explicit Checks(std::string_view operation) : operation_(operation) {}

  template <typename Error = ValueError, typename... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    ((message << "octavo." << operation_ << ": ") << ... << parts);
    throw Error(message.str());
  }

  /// Each of these also checks that the view has memory, aligned for its elements.
  void float_view(std::string_view name, const View& view) const;
  void float_view(std::string_view name, const View& view, Shape wanted) const;
  void code_view(std::string_view name, const View& view) const;
  void quantized_view(std::string_view name, const QuantizedView& view) const;
  /// Checks the scales for data of shape `data`.
  void scale(std::string_view name, const View& view, Shape data, Granularity granularity) const;
  /// Checks an output: a row-major float view of the given shape.
  void output(std::string_view name, const View& view, Shape wanted) const;
  /// As `output`, for FP8 codes.
  void code_output(std::string_view name, const View& view, Shape wanted) const;
  /// As `output`, but it may also be column-major.
  void product_output(std::string_view name, const View& view, Shape wanted) const;
  /// Checks output codes, and their scales as an output too unless those are given.
  void quantized_output(std::string_view name, const QuantizedView& view,
                        bool scale_is_given = false) const;
  /// Checks for one row of `length` floats.
  void vector(std::string_view name, const View& view, std::int64_t length) const;
  /// Checks that rows of bytes are aligned for 32-bit words.
  void word_rows(std::string_view name, const View& bytes) const;

  void shape(std::string_view name, const View& view, Shape wanted) const;
  void no_overlap(std::string_view part, std::string_view name, const View& view) const;

 private:
  void memory(std::string_view name, const View& view) const;
  void writable_rows(std::string_view name, const View& view) const;

  std::string_view operation_;
};

}  // namespace octavo
