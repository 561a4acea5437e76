// Calls into CUDA, and their errors.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace octavo::cuda {

/// Throws a DeviceError that says what failed while `doing` what.
void check(cudaError_t status, std::string_view doing);
void check(CUresult status, std::string_view doing);

/// Looked up at run time, so that the library loads on a machine without a driver.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context;
  CUresult (*get_device)(CUdevice*);
  decltype(&cuCtxSetCurrent) set_context;
  decltype(&cuCtxGetId) get_context_id;
  decltype(&cuLaunchKernelEx) launch;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
};

const Driver& driver();

}  // namespace octavo::cuda
