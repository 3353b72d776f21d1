#include "runtime/device/devices.hpp"

#include <fmt/format.h>

namespace dictcomm::detail {

void Devices::bind_slowly(Device device) {
  const int bound =
      gpu_ != nullptr ? gpu_->device().index() : exchange_.world().settings.device.value_or(device.index());
  if (bound != device.index()) {
    throw Error(
        Errc::invalid_argument,
        fmt::format("a tensor is on cuda:{}, but this communicator uses cuda:{}; move it there, or set Config::device",
                    device.index(), bound));
  }
  gpu_ = &Gpu::open(bound);
}

Gpu* Devices::gpu() {
  if (gpu_ != nullptr) return gpu_;
  const int count = platform().device_count();
  std::optional<int> index = exchange_.world().settings.device;
  if (!index && count != 0) index = platform().current_device().value_or(exchange_.world().seat % count);
  if (index) gpu_ = &Gpu::open(*index);
  return gpu_;
}

Waiter Devices::waiter() {
  return [this](const std::function<bool()>& done) { exchange_.wait_until(done); };
}

DeviceLink* Devices::link() {
  if (!link_ && exchange_.size() > 1) link_.emplace(exchange_, gpu());
  return link_ ? &*link_ : nullptr;
}

std::vector<std::string> Devices::paths() const {
  std::vector<std::string> paths;
  for (int peer = 0; link_ && peer < exchange_.size(); ++peer)
    paths.push_back(peer == exchange_.rank() ? "self" : link_->path(peer));
  return paths;
}

}  // namespace dictcomm::detail
