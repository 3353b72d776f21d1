// The CUDA driver as a program would use it, be it the real one or the stand-in.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <future>
#include <stdexcept>
#include <string>

#include <dictcomm/device.hpp>

#include "tests/stand_in/control.hpp"

namespace dictcomm::test {

template <class... Parameters>
auto driver_call(CUresult (* /*type*/)(Parameters...), const char* name) {
  return [name](Parameters... arguments) {
    const auto function = reinterpret_cast<CUresult (*)(Parameters...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
    const CUresult status = function != nullptr ? function(arguments...) : CUDA_ERROR_NOT_FOUND;
    if (status != CUDA_SUCCESS) throw std::runtime_error(std::string(name) + " gave " + std::to_string(status));
  };
}

#define DRIVER_SYMBOL(name) #name
/// DRIVER(cuInit)(0) throws unless that succeeds.
#define DRIVER(name) ::dictcomm::test::driver_call(static_cast<decltype(&(name))>(nullptr), DRIVER_SYMBOL(name))

inline stand_in::Counts counts() { return stand_in::control()->counts(); }

/// Gives the stand-in other settings for a scope.
class StandInScope {
 public:
  explicit StandInScope(const stand_in::Settings& settings) { stand_in::control()->change(settings); }
  StandInScope(const StandInScope&) = delete;
  StandInScope& operator=(const StandInScope&) = delete;
  ~StandInScope() { stand_in::control()->change({}); }
};

/// Makes a device the thread's current one for a scope.
class CurrentDevice {
 public:
  explicit CurrentDevice(Device device) {
    CUcontext context = nullptr;
    DRIVER(cuInit)(0);
    DRIVER(cuDevicePrimaryCtxRetain)(&context, device.index());
    DRIVER(cuCtxPushCurrent)(context);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() { DRIVER(cuCtxPopCurrent)(nullptr); }  // NOLINT(bugprone-exception-escape): that fails the test
};

/// A stream whose work waits for the test, as a kernel of NCCL's may wait for this rank. Should the test hang on it,
/// it goes on after a while, and says so.
class HeldStream {
 public:
  explicit HeldStream(Device device) {
    const CurrentDevice current(device);
    DRIVER(cuStreamCreate)(&stream_.handle, CU_STREAM_NON_BLOCKING);
    DRIVER(cuMemHostAlloc)(reinterpret_cast<void**>(&word_), sizeof *word_, CU_MEMHOSTALLOC_DEVICEMAP);
    *word_ = 0;
    DRIVER(cuStreamWaitValue32)(stream_.handle, reinterpret_cast<CUdeviceptr>(word_), 1, CU_STREAM_WAIT_VALUE_GEQ);
    was_in_time_ = std::async(std::launch::async, [this, released = released_.get_future()] {
      const bool in_time = released.wait_for(std::chrono::seconds(20)) == std::future_status::ready;
      std::atomic_ref(*word_).store(1);
      return in_time;
    });
  }
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream() {
    if (was_in_time_.valid()) released_.set_value();
  }

  Stream get() const { return stream_; }
  /// Whether it has been held until now.
  bool release() {
    released_.set_value();
    return was_in_time_.get();
  }

 private:
  Stream stream_;
  std::uint32_t* word_ = nullptr;
  std::promise<void> released_;
  std::future<bool> was_in_time_;
};

}  // namespace dictcomm::test
