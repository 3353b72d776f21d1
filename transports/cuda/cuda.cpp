#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <cstring>

#include "transports/cuda/accelerator.hpp"

// What nvcc has made of cuda_kernels.cu.
__asm__(
    ".pushsection .rodata\n"
    ".balign 16\n"
    "dictcomm_kernels: .incbin \"" DICTCOMM_KERNELS
    "\"\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const std::byte dictcomm_kernels[];

namespace dictcomm::detail {
namespace {

constexpr std::array kReduceKernels{"dictcomm_reduce_truth", "dictcomm_reduce_i64", "dictcomm_reduce_i128",
                                    "dictcomm_reduce_f32",   "dictcomm_reduce_f64", "dictcomm_reduce_c64",
                                    "dictcomm_reduce_c128"};  // by Wide

constexpr unsigned kSyncMemops = 0x80;  // CU_CTX_SYNC_MEMOPS, which CUDA 12.0 lacks

// cuda.h turns some of these names into those of later versions, here and at each use.
// clang-format off
#define DICTCOMM_CUDA_FUNCTIONS(X)                                                                                  \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuGetProcAddress)                                           \
  X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetUuid_v2) X(cuDeviceGetAttribute) X(cuDeviceCanAccessPeer)     \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetDevice) X(cuCtxGetFlags)             \
  X(cuCtxSynchronize) X(cuThreadExchangeStreamCaptureMode)                                                          \
  X(cuMemAlloc) X(cuMemFree) X(cuMemPoolCreate) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync)                        \
  X(cuMemHostAlloc) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemcpyAsync) X(cuMemPoolTrimTo)                 \
  X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle)                                                 \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamIsCapturing)                                                       \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery)                                               \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel)
// clang-format on

/// The driver is looked up and not linked, so that the library loads on a machine without one. The CUDA runtime is
/// not used at all: the program may have any version of it, and going back to a thread's device would make a context.
struct CudaDriver {
  void* find(const char* symbol) {
    void* const function = is_loaded ? dlsym(library, symbol) : nullptr;
    is_loaded = function != nullptr;
    return function;
  }

  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  bool is_loaded = library != nullptr;  ///< then none of the functions is null
#define DICTCOMM_TEXT(symbol) #symbol
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define DICTCOMM_FIND(name) decltype(::name)* name = reinterpret_cast<decltype(::name)*>(find(DICTCOMM_TEXT(name)));
  DICTCOMM_CUDA_FUNCTIONS(DICTCOMM_FIND)
};

/// Loading it starts nothing.
const CudaDriver& cuda() {
  static const CudaDriver kDriver{};
  return kDriver;
}

const char* text_of(CUresult status) {
  const char* text = nullptr;
  return cuda().cuGetErrorString(status, &text) == CUDA_SUCCESS ? text : "an unknown error";
}

void check(CUresult status, std::string_view what) {
  if (status == CUDA_ERROR_INVALID_HANDLE)  // all other handles are dictcomm's own
    throw Error(Errc::invalid_argument, "the stream is not one of the device that the tensors are on");
  if (status != CUDA_SUCCESS) throw Error(Errc::device, fmt::format("CUDA could not {}: {}", what, text_of(status)));
}

/// Null if the driver is older than `version`.
template <class Function>
Function* find_newer(const char* name, int version) {
  void* function = nullptr;
  cuda().cuGetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
  return reinterpret_cast<Function*>(function);
}

