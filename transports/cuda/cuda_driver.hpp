#pragma once
#include <cuda.h>

namespace dictcomm::detail {

// cuda.h turns some of these names into those of later versions, here and at each use.
// clang-format off
#define DICTCOMM_CUDA_FUNCTIONS(X)                                                                                  \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuGetProcAddress)                                           \
  X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetUuid_v2) X(cuDeviceGetAttribute) X(cuDeviceCanAccessPeer)     \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetDevice) X(cuCtxGetFlags)             \
  X(cuCtxSynchronize) X(cuThreadExchangeStreamCaptureMode)                                                          \
  X(cuMemAlloc) X(cuMemFree) X(cuMemPoolCreate) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync)                        \
  X(cuMemHostAlloc) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemcpyAsync) X(cuMemPoolTrimTo)                 \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamIsCapturing)                                                       \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery)                                               \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel)
// clang-format on

/// The driver is looked up and not linked, so that the library loads on a machine without one. The CUDA runtime is
/// not used at all: the program may have any version of it, and going back to a thread's device would make a context.
struct CudaDriver {
  bool is_loaded = false;                                         ///< then none of the functions is null
#define DICTCOMM_DECLARE(name) decltype(::name)* name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  DICTCOMM_CUDA_FUNCTIONS(DICTCOMM_DECLARE)
#undef DICTCOMM_DECLARE
};

/// Loading it starts nothing.
const CudaDriver& cuda_driver();

}  // namespace dictcomm::detail
