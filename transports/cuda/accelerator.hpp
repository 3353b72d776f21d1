#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <dictcomm/bytes.hpp>
#include <dictcomm/device.hpp>

#include "base/waiting.hpp"
#include "transports/cuda/work.hpp"

namespace dictcomm::detail {

/// All that dictcomm asks of one device. A failure throws `device`. Every call leaves the thread's current device as
/// it was, and whatever takes a stream only adds work to it.
class Accelerator {
 public:
  virtual ~Accelerator() = default;
  virtual std::string name() const = 0;
  /// Unlike its index, this is the same in every process.
  virtual std::string uuid() const = 0;
  /// False only if that device is known to be out of this one's reach.
  virtual bool may_reach(std::string_view uuid) const = 0;

  /// Between these two the device is the thread's current one, as UCX needs it to be. They nest. UCX overwrites the
  /// flags of the program's context, so leave() puts back those that enter() gave.
  virtual unsigned enter() = 0;
  virtual void leave(unsigned flags) noexcept = 0;

  /// For use after the work in `stream`. Null when memory has run out.
  virtual std::byte* allocate(std::size_t size, Stream stream) = 0;
  /// No work on the memory may be pending.
  virtual void free(std::byte* data, Stream stream) noexcept = 0;
  /// Lets other allocators have the memory whose freeing is done.
  virtual void trim() = 0;
  // These two kinds are never freed, which would wait for the whole device.
  /// Memory that other processes can map. Null when it has run out.
  virtual std::byte* allocate_shareable(std::size_t size) = 0;
  /// Host memory that the device can reach, and copy to and from in the background.
  virtual std::byte* allocate_pinned(std::size_t size) = 0;
  /// What another process needs to map shareable memory; empty if it cannot.
  virtual Bytes export_memory(std::byte* data) = 0;
  /// Null if that fails.
  virtual std::byte* import_memory(std::span<const std::byte> handle) = 0;
  /// Makes existing host memory fit for such copies, if it can.
  virtual bool pin(std::span<std::byte> memory) = 0;

  /// A stream that waits for no other.
  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  /// Whether work for the stream would go into a CUDA graph, or spoil one.
  virtual bool is_captured(Stream stream) = 0;
  /// The end of the work that is in the stream now.
  virtual Condition end_of(Stream stream) = 0;
  /// The end of the work that is in any of the device's streams now. No call may depend on it.
  virtual Condition end_of_all_streams() = 0;

  /// Between device and pinned memory. With any other, the driver would block.
  virtual void copy(void* to, const void* from, std::size_t size, Stream stream) = 0;
  // One kernel each, as in work.hpp, with one block for each task.
  virtual void launch_moves(const Move* moves, std::size_t count, Stream stream) = 0;
  virtual void launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, Stream stream) = 0;

  // These may wait for the whole device, with no limit, so they are for run_aside() alone.
  virtual void load_kernels() = 0;
  virtual void unpin(std::byte* data) noexcept = 0;
  virtual void close_import(std::byte* data) noexcept = 0;
};

/// Keeps a device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(Accelerator& device) : device_(device), flags_(device.enter()) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.leave(flags_); }

 private:
  Accelerator& device_;
  unsigned flags_;
};

using Memory = std::shared_ptr<std::byte>;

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

// The devices of this process. A build without CUDA has none.

/// Starts the driver.
int device_count();
/// Such as "built with CUDA 13.0, on a driver for 13.0", or why there is no device.
std::string describe_devices();
/// The device on which the calling thread already has a context. Starts nothing.
std::optional<int> current_device();
/// Nothing else makes a context.
std::unique_ptr<Accelerator> open_device(int index);

}  // namespace dictcomm::detail
