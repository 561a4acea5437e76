// Reads Python tensors through DLPack's C exchange interface, which copies and allocates nothing.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "bindings/first_use.h"
#include "octavo/codec.h"
#include "octavo/context.h"
#include "octavo/view.h"
#include "ops/checks.h"
#include "ops/sparse.h"
#include "plan/groups.h"
#include "plan/heads_view.h"

namespace octavo::bindings {

/// Measuring a workspace is a dry run of the operation. `cached` does it once for each signature:
/// the layouts of the tensors, and the options that the caller has named in `depend_on`.
enum class Workspace : std::uint8_t { none, measured, cached };

/// Absent unless the tensor has memory that can be read as it lies. A call fails on any other.
std::optional<DLTensor> describe_if_readable(nanobind::handle tensor);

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
  /// All its dimensions must merge into one row.
  View row(std::string_view name, nanobind::handle tensor);
  std::optional<View> optional_row(std::string_view name, nanobind::handle tensor);
  /// Of [batch, tokens, heads, features], with any strides. Unless `head_size` is 0, the last two
  /// may be joined.
  HeadsView heads(std::string_view name, nanobind::handle tensor, std::int64_t head_size);
  /// The address of a contiguous vector of at least that length, or null for None.
  void* vector(std::string_view name, nanobind::handle tensor, DType dtype, std::int64_t length);
  /// Of int32 or int64. All its dimensions must merge into one.
  Indices indices(std::string_view name, nanobind::handle tensor);
  /// A matrix of uint8 with contiguous rows.
  codec::Payload payload(std::string_view name, nanobind::handle tensor);
  /// From a tuple of the data, the metadata, the scale and the number of columns.
  SparseView sparse(nanobind::handle parts);

  template <typename... Options>
  void depend_on(Options... options) {
    (mix(static_cast<std::uint64_t>(options)), ...);
  }

  /// Runs `operation(context)` on the tensors' device and the framework's current stream there.
  /// `host` supplies the rest: `host.threads()`, and `host.out_of_memory(message)`, which raises.
  template <typename Operation>
  void run(nanobind::handle host, Workspace need, const Operation& operation) {
    Context context = make_context(host);
    std::size_t bytes = 0;
    if (need == Workspace::measured) bytes = workspace_bytes(context, operation);
    if (need == Workspace::cached) bytes = cached_workspace_bytes(context, operation);
    const Scratch workspace = attach_workspace(host, bytes, context);
    const nanobind::gil_scoped_release unlocked;
    if (context.device.kind == DeviceKind::cuda)
      require_right_products(context.device.index, check_);
    operation(context);
  }

  template <typename Operation>
  void run(nanobind::handle host, const Operation& operation) {
    run(host, Workspace::measured, operation);
  }

 private:
  struct Release {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };
  /// The framework's allocator makes it safe to drop as soon as the kernels are enqueued.
  using Scratch = std::unique_ptr<DLManagedTensorVersioned, Release>;

  /// Each thread has a direct-mapped table for each operation, so there is no lock and no growth.
  template <typename Operation>
  std::size_t cached_workspace_bytes(const Context& context, const Operation& operation) {
    struct Entry {
      std::uint64_t signature = 0;
      std::size_t bytes = 0;
    };
    thread_local std::array<Entry, 256> entries;
    depend_on(context.device.kind, context.device.index, context.threads);
    Entry& entry = entries.at(signature_ % entries.size());
    if (entry.signature != signature_) entry = {signature_, workspace_bytes(context, operation)};
    return entry.bytes;
  }

  void mix(std::uint64_t word) {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    signature_ = (signature_ + word + 1) * kGoldenRatio;
    signature_ ^= signature_ >> 32;
  }

  void find_exchange(std::string_view name, nanobind::handle tensor);
  DLTensor describe(std::string_view name, nanobind::handle tensor);
  /// Rows start at dimension `row_begin`, which counts from the end if it is negative.
  View view_of(std::string_view name, nanobind::handle tensor, int row_begin);
  DType checked_dtype(std::string_view name, nanobind::handle tensor, DLDataType given) const;
  View lay_out(std::string_view name, const DLTensor& described, DType dtype, int row_begin) const;
  Context make_context(nanobind::handle host) const;
  Scratch attach_workspace(nanobind::handle host, std::size_t bytes, Context& context);

  Checks check_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  nanobind::handle last_type_;  ///< whose interface `exchange_` is
  nanobind::handle first_;
  std::string_view first_name_;
  DLDevice device_{};
  std::uint64_t signature_ = 0;
};

}  // namespace octavo::bindings
