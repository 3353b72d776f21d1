#pragma once
#include <optional>
#include <string>
#include <vector>

#include "runtime/device/device_link.hpp"
#include "transports/device/queue.hpp"

namespace dictcomm::detail {

/// A communicator's one device and its link to the others'. Both wait for the first call that needs them, so a
/// program with only host values never touches a GPU.
class Devices {
 public:
  explicit Devices(Exchange& exchange) : exchange_(exchange) {}

  /// Binds to the device that one of the caller's tensors is on. Throws `invalid_argument` if bound to another.
  void bind(Device device) {
    if (gpu_ == nullptr || gpu_->device() != device) bind_slowly(device);
  }
  /// The bound device. If there is none yet: Config::device, the thread's current one, or the one that goes with the
  /// local rank. Null if this process has no device.
  Gpu* gpu();
  /// On the bound device, which must exist. It waits no longer than the call may.
  Queue queue(Stream stream) { return {*gpu(), stream, waiter()}; }
  Waiter waiter();
  std::optional<int> bound() const { return gpu_ != nullptr ? std::optional(gpu_->device().index()) : std::nullopt; }

  /// All ranks make the first call together. Null in a world of one.
  DeviceLink* link();
  /// Empty until there is a link.
  std::vector<std::string> paths() const;
  void abandon() noexcept { link_.reset(); }

 private:
  void bind_slowly(Device device);

  Exchange& exchange_;
  Gpu* gpu_ = nullptr;
  std::optional<DeviceLink> link_;
};

}  // namespace dictcomm::detail
