// Where an operation runs, and the scratch memory that it may use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace octavo {

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  constexpr bool operator==(const Device&) const = default;
};

inline constexpr std::size_t kWorkspaceAlignment = 256;

/// On a GPU an operation only enqueues kernels: it never allocates, waits or keeps state.
struct Context {
  Device device;
  void* stream = nullptr;  ///< a cudaStream_t
  int threads = 1;         ///< for the CPU
  /// Memory on `device`, aligned to kWorkspaceAlignment, that stays valid until the work is done.
  std::span<std::byte> workspace;
  /// Internal to `workspace_bytes`. If set, an operation only checks its arguments and stores the
  /// workspace size here.
  std::size_t* needed_workspace_bytes = nullptr;
};

/// The workspace that `operation(context)` needs. The size depends on strides and alignment too.
template <typename Operation>
std::size_t workspace_bytes(Context context, const Operation& operation) {
  std::size_t bytes = 0;
  context.needed_workspace_bytes = &bytes;
  operation(context);
  return bytes;
}

/// Whether this build holds the GPU kernels.
bool built_with_cuda();

}  // namespace octavo
