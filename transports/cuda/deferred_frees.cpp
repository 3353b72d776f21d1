#include "transports/cuda/deferred_frees.hpp"

#include <map>
#include <utility>

#include "base/quarantine.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::chrono::minutes kCollectorLife(1);
constexpr std::chrono::milliseconds kWaitForIdle(100);
constexpr std::chrono::seconds kWaitForClosing(3);

using Things = std::vector<std::shared_ptr<const void>>;

/// Adds to what has been left behind on a device, and takes it all back if that is idle.
Things take_turn(const Accelerator& device, Things things, bool is_idle) {
  static std::mutex mutex;
  static auto* const left_behind = new std::map<const Accelerator*, Things>;
  const std::lock_guard lock(mutex);
  Things& all = (*left_behind)[&device];
  std::ranges::move(things, std::back_inserter(all));
  return is_idle ? std::exchange(all, {}) : Things();
}

/// False if it takes too long or fails.
bool comes_true(const std::function<Condition()>& start, std::chrono::milliseconds limit) {
  try {
    return wait_briefly(start(), limit);
  } catch (const Error&) {
    return false;
  }
}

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
      if (!earlier_is_safe_) earlier_is_safe_ = api_.end_of_all_streams();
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

// Closing at some later time, behind the program's back, could hold up its other calls or race with its exit.
Disposal::~Disposal() {
  if (things_.empty()) return;
  Accelerator& api = *api_;
  const bool is_idle = comes_true([&api] { return api.end_of_all_streams(); }, kWaitForIdle);
  Things things = take_turn(api, std::move(things_), is_idle);
  if (things.empty()) return;
  // On another thread all the same, as a third may have started a kernel by now.
  const auto close = [&api](Things& all) {
    try {
      const DeviceScope scope(api);
      all.clear();
    } catch (const Error&) {
      for (auto& thing : all) keep_forever(std::move(thing));  // nothing can be closed once the device has failed
    }
  };
  comes_true([&] { return run_aside([close, all = std::move(things)]() mutable { close(all); }); }, kWaitForClosing);
}

}  // namespace dictcomm::detail
