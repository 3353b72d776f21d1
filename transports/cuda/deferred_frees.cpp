#include "transports/cuda/deferred_frees.hpp"

#include <utility>

namespace dictcomm::detail {
namespace {

constexpr std::chrono::minutes kCollectorLife(1);

}  // namespace

void DeferredFrees::add(Memory memory, std::size_t size) noexcept {
  const std::lock_guard lock(mutex_);
  recent_.blocks.push_back(std::move(memory));
  recent_.bytes += size;
  if (recent_.bytes + earlier_.bytes <= cap_ || std::exchange(has_collector_, true)) return;
  run_aside([this] {
    const auto is_under_cap = [this] {
      collect();
      const std::lock_guard again(mutex_);
      return recent_.bytes + earlier_.bytes <= cap_;
    };
    const auto give_up_at = std::chrono::steady_clock::now() + kCollectorLife;
    poll_until([&] { return is_under_cap() || std::chrono::steady_clock::now() >= give_up_at; }, [](auto /*now*/) {});
    const std::lock_guard again(mutex_);
    has_collector_ = false;
  });
}

bool DeferredFrees::collect() {
  std::vector<Batch> safe;  // destroyed without the lock, as that may run the caller's code
  const std::lock_guard lock(mutex_);
  try {
    while (!earlier_.blocks.empty() || !recent_.blocks.empty()) {
      if (earlier_.blocks.empty()) std::swap(earlier_, recent_);
      if (!earlier_is_safe_) earlier_is_safe_ = end_of_all_streams(api_);
      if (!earlier_is_safe_()) return false;
      safe.push_back(std::exchange(earlier_, {}));
      earlier_is_safe_ = nullptr;
    }
    return true;
  } catch (const Error&) {
    earlier_is_safe_ = nullptr;  // as during a graph capture; a device that has failed shows elsewhere
    return false;
  }
}

}  // namespace dictcomm::detail
