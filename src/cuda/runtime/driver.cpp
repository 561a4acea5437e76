#include "cuda/runtime/driver.h"

#include <string>

#include "octavo/error.h"

namespace octavo::cuda {
namespace {

template <typename Function>
void look_up(const char* name, Function& function) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion, cudaEnableDefault),
        "loading the driver, which must support CUDA 13");
  if (address == nullptr)
    throw DeviceError(std::string("the driver lacks ") + name + "; update it");
  function = reinterpret_cast<Function>(address);
}

}  // namespace

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  throw DeviceError("CUDA failed while " + std::string(doing) + ": " + cudaGetErrorString(status));
}

void check(CUresult status, std::string_view doing) {
  // The runtime's codes are the driver's.
  check(static_cast<cudaError_t>(status), doing);
}

const Driver& driver() {
  static const Driver functions = [] {
    Driver found{};
    look_up("cuCtxGetCurrent", found.get_context);
    look_up("cuCtxGetDevice", found.get_device);
    look_up("cuCtxSetCurrent", found.set_context);
    look_up("cuCtxGetId", found.get_context_id);
    look_up("cuLaunchKernelEx", found.launch);
    look_up("cuTensorMapEncodeTiled", found.encode_tensor_map);
    return found;
  }();
  return functions;
}

}  // namespace octavo::cuda
