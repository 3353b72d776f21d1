#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <dictcomm/device.hpp>

#include "transports/device/work.hpp"
#include "transports/transport.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// All that dictcomm asks of one device. A failure throws `device`. Every call leaves the thread's current device as
/// it was, and whatever takes a stream only adds work to it.
class Accelerator {
 public:
  using Event = void*;

  virtual ~Accelerator() = default;
  virtual std::string name() const = 0;

  /// Between these two the device is the thread's current one, as UCX needs it to be. They nest.
  virtual void enter() = 0;
  virtual void leave() noexcept = 0;

  /// Null when memory has run out.
  virtual std::byte* allocate(std::size_t size) = 0;
  /// Waits for the work that may still use the memory.
  virtual void free(std::byte* data) noexcept = 0;
  /// Host memory that the device can reach, and copy to and from in the background.
  virtual std::byte* allocate_pinned(std::size_t size) = 0;
  virtual void free_pinned(std::byte* data) noexcept = 0;
  /// Makes copies of existing host memory as fast, if it can.
  virtual bool pin(std::span<std::byte> memory) = 0;
  virtual void unpin(std::byte* data) noexcept = 0;

  /// A stream that waits for no other.
  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  virtual Event create_event() = 0;
  virtual void destroy_event(Event event) noexcept = 0;
  virtual void record(Event event, Stream stream) = 0;
  /// Whether the work before the last record() is done. True if there was none.
  virtual bool is_done(Event event) = 0;
  /// Waits for all streams.
  virtual void synchronise() = 0;

  /// Between any two kinds of memory.
  virtual void copy(void* to, const void* from, std::size_t size, Stream stream) = 0;
  // One kernel each, as in work.hpp. The tasks are in device memory, and `parts` is pinned.
  virtual void launch_moves(const Move* moves, std::size_t count, Stream stream) = 0;
  virtual void launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, Stream stream) = 0;
  virtual void launch_checksum(const Words* data, std::size_t count, std::uint64_t* parts, Stream stream) = 0;
};

/// Keeps a device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(Accelerator& device) : device_(device) { device.enter(); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.leave(); }

 private:
  Accelerator& device_;
};

/// The devices of this process. Only open() makes a context on one.
class Platform {
 public:
  virtual ~Platform() = default;
  virtual int device_count() = 0;
  /// Such as "CUDA 13.0, driver 13.0", or why there is no device.
  virtual std::string description() = 0;
  /// The device on which the calling thread already has a context.
  virtual std::optional<int> current_device() = 0;
  virtual std::unique_ptr<Accelerator> open(int index) = 0;
  /// A transport whose send() and receive() take the current device's memory; null if UCX cannot do that.
  virtual std::unique_ptr<Transport> direct_transport(const UcxOptions& options) = 0;
};

/// CUDA, or a platform with no devices in a build without it.
Platform& cuda_platform();

/// cuda_platform(), unless a test has put another in its place before the first use of a device.
Platform& platform();
void use_platform(Platform& replacement);

}  // namespace dictcomm::detail
