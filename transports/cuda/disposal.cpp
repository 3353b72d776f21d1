#include "transports/cuda/disposal.hpp"

#include <map>
#include <mutex>

#include "base/quarantine.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::chrono::milliseconds kWaitForIdle(100);
constexpr std::chrono::seconds kWaitForClosing(3);

using Things = std::vector<std::shared_ptr<const void>>;

/// Adds to what has been left behind on a device, and takes it all back if that is idle.
Things take_turn(const Gpu& gpu, Things things, bool is_idle) {
  static std::mutex mutex;
  static auto* const left_behind = new std::map<const Gpu*, Things>;
  const std::lock_guard lock(mutex);
  Things& all = (*left_behind)[&gpu];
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

// Closing at some later time, behind the program's back, could hold up its other calls or race with its exit.
Disposal::~Disposal() {
  if (things_.empty()) return;
  Accelerator& api = gpu_->api();
  const bool is_idle = comes_true([&api] { return end_of_all_streams(api); }, kWaitForIdle);
  Things things = take_turn(*gpu_, std::move(things_), is_idle);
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
