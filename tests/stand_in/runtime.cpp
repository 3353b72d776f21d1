// A stand-in for libcudart, over the driver's calls. The two number their errors alike.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <functional>

namespace {

cudaError_t result(CUresult status) { return static_cast<cudaError_t>(status); }

CUdeviceptr address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

/// A thread that has chosen no device gets the first.
cudaError_t on_device(const std::function<CUresult()>& body) {
  CUcontext context = nullptr;
  if (cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == nullptr) {
    if (const cudaError_t status = cudaSetDevice(0); status != cudaSuccess) return status;
  }
  return result(body());
}

}  // namespace

extern "C" {

const char* cudaGetErrorString(cudaError_t status) {
  const char* text = nullptr;
  cuGetErrorString(static_cast<CUresult>(status), &text);
  return text;
}

cudaError_t cudaGetDeviceCount(int* count) {
  cuInit(0);
  return result(cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int device) {
  cuInit(0);
  CUcontext context = nullptr;
  const CUresult status = cuDevicePrimaryCtxRetain(&context, device);
  return result(status != CUDA_SUCCESS ? status : cuCtxSetCurrent(context));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cuInit(0);
  std::memset(properties, 0, sizeof *properties);
  cuDeviceGetName(properties->name, sizeof properties->name, device);
  return result(cuDeviceGetUuid_v2(&properties->uuid, device));
}

cudaError_t cudaGetSymbolSize(size_t* /*size*/, const void* /*symbol*/) { return cudaErrorInvalidSymbol; }

cudaError_t cudaMalloc(void** data, size_t size) {
  return on_device([=] { return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(data), size); });
}

cudaError_t cudaFree(void* data) {
  return on_device([=] { return data != nullptr ? cuMemFree(address(data)) : CUDA_SUCCESS; });
}

cudaError_t cudaHostAlloc(void** data, size_t size, unsigned flags) {
  return on_device([=] { return cuMemHostAlloc(data, size, flags); });
}

cudaError_t cudaFreeHost(void* data) {
  return on_device([=] { return cuMemFreeHost(data); });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t stream) {
  return on_device([=] { return cuMemsetD8Async(address(data), static_cast<unsigned char>(value), size, stream); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return on_device([=] { return cuMemcpyAsync(address(to), address(from), size, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return status != cudaSuccess ? status : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return on_device([=] { return cuStreamCreate(stream, flags); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_device([=] { return cuStreamSynchronize(stream); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return on_device([=] { return cuEventCreate(event, CU_EVENT_DEFAULT); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return result(cuEventDestroy(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_device([=] { return cuEventRecord(event, stream); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return result(cuEventElapsedTime(milliseconds, start, end));
}

}  // extern "C"
