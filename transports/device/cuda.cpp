#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include "transports/device/accelerator.hpp"
#include "transports/device/cuda_kernels.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::detail {
namespace {

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess)
    throw Error(Errc::device, fmt::format("CUDA could not {}: {}", what, cudaGetErrorString(status)));
}

void check(CUresult status, const char* what) { check(static_cast<cudaError_t>(status), what); }

/// The driver's stack of contexts. With cudaSetDevice, going back to the caller's device would make a context on it.
/// The driver is looked up and not linked, so that the library loads on a machine without one.
struct Driver {
  template <class Function>
  Function* find(const char* name) {
    return library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
  }

  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  decltype(cuDevicePrimaryCtxRetain)* retain = find<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(cuCtxPushCurrent)* push = find<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  decltype(cuCtxPopCurrent)* pop = find<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
  CUresult (*current_device)(CUdevice*) = find<CUresult(CUdevice*)>("cuCtxGetDevice");
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

class CudaDevice final : public Accelerator {
 public:
  explicit CudaDevice(int index) : index_(index) { check(driver().retain(&context_, index), "open the device"); }

  std::string name() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index_), "read the device's name");
    return properties.name;
  }

  void enter() override { check(driver().push(context_), "select the device"); }
  void leave() noexcept override {
    CUcontext left = nullptr;
    driver().pop(&left);
  }

  // Not cudaMallocAsync, whose memory cannot cross between processes.
  std::byte* allocate(std::size_t size) override {
    void* data = nullptr;
    const cudaError_t status = call([&] { return cudaMalloc(&data, size); });
    if (status != cudaErrorMemoryAllocation) check(status, "allocate");
    return static_cast<std::byte*>(data);
  }
  void free(std::byte* data) noexcept override {
    call([&] { return cudaFree(data); });
  }

  std::byte* allocate_pinned(std::size_t size) override {
    void* data = nullptr;
    check(call([&] { return cudaHostAlloc(&data, size, cudaHostAllocDefault); }), "allocate pinned memory");
    return static_cast<std::byte*>(data);
  }
  void free_pinned(std::byte* data) noexcept override {
    call([&] { return cudaFreeHost(data); });
  }
  bool pin(std::span<std::byte> memory) override {
    return call([&] { return cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault); }) == cudaSuccess;
  }
  void unpin(std::byte* data) noexcept override {
    call([&] { return cudaHostUnregister(data); });
  }

  Stream create_stream() override {
    Stream stream;
    check(call([&] { return cudaStreamCreateWithFlags(&stream.handle, cudaStreamNonBlocking); }), "create a stream");
    return stream;
  }
  void destroy_stream(Stream stream) noexcept override {
    call([&] { return cudaStreamDestroy(stream.handle); });
  }
  Event create_event() override {
    cudaEvent_t event = nullptr;
    check(call([&] { return cudaEventCreateWithFlags(&event, cudaEventDisableTiming); }), "create an event");
    return event;
  }
  void destroy_event(Event event) noexcept override {
    call([&] { return cudaEventDestroy(static_cast<cudaEvent_t>(event)); });
  }
  void record(Event event, Stream stream) override {
    check(call([&] { return cudaEventRecord(static_cast<cudaEvent_t>(event), stream.handle); }), "use the stream");
  }
  bool is_done(Event event) override {
    const cudaError_t status = call([&] { return cudaEventQuery(static_cast<cudaEvent_t>(event)); });
    if (status != cudaErrorNotReady) check(status, "finish the stream's work");
    return status == cudaSuccess;
  }
  void synchronise() override { check(call(cudaDeviceSynchronize), "finish the device's work"); }

  void copy(void* to, const void* from, std::size_t size, Stream stream) override {
    check(call([&] { return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream.handle); }), "copy");
  }
  void launch_moves(const Move* moves, std::size_t count, Stream stream) override {
    check(call([&] { return cuda::launch_moves(moves, count, stream.handle); }), "launch a kernel");
  }
  void launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, Stream stream) override {
    check(call([&] { return cuda::launch_reduce(wide, tasks, count, stream.handle); }), "launch a kernel");
  }
  void launch_checksum(const Words* data, std::size_t count, std::uint64_t* parts, Stream stream) override {
    check(call([&] { return cuda::launch_checksum(data, count, parts, stream.handle); }), "launch a kernel");
  }

 private:
  /// Runs a function of the CUDA runtime on this device.
  template <class Function>
  cudaError_t call(Function function) noexcept {
    if (const CUresult status = driver().push(context_); status != CUDA_SUCCESS)
      return static_cast<cudaError_t>(status);
    const cudaError_t status = function();
    leave();
    return status;
  }

  int index_;
  CUcontext context_ = nullptr;  // the primary one, which the program shares; kept until the process ends
};

class CudaPlatform final : public Platform {
 public:
  CudaPlatform() : status_(cudaGetDeviceCount(&count_)) {}

  int device_count() override { return status_ == cudaSuccess ? count_ : 0; }

  std::string description() override {
    const auto version = [](int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); };
    int supported = 0;
    cudaDriverGetVersion(&supported);
    const std::string built = "built with CUDA " + version(CUDART_VERSION);
    if (supported == 0) return built + ", but no driver is installed";
    return fmt::format("{}, on a driver for {}{}", built, version(supported),
                       status_ == cudaSuccess ? "" : std::string(": ") + cudaGetErrorString(status_));
  }

  std::optional<int> current_device() override {
    CUdevice device = 0;
    return device_count() != 0 && driver().current_device(&device) == CUDA_SUCCESS ? std::optional(device)
                                                                                   : std::nullopt;
  }

  std::unique_ptr<Accelerator> open(int index) override { return std::make_unique<CudaDevice>(index); }

  std::unique_ptr<Transport> direct_transport(const UcxOptions& options) override {
    UcxOptions cuda = options;
    cuda.cuda_memory = true;
    return make_ucx_transport(cuda);
  }

 private:
  int count_ = 0;
  cudaError_t status_;
};

}  // namespace

Platform& cuda_platform() {
  static CudaPlatform cuda;
  return cuda;
}

}  // namespace dictcomm::detail
