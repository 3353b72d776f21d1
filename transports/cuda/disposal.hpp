#pragma once
#include <memory>
#include <vector>

#include "transports/cuda/gpu.hpp"

namespace dictcomm::detail {

/// Owns what cannot be let go of without waiting for the whole device, such as pinned or mapped memory. Its destructor
/// does that only if the device is idle, or soon becomes so. Otherwise it is left to the next one that finds it idle.
class Disposal {
 public:
  /// `gpu` may be null if nothing is added.
  explicit Disposal(Gpu* gpu) : gpu_(gpu) {}
  Disposal(const Disposal&) = delete;
  Disposal& operator=(const Disposal&) = delete;
  /// Waits for a few seconds at most.
  ~Disposal();

  template <class T>
  T* add(std::shared_ptr<T> thing) {
    T* const kept = thing.get();
    if (kept != nullptr) things_.push_back(std::move(thing));
    return kept;
  }

 private:
  Gpu* gpu_;
  std::vector<std::shared_ptr<const void>> things_;
};

}  // namespace dictcomm::detail
