#include "runtime/device/devices.hpp"

#include <fmt/format.h>

#include "serialization/value_access.hpp"

namespace dictcomm::detail {

void Devices::bind_slowly(Device device) {
  const int bound = gpu_ != nullptr ? gpu_->device().index() : group_.world().settings.device.value_or(device.index());
  if (bound != device.index()) {
    throw Error(
        Errc::invalid_argument,
        fmt::format("a tensor is on cuda:{}, but this communicator uses cuda:{}; move it there, or set Config::device",
                    device.index(), bound));
  }
  gpu_ = &Gpu::open(device);
}

Gpu* Devices::gpu() {
  if (gpu_ != nullptr) return gpu_;
  const int count = device_count();
  std::optional<int> index = group_.world().settings.device;
  if (!index && count != 0)
    index = (background_ != nullptr ? background_->device_ : current_device()).value_or(group_.world().seat % count);
  if (index) gpu_ = &Gpu::open(Device::cuda(*index));
  return gpu_;
}

Queue Devices::queue(Stream stream, const DeviceAllocator& allocator) {
  Queue queue(*gpu(), background_ != nullptr ? gpu()->background_stream() : stream, group_.waiter(), allocator);
  if (gpu_->pinned_access() == Gpu::PinnedAccess::faulty && !std::exchange(has_warned_, true)) {
    group_.warn(
        fmt::format("kernels cannot reach pinned host memory on cuda:{} of rank {}. It is now copied, so results are "
                    "right but slower; check that GPU's driver and the IOMMU",
                    gpu_->device().index(), group_.world().outer(group_.rank())));
  }
  return queue;
}

void Devices::ensure_spare(Stream stream) {
  Queue checked = queue(stream);
  if (!spare_) spare_ = checked.scratch(kSpareBytes);
}

Reservation Devices::take_spare() {
  return {gpu_->hand_over(std::exchange(spare_, nullptr), kSpareBytes), kSpareBytes};
}

std::vector<std::string> Devices::paths() const {
  std::vector<std::string> paths;
  for (int peer = 0; link_ && peer < group_.size(); ++peer)
    paths.push_back(peer == group_.rank() ? "self" : link_->path(peer));
  return paths;
}

Submission::Submission(const Dict& dict, Stream stream, std::string& refusal) {
  Device device;
  const auto is_on_device = [&device](const Tensor& tensor) {
    device = tensor.device();
    return !device.is_host();
  };
  try {
    if (!any_tensor(dict, is_on_device)) return;
    Gpu& gpu = Gpu::open(device);
    refuse_capture(gpu, stream);
    is_ready_ = gpu.api().end_of(stream);
  } catch (const Error& error) {
    // The call itself refuses a dict that is too deep to search.
    if (refusal.empty() && !device.is_host()) refusal = error.what();
  }
}

}  // namespace dictcomm::detail
