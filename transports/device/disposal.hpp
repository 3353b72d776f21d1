#pragma once
#include <memory>
#include <vector>

#include "transports/device/gpu.hpp"

namespace dictcomm::detail {

/// Owns what cannot be let go of without waiting for the whole device, such as pinned or mapped memory. When this is
/// destroyed, another thread waits until the device is idle and then lets go, last thing first.
class Disposal {
 public:
  /// `gpu` may be null if nothing is added.
  explicit Disposal(Gpu* gpu) : gpu_(gpu) {}
  Disposal(const Disposal&) = delete;
  Disposal& operator=(const Disposal&) = delete;
  /// Gives that thread a moment, so that a process seldom exits under it.
  ~Disposal();

  template <class T>
  T* add(std::shared_ptr<T> thing) {
    if (thing) things_.push_back(thing);
    return thing.get();
  }

 private:
  Gpu* gpu_;
  std::vector<std::shared_ptr<const void>> things_;
};

}  // namespace dictcomm::detail
