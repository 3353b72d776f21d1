#pragma once
#include <optional>
#include <string>
#include <vector>

#include "runtime/core/call.hpp"
#include "runtime/device/device_link.hpp"
#include "transports/cuda/queue.hpp"

namespace dictcomm::detail {

/// A communicator's one device and its link to the others'. Both wait for the first call that needs them, so a
/// program with only host values never touches a GPU.
class Devices {
 public:
  /// The most result memory that take_spare() gives.
  static constexpr std::size_t kSpareBytes = 256 << 10;

  explicit Devices(Group& group) : group_(group) {}

  /// Binds to the device that one of the caller's tensors is on. Throws `invalid_argument` if bound to another.
  void bind(Device device) {
    if (gpu_ == nullptr || gpu_->device() != device) bind_slowly(device);
  }
  /// The bound device. If there is none yet: Config::device, the caller's current one, or the one that goes with the
  /// local rank. Null if this process has no device.
  Gpu* gpu();
  /// On the bound device, which must exist. It waits no longer than the call may.
  Queue queue(Stream stream, const DeviceAllocator& allocator = {});
  std::optional<int> bound() const { return gpu_ != nullptr ? std::optional(gpu_->device().index()) : std::nullopt; }

  /// While this lives, calls run on behalf of another thread, and on a stream of the library's in place of theirs.
  class Background {
   public:
    Background(Devices& devices, std::optional<int> callers_device) : devices_(devices), device_(callers_device) {
      devices.background_ = this;
    }
    Background(const Background&) = delete;
    Background& operator=(const Background&) = delete;
    ~Background() { devices_.background_ = nullptr; }

   private:
    friend Devices;
    Devices& devices_;
    std::optional<int> device_;
  };

  /// Before the ranks agree: makes sure that a small result will have a place on the bound device, so that they need
  /// no further round to tell each other so.
  void ensure_spare(Stream stream);
  Reservation take_spare();

  /// All ranks make the first call together. It ends the life of the call's messages, and a rank that is out of memory,
  /// or whose stream is being captured, fails it recoverably. Null in a world of one.
  DeviceLink* link(Call& call, Stream stream);
  /// The same outside any call.
  DeviceLink* link();
  /// Empty until there is a link.
  std::vector<std::string> paths() const;
  void abandon() noexcept { link_.reset(); }

 private:
  void bind_slowly(Device device);

  Group& group_;
  Gpu* gpu_ = nullptr;
  const Background* background_ = nullptr;
  Memory spare_;
  std::optional<DeviceLink> link_;
};

}  // namespace dictcomm::detail
