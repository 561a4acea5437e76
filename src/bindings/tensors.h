// Reads Python tensors through DLPack's C exchange interface, which copies and allocates nothing.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "octavo/codec.h"
#include "octavo/context.h"
#include "octavo/view.h"
#include "ops/checks.h"
#include "ops/sparse.h"
#include "plan/groups.h"

namespace octavo::bindings {

/// Measuring a workspace is a dry run of the operation, which one that needs none can skip.
enum class Workspace : std::uint8_t { none, measured };

/// Whether each tensor is of one of `types`, and has memory that can be read as it lies.
bool can_read(const nanobind::tuple& types, const nanobind::list& tensors);

/// The items live as long as the tuple.
template <std::size_t Count>
std::array<nanobind::handle, Count> unpack(nanobind::handle tuple) {
  std::array<nanobind::handle, Count> items;
  for (std::size_t i = 0; i < Count; ++i) {
    items[i] = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(i));
    if (!items[i]) throw nanobind::python_error();
  }
  return items;
}

/// The tensors of one call, which must share a device. The views live as long as the tensors.
class Tensors {
 public:
  explicit Tensors(std::string_view operation) : check_(operation) {}

  /// The last two dimensions are the matrix; those before them must merge into one.
  View stack(std::string_view name, nanobind::handle tensor);
  /// The last dimension is the row; those before it must merge into one.
  View matrix(std::string_view name, nanobind::handle tensor);
  std::optional<View> optional_matrix(std::string_view name, nanobind::handle tensor);
  std::optional<View> optional_stack(std::string_view name, nanobind::handle tensor);
  /// Of int32 or int64. All its dimensions must merge into one.
  Indices indices(std::string_view name, nanobind::handle tensor);
  /// A matrix of uint8 with contiguous rows.
  codec::Payload payload(std::string_view name, nanobind::handle tensor);
  /// From a tuple of the data, the metadata, the scale and the number of columns.
  SparseView sparse(nanobind::handle parts);

  /// Runs `operation(context)` on the tensors' device and the framework's current stream there.
  /// `host` supplies the rest: `host.threads()`, and `host.workspace(like, bytes)`.
  template <typename Operation>
  void run(nanobind::handle host, Workspace need, const Operation& operation) {
    Context context = make_context(host);
    const std::size_t bytes = need == Workspace::none ? 0 : workspace_bytes(context, operation);
    const nanobind::object workspace = attach_workspace(host, bytes, context);
    const nanobind::gil_scoped_release unlocked;
    operation(context);
  }

  template <typename Operation>
  void run(nanobind::handle host, const Operation& operation) {
    run(host, Workspace::measured, operation);
  }

 private:
  void find_exchange(std::string_view name, nanobind::handle tensor);
  DLTensor describe(std::string_view name, nanobind::handle tensor);
  /// Rows start at dimension `row_begin`, which counts from the end if it is negative.
  View view_of(std::string_view name, nanobind::handle tensor, int row_begin);
  View lay_out(std::string_view name, const DLTensor& described, DType dtype, int row_begin) const;
  Context make_context(nanobind::handle host) const;
  nanobind::object attach_workspace(nanobind::handle host, std::size_t bytes, Context& context);

  Checks check_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  nanobind::handle last_type_;  ///< whose interface `exchange_` is
  nanobind::handle first_;
  std::string_view first_name_;
  DLDevice device_{};
};

}  // namespace octavo::bindings
