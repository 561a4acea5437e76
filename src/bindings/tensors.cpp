#include "bindings/tensors.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <string>

#include "bindings/objects.h"
#include "plan/layout.h"

namespace octavo::bindings {
namespace nb = nanobind;
namespace {

std::optional<DType> dtype_of(DLDataType dtype) {
  if (dtype.code == kDLFloat && dtype.bits == 32) return DType::float32;
  if (dtype.code == kDLFloat && dtype.bits == 16) return DType::float16;
  if (dtype.code == kDLBfloat && dtype.bits == 16) return DType::bfloat16;
  if (dtype.code == kDLFloat8_e4m3fn) return DType::e4m3;
  if (dtype.code == kDLFloat8_e5m2) return DType::e5m2;
  return std::nullopt;
}

std::string attribute_text(nb::handle tensor, const char* attribute) {
  return nb::str("{}").format(tensor.attr(attribute)).c_str();
}

std::byte* address_of(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

bool is_empty(const DLTensor& tensor) {
  return std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0;
}

struct Axis {
  std::int64_t length = 1;
  std::int64_t stride = 0;
};

/// The dimensions from `begin` up to `end` as one axis, if their strides allow it.
std::optional<Axis> merged_axis(const DLTensor& tensor, int begin, int end) {
  Axis axis;
  bool even = true;
  for (int dimension = end - 1; dimension >= std::max(begin, 0); --dimension) {
    if (tensor.shape[dimension] == 1) continue;
    if (axis.length == 1) axis.stride = tensor.strides[dimension];
    even = even && tensor.strides[dimension] == axis.length * axis.stride;
    axis.length *= tensor.shape[dimension];
  }
  return even || is_empty(tensor) ? std::optional(axis) : std::nullopt;
}

/// Null if the type has none.
const DLPackExchangeAPI* exchange_of(nb::handle type) {
  static const nb::handle name = interned("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, name, nb::none());
  if (capsule.is_none()) return nullptr;
  const void* exchange = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
  if (exchange == nullptr) throw nb::python_error();
  return static_cast<const DLPackExchangeAPI*>(exchange);
}

bool lies_in_memory(nb::handle tensor, const DLTensor& described) {
  const auto address = reinterpret_cast<std::uintptr_t>(address_of(described));
  const auto element_bytes = ceil_div<std::uintptr_t>(described.dtype.bits, CHAR_BIT);
  // DLPack doesn't tell of a negation that is still to be applied.
  static const nb::handle is_negated = interned("is_neg");
  return (address != 0 || is_empty(described)) && address % element_bytes == 0 &&
         tensor.attr(is_negated)().is(Py_False);
}

Axis all_elements(const Checks& check, std::string_view name, const DLTensor& described) {
  const auto axis = merged_axis(described, 0, described.ndim);
  if (!axis) check.fail("the elements of ", name, " aren't evenly spaced; make it contiguous");
  return *axis;
}

}  // namespace

std::optional<DLTensor> describe_if_readable(nb::handle tensor) {
  const DLPackExchangeAPI* exchange = exchange_of(tensor.type());
  if (exchange == nullptr || exchange->header.version.major != DLPACK_MAJOR_VERSION) return {};
  DLTensor described{};
  if (exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
    PyErr_Clear();  // such as a sparse or a meta tensor
    return {};
  }
  return lies_in_memory(tensor, described) ? std::optional(described) : std::nullopt;
}

void Tensors::find_exchange(std::string_view name, nb::handle tensor) {
  exchange_ = exchange_of(tensor.type());
  if (exchange_ == nullptr) {
    check_.fail<TypeError>(name, " is a ", nb::inst_name(tensor).c_str(), ", but must be a tensor");
  }
  if (exchange_->header.version.major != DLPACK_MAJOR_VERSION) {
    check_.fail<TypeError>(name, " speaks DLPack ", exchange_->header.version.major,
                           ", but this build speaks DLPack ", DLPACK_MAJOR_VERSION);
  }
  last_type_ = tensor.type();
}

DLTensor Tensors::describe(std::string_view name, nb::handle tensor) {
  if (!last_type_.is(tensor.type())) find_exchange(name, tensor);
  DLTensor described{};
  if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
    throw nb::python_error();
  }

  const DLDevice device = described.device;
  if (device.device_type != kDLCPU && device.device_type != kDLCUDA) {
    check_.fail(name, " is on ", attribute_text(tensor, "device"),
                ", but must be on the CPU or a CUDA device");
  }
  if (!lies_in_memory(tensor, described)) {
    check_.fail(name, " has no memory that can be read as it lies; pass a clone of it");
  }
  if (!first_) {
    first_ = tensor;
    first_name_ = name;
    device_ = device;
  } else if (device.device_type != device_.device_type ||
             (device.device_type == kDLCUDA && device.device_id != device_.device_id)) {
    check_.fail(name, " is on ", attribute_text(tensor, "device"), ", but ", first_name_, " is on ",
                attribute_text(first_, "device"), "; move them to one device");
  }
  depend_on(reinterpret_cast<std::uintptr_t>(name.data()), described.dtype.code,
            described.dtype.bits,
            reinterpret_cast<std::uintptr_t>(address_of(described)) % kRowAlignmentBytes);
  for (int i = 0; i < described.ndim; ++i) depend_on(described.shape[i], described.strides[i]);
  return described;
}

DType Tensors::checked_dtype(std::string_view name, nb::handle tensor, DLDataType given) const {
  const std::optional<DType> dtype = dtype_of(given);
  if (!dtype) {
    check_.fail<TypeError>(name, " is ", attribute_text(tensor, "dtype"), ", but Octavo takes ",
                           "values in float32, float16 or bfloat16, and codes in float8_e4m3fn or ",
                           "float8_e5m2");
  }
  return *dtype;
}

View Tensors::view_of(std::string_view name, nb::handle tensor, int row_begin) {
  const DLTensor described = describe(name, tensor);
  return lay_out(name, described, checked_dtype(name, tensor, described.dtype), row_begin);
}

View Tensors::lay_out(std::string_view name, const DLTensor& described, DType dtype,
                      int row_begin) const {
  const int last = described.ndim - 1;
  const int first_row = row_begin < 0 ? described.ndim + row_begin : row_begin;
  const auto batch = merged_axis(described, 0, first_row);
  const auto row = merged_axis(described, first_row, last);
  const auto column = merged_axis(described, last, described.ndim);
  if (!batch || !row || !column) {
    check_.fail("the leading dimensions of ", name, " aren't evenly spaced; make it contiguous");
  }
  return {address_of(described),
          dtype,
          {batch->length, row->length, column->length},
          {batch->stride, row->stride, column->stride}};
}

View Tensors::stack(std::string_view name, nb::handle tensor) { return view_of(name, tensor, -2); }

View Tensors::matrix(std::string_view name, nb::handle tensor) { return view_of(name, tensor, 0); }

std::optional<View> Tensors::optional_matrix(std::string_view name, nb::handle tensor) {
  depend_on(tensor.is_none());
  if (tensor.is_none()) return std::nullopt;
  return matrix(name, tensor);
}

std::optional<View> Tensors::optional_stack(std::string_view name, nb::handle tensor) {
  depend_on(tensor.is_none());
  if (tensor.is_none()) return std::nullopt;
  return stack(name, tensor);
}

View Tensors::row(std::string_view name, nb::handle tensor) {
  const DLTensor described = describe(name, tensor);
  const Axis axis = all_elements(check_, name, described);
  return {address_of(described),
          checked_dtype(name, tensor, described.dtype),
          {1, 1, axis.length},
          {0, 0, axis.stride}};
}

std::optional<View> Tensors::optional_row(std::string_view name, nb::handle tensor) {
  depend_on(tensor.is_none());
  if (tensor.is_none()) return std::nullopt;
  return row(name, tensor);
}

HeadsView Tensors::heads(std::string_view name, nb::handle tensor, std::int64_t head_size) {
  const DLTensor described = describe(name, tensor);
  const std::int64_t* const shape = described.shape;
  const std::int64_t* const strides = described.strides;
  const bool is_joined = described.ndim == 3 && head_size > 0 && shape[2] % head_size == 0;
  if (described.ndim != 4 && !is_joined) {
    check_.fail(name, " has ", described.ndim,
                " dimensions, but must be [batch, tokens, heads, head_size]");
  }
  const Axis head =
      is_joined ? Axis{shape[2] / head_size, strides[2] * head_size} : Axis{shape[2], strides[2]};
  const Axis feature = is_joined ? Axis{head_size, strides[2]} : Axis{shape[3], strides[3]};
  const View first{address_of(described),
                   checked_dtype(name, tensor, described.dtype),
                   {shape[0], shape[1], feature.length},
                   {strides[0], strides[1], feature.stride}};
  return {first, head.length, head.stride};
}

void* Tensors::vector(std::string_view name, nb::handle tensor, DType dtype, std::int64_t length) {
  const std::optional<View> view = optional_matrix(name, tensor);
  if (!view) return nullptr;
  if (view->dtype != dtype || view->shape.columns < length || !is_row_major(*view)) {
    check_.fail(name, " are ", view->dtype, " of ", view->shape,
                ", but must be a contiguous vector of ", length, " in ", dtype);
  }
  return view->data;
}

Indices Tensors::indices(std::string_view name, nb::handle tensor) {
  const DLTensor described = describe(name, tensor);
  const bool is_wide = described.dtype.bits == sizeof(std::int64_t) * CHAR_BIT;
  const bool is_narrow = described.dtype.bits == sizeof(std::int32_t) * CHAR_BIT;
  if (described.dtype.code != kDLInt || !(is_wide || is_narrow)) {
    check_.fail<TypeError>(name, " is ", attribute_text(tensor, "dtype"),
                           ", but must be int32 or int64");
  }
  const Axis axis = all_elements(check_, name, described);
  return {address_of(described), is_wide, axis.length, axis.stride};
}

codec::Payload Tensors::payload(std::string_view name, nb::handle tensor) {
  const DLTensor described = describe(name, tensor);
  if (described.dtype.code != kDLUInt || described.dtype.bits != 8) {
    check_.fail<TypeError>(name, " is ", attribute_text(tensor, "dtype"), ", but must be uint8");
  }
  const View bytes = lay_out(name, described, DType::e4m3, 0);
  if (bytes.shape.elements() > 0 && !is_row_major(bytes)) {
    check_.fail(name, " has a column stride of ", bytes.strides.column, "; make it contiguous");
  }
  return {bytes.data, bytes.shape.rows, bytes.shape.columns, bytes.strides.row};
}

SparseView Tensors::sparse(nb::handle parts) {
  const auto [data, metadata, scale, columns] = unpack<4>(parts);
  const View codes = stack("the sparse data", data);
  const codec::Payload bytes = payload("the metadata", metadata);
  if (bytes.rows != 1) check_.fail("the metadata has ", bytes.rows, " rows, but must be a vector");
  return {codes,
          {static_cast<std::uint8_t*>(bytes.data), static_cast<std::size_t>(bytes.width)},
          stack("the sparse scale", scale),
          nb::cast<std::int64_t>(columns)};
}

Context Tensors::make_context(nb::handle host) const {
  Context context;
  if (device_.device_type == kDLCPU) {
    static const nb::handle threads = interned("threads");
    context.threads = nb::cast<int>(host.attr(threads)());
    return context;
  }
  context.device = {DeviceKind::cuda, device_.device_id};
  if (exchange_->current_work_stream(kDLCUDA, device_.device_id, &context.stream) != 0) {
    throw nb::python_error();
  }
  return context;
}

Tensors::Scratch Tensors::attach_workspace(nb::handle host, std::size_t bytes, Context& context) {
  if (bytes == 0) return {};
  // A framework's allocator may align less strictly.
  auto length = static_cast<std::int64_t>(bytes + kWorkspaceAlignment);
  DLTensor wanted{};
  wanted.device = device_;
  wanted.ndim = 1;
  wanted.dtype = {kDLUInt, CHAR_BIT, 1};
  wanted.shape = &length;
  const auto keep_message = [](void* kept, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(kept) = message;
  };
  std::string message;
  DLManagedTensorVersioned* allocated = nullptr;
  if (exchange_->managed_tensor_allocator(&wanted, &allocated, &message, keep_message) != 0) {
    host.attr("out_of_memory")(message.c_str());
  }
  Scratch workspace(allocated);
  std::byte* const start = address_of(workspace->dl_tensor);
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  context.workspace = {start + (round_up(address, kWorkspaceAlignment) - address), bytes};
  return workspace;
}

}  // namespace octavo::bindings
