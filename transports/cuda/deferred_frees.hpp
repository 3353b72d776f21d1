// Letting go of what a device may still be using, without waiting for it.
#pragma once
#include <atomic>
#include <cstddef>
#include <mutex>
#include <vector>

#include "transports/cuda/accelerator.hpp"

namespace dictcomm::detail {

/// Results that the program has let go of. Its kernels may still be using them, on streams that are unknown here, so
/// they are held until the device has finished all that it had by then. Nobody waits for that. Any thread may use it,
/// and it must last as long as the process.
class DeferredFrees {
 public:
  DeferredFrees(Accelerator& api, std::size_t cap) : api_(api), cap_(cap) {}

  /// Up to the cap this leaves the device alone, as the thread may be in the middle of a graph capture.
  void add(Memory memory, std::size_t size) noexcept;
  /// Lets go of what has become safe, and tells whether that was all.
  bool collect();
  void set_cap(std::size_t cap) { cap_ = cap; }

 private:
  struct Batch {
    std::vector<Memory> blocks;
    std::size_t bytes = 0;
  };

  Accelerator& api_;
  std::atomic<std::size_t> cap_;
  std::mutex mutex_;
  Batch recent_;
  Batch earlier_;
  Condition earlier_is_safe_;
  bool has_collector_ = false;
};

/// Owns what cannot be let go of without waiting for the whole device, such as pinned or mapped memory. Its destructor
/// does that only if the device is idle, or soon becomes so. Otherwise it is left to the next one that finds it idle.
class Disposal {
 public:
  /// `api` may be null if nothing is added.
  explicit Disposal(Accelerator* api) : api_(api) {}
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
  Accelerator* api_;
  std::vector<std::shared_ptr<const void>> things_;
};

}  // namespace dictcomm::detail
