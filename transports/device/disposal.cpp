#include "transports/device/disposal.hpp"

#include <atomic>

#include "transports/quarantine.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::chrono::milliseconds kWaitForIdle(100);
constexpr std::chrono::seconds kWaitForClosing(3);

}  // namespace

Disposal::~Disposal() {
  if (things_.empty()) return;
  const auto was_idle = std::make_shared<std::atomic<bool>>();
  const Condition is_over = run_aside([&api = gpu_->api(), was_idle, things = std::move(things_)]() mutable {
    try {
      api.synchronise();  // which, unlike the waits inside what follows, holds up no other thread
      *was_idle = true;
      const DeviceScope scope(api);
      while (!things.empty()) things.pop_back();
    } catch (const Error&) {
      for (auto& thing : things) keep_forever(std::move(thing));  // nothing can be closed once the device has failed
    }
  });
  try {
    if (wait_briefly([&] { return was_idle->load(); }, kWaitForIdle)) wait_briefly(is_over, kWaitForClosing);
  } catch (const Error&) {
    return;  // there was no thread to be had, or the timeout is shorter still
  }
}

}  // namespace dictcomm::detail