CUdeviceptr address_of(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  check(cuda().cuDeviceGetUuid_v2(&uuid, device), "read a device's UUID");
  std::string text;
  for (const char byte : uuid.bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

class CudaDevice final : public Accelerator {
 public:
  explicit CudaDevice(int index) : index_(index) {
    check(cuda().cuDevicePrimaryCtxRetain(&context_, index), "open the device");
    int has_pools = 0;
    check(cuda().cuDeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, index), "ask the device");
    CUmemPoolProps pool{};
    pool.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    pool.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    pool.location.id = index;
    if (has_pools != 0) check(call(cuda().cuMemPoolCreate, &pool_, &pool), "make a memory pool");
  }

  std::string name() const override {
    std::array<char, 256> name{};
    check(cuda().cuDeviceGetName(name.data(), name.size(), index_), "read the device's name");
    return name.data();
  }
  std::string uuid() const override { return uuid_of(index_); }
  bool may_reach(std::string_view uuid) const override {
    int can = 1;
    for (int other = 0, count = device_count(); other < count; ++other) {
      if (other != index_ && uuid_of(other) == uuid)
        check(cuda().cuDeviceCanAccessPeer(&can, index_, other), "ask about peer access");
    }
    return can != 0;
  }

  unsigned enter() override {
    check(push(), "select the device");
    return flags();
  }
  void leave(unsigned flags_before) noexcept override {
    // UCX's mark is its one flag. Any other change is the program's own. CU_CTX_MAP_HOST cannot be set.
    if ((flags() & kSyncMemops) != 0 && flags() != flags_before && set_flags_ != nullptr)
      set_flags_(flags_before & ~unsigned{CU_CTX_MAP_HOST});
    pop();
  }

  // Only the stream-ordered allocator frees without waiting for the whole device.
  std::byte* allocate(std::size_t size, Stream stream) override {
    if (pool_ == nullptr) return allocate_shareable(size);
    CUdeviceptr address = 0;
    return allocated(call(cuda().cuMemAllocFromPoolAsync, &address, size, pool_, stream.handle), address);
  }
  void free(std::byte* data, Stream stream) noexcept override {
    if (pool_ != nullptr) {
      call(cuda().cuMemFreeAsync, address_of(data), stream.handle);
    } else {
      run_aside([this, data] { call(cuda().cuMemFree, address_of(data)); });
    }
  }
  void trim() override {
    if (pool_ != nullptr) check(call(cuda().cuMemPoolTrimTo, pool_, 0), "give memory back");
  }
  std::byte* allocate_shareable(std::size_t size) override {
    CUdeviceptr address = 0;
    return allocated(call(cuda().cuMemAlloc, &address, size), address);
  }
  std::byte* allocate_pinned(std::size_t size) override {
    void* data = nullptr;
    const CUresult status = call(cuda().cuMemHostAlloc, &data, size, 0);
    if (status == CUDA_ERROR_OUT_OF_MEMORY)
      throw Error(Errc::limit_exceeded, fmt::format("the host has no room for {} more bytes of pinned memory", size));
    check(status, "allocate pinned memory");
    return static_cast<std::byte*>(data);
  }
  Bytes export_memory(std::byte* data) override {
    CUipcMemHandle handle{};
    if (call(cuda().cuIpcGetMemHandle, &handle, address_of(data)) != CUDA_SUCCESS) return {};
    const auto bytes = std::as_bytes(std::span(&handle, 1));
    return {bytes.begin(), bytes.end()};
  }
  // UCX may have opened it too. The driver counts those, and gives both the same address.
  std::byte* import_memory(std::span<const std::byte> bytes) override {
    CUipcMemHandle handle{};
    if (bytes.size() != sizeof handle) return nullptr;
    std::memcpy(&handle, bytes.data(), sizeof handle);
    CUdeviceptr address = 0;
    const CUresult status = call(cuda().cuIpcOpenMemHandle, &address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return status == CUDA_SUCCESS ? reinterpret_cast<std::byte*>(address) : nullptr;
  }
  bool pin(std::span<std::byte> memory) override {
    return call(cuda().cuMemHostRegister, memory.data(), memory.size(), 0) == CUDA_SUCCESS;
  }

  Stream create_stream() override {
    Stream stream;
    check(call(cuda().cuStreamCreate, &stream.handle, CU_STREAM_NON_BLOCKING), "create a stream");
    return stream;
  }
  void destroy_stream(Stream stream) noexcept override { call(cuda().cuStreamDestroy, stream.handle); }
  bool is_captured(Stream stream) override {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult status = call(cuda().cuStreamIsCapturing, stream.handle, &capture);
    if (status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;  // the default stream would wait for one that is
    check(status, "use the stream");
    return capture != CU_STREAM_CAPTURE_STATUS_NONE;
  }
  Condition end_of(Stream stream) override {
    return after([&](CUevent event) { check(call(cuda().cuEventRecord, event, stream.handle), "use the stream"); });
  }
  Condition end_of_all_streams() override {
    if (record_context_ == nullptr)  // an old driver can only wait for them
      return run_aside([this] { check(call(cuda().cuCtxSynchronize), "finish the device's work"); });
    return after([&](CUevent event) { check(call(record_context_, context_, event), "follow the device's work"); });
  }

  void copy(void* to, const void* from, std::size_t size, Stream stream) override {
    check(call(cuda().cuMemcpyAsync, address_of(to), address_of(from), size, stream.handle), "copy");
  }
  void launch_moves(const Move* moves, std::size_t count, Stream stream) override {
    launch(move_, count, stream, moves);
  }
  void launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, Stream stream) override {
    launch(reduce_.at(static_cast<std::size_t>(wide)), count, stream, tasks);
  }

  void load_kernels() override {
    const auto check_loaded = [this](CUresult status) {
      if (status == CUDA_SUCCESS) return;
      throw Error(Errc::device,
                  fmt::format("CUDA could not load dictcomm's kernels on {}: {} ({}); build it with an nvcc "
                              "that is no newer than the driver, and with CUDAARCHS unset",
                              name(), text_of(status), describe_devices()));
    };
    CUmodule module = nullptr;  // kept until the process ends
    check_loaded(call(cuda().cuModuleLoadData, &module, dictcomm_kernels));
    // Asking for a kernel loads it, which a lazy driver would otherwise do at its first launch.
    const auto find = [&](CUfunction& kernel, const char* name) {
      check_loaded(call(cuda().cuModuleGetFunction, &kernel, module, name));
    };
    find(move_, "dictcomm_move");
    for (std::size_t wide = 0; wide < reduce_.size(); ++wide) find(reduce_[wide], kReduceKernels[wide]);
  }
  void unpin(std::byte* data) noexcept override { call(cuda().cuMemHostUnregister, data); }
  void close_import(std::byte* data) noexcept override { call(cuda().cuIpcCloseMemHandle, address_of(data)); }

 private:
  /// Makes the device current. A graph capture on another thread would otherwise be spoiled by our polling.
  CUresult push() noexcept {
    const CUresult status = cuda().cuCtxPushCurrent(context_);
    if (status == CUDA_SUCCESS && depth++ == 0) cuda().cuThreadExchangeStreamCaptureMode(&other_mode);
    return status;
  }
  static void pop() noexcept {
    if (--depth == 0) cuda().cuThreadExchangeStreamCaptureMode(&other_mode);
    CUcontext left = nullptr;
    cuda().cuCtxPopCurrent(&left);
  }

  static unsigned flags() noexcept {
    unsigned flags = 0;
    cuda().cuCtxGetFlags(&flags);
    return flags;
  }

  /// Runs a function of the driver on this device.
  template <class... Parameters>
  CUresult call(CUresult (*function)(Parameters...), std::type_identity_t<Parameters>... arguments) noexcept {
    if (const CUresult status = push(); status != CUDA_SUCCESS) return status;
    const CUresult status = function(arguments...);
    pop();
    return status;
  }

  /// True once the work is done that `record` puts before a new event.
  Condition after(const std::function<void(CUevent)>& record) {
    CUevent created = nullptr;
    check(call(cuda().cuEventCreate, &created, CU_EVENT_DISABLE_TIMING), "create an event");
    const std::shared_ptr<CUevent_st> event(created, [this](CUevent done) { call(cuda().cuEventDestroy, done); });
    record(created);
    return [this, event] {
      const CUresult status = call(cuda().cuEventQuery, event.get());
      if (status != CUDA_ERROR_NOT_READY) check(status, "finish the stream's work");
      return status == CUDA_SUCCESS;
    };
  }

  static std::byte* allocated(CUresult status, const CUdeviceptr& address) {
    if (status == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(status, "allocate");
    return reinterpret_cast<std::byte*>(address);
  }

  template <class... Arguments>
  void launch(CUfunction kernel, std::size_t blocks, Stream stream, Arguments... arguments) {
    void* pointers[] = {static_cast<void*>(&arguments)...};
    check(call(cuda().cuLaunchKernel, kernel, blocks, 1, 1, kThreads, 1, 1, 0, stream.handle, pointers, nullptr),
          "launch a kernel");
  }

  static inline thread_local int depth = 0;
  static inline thread_local CUstreamCaptureMode other_mode = CU_STREAM_CAPTURE_MODE_RELAXED;

  int index_;
  CUcontext context_ = nullptr;  // the primary one, which the program shares; kept until the process ends
  CUmemoryPool pool_ = nullptr;
  CUfunction move_ = nullptr;
  std::array<CUfunction, kReduceKernels.size()> reduce_{};
  CUresult (*set_flags_)(unsigned) = find_newer<CUresult(unsigned)>("cuCtxSetFlags", 12010);
  CUresult (*record_context_)(CUcontext, CUevent) = find_newer<CUresult(CUcontext, CUevent)>("cuCtxRecordEvent", 12050);
};

CUresult start_driver() {
  static const CUresult kStatus = cuda().is_loaded ? cuda().cuInit(0) : CUDA_ERROR_NOT_INITIALIZED;
  return kStatus;
}

}  // namespace

int device_count() {
  int count = 0;
  return start_driver() == CUDA_SUCCESS && cuda().cuDeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
}

std::string describe_devices() {
  const auto version = [](int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); };
  const std::string built = "built with CUDA " + version(CUDA_VERSION);
  int supported = 0;
  if (!cuda().is_loaded || cuda().cuDriverGetVersion(&supported) != CUDA_SUCCESS)
    return built + ", but no driver for CUDA 12 or later is installed";
  return fmt::format("{}, on a driver for {}{}", built, version(supported),
                     start_driver() == CUDA_SUCCESS ? "" : std::string(": ") + text_of(start_driver()));
}

std::optional<int> current_device() {
  CUdevice device = 0;
  return cuda().is_loaded && cuda().cuCtxGetDevice(&device) == CUDA_SUCCESS ? std::optional(device) : std::nullopt;
}

std::unique_ptr<Accelerator> open_device(int index) { return std::make_unique<CudaDevice>(index); }

}  // namespace dictcomm::detail
