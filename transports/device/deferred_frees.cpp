#include "transports/device/deferred_frees.hpp"

#include <utility>

namespace dictcomm::detail {

void DeferredFrees::add(Memory memory, std::size_t size) noexcept {
  const std::lock_guard lock(mutex_);
  recent_.blocks.push_back(std::move(memory));
  recent_.bytes += size;
  if (recent_.bytes + earlier_.bytes <= cap_ || std::exchange(has_collector_, true)) return;
  run_aside([this] {
    wait_outside_call([this] {
      collect();
      const std::lock_guard again(mutex_);
      has_collector_ = recent_.bytes + earlier_.bytes > cap_;
      return !has_collector_;
    });
  });
}

bool DeferredFrees::collect() {
  std::vector<Batch> safe;  // destroyed without the lock, as that may run the caller's code
  const std::lock_guard lock(mutex_);
  while (!earlier_.blocks.empty() || !recent_.blocks.empty()) {
    if (earlier_.blocks.empty()) {
      earlier_is_safe_ = end_of_all_streams(api_);
      std::swap(earlier_, recent_);
    }
    if (!earlier_is_safe_()) return false;
    safe.push_back(std::exchange(earlier_, {}));
  }
  return true;
}

}  // namespace dictcomm::detail
