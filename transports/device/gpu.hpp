#pragma once
#include <cstddef>
#include <memory>
#include <mutex>

#include <dictcomm/detail/block_cache.hpp>

#include "transports/device/accelerator.hpp"

namespace dictcomm::detail {

using Memory = std::shared_ptr<std::byte>;

/// One device and its capped pools of memory. It lasts as long as the process, as tensors outlive communicators.
class Gpu {
 public:
  /// Throws `invalid_argument` if there is no such device.
  static Gpu& open(int index);

  Device device() const { return device_; }
  Accelerator& api() { return *api_; }

  /// Device memory for a call's own use. Let go of it only once no work on it is pending.
  Memory scratch(std::size_t size) { return take(scratch_, size); }
  /// Device memory to hand to the caller, who may let go of it while kernels on any stream still use it.
  Memory result(std::size_t size) { return take(results_, size); }
  /// Pinned host memory, on the terms of scratch().
  Memory pinned(std::size_t size) { return take(pinned_, size); }

  /// For async calls, which must not queue behind the caller's later work.
  Stream background_stream() {
    std::call_once(has_background_stream_, [this] { background_stream_ = api_->create_stream(); });
    return background_stream_;
  }

 private:
  explicit Gpu(int index);
  Memory take(BlockCache& cache, std::size_t size);
  std::byte* allocate(std::size_t size);

  Device device_;
  std::unique_ptr<Accelerator> api_;
  BlockCache scratch_;
  BlockCache results_;
  BlockCache pinned_;
  std::once_flag has_background_stream_;
  Stream background_stream_;
};

/// Owns an event.
class DeviceEvent {
 public:
  explicit DeviceEvent(Accelerator& api) : api_(api), event_(api.create_event()) {}
  DeviceEvent(const DeviceEvent&) = delete;
  DeviceEvent& operator=(const DeviceEvent&) = delete;
  ~DeviceEvent() { api_.destroy_event(event_); }

  void record(Stream stream) { api_.record(event_, stream); }
  bool is_done() const { return api_.is_done(event_); }

 private:
  Accelerator& api_;
  Accelerator::Event event_;
};

/// Owns a stream.
class DeviceStream {
 public:
  explicit DeviceStream(Accelerator& api) : api_(api), stream_(api.create_stream()) {}
  DeviceStream(const DeviceStream&) = delete;
  DeviceStream& operator=(const DeviceStream&) = delete;
  ~DeviceStream() { api_.destroy_stream(stream_); }

  Stream get() const { return stream_; }

 private:
  Accelerator& api_;
  Stream stream_;
};

}  // namespace dictcomm::detail
