#include "transports/cuda/waiting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <optional>
#include <thread>

#include <dictcomm/error.hpp>

#include "base/process.hpp"
#include "base/quarantine.hpp"
#include "transports/bootstrap/settings.hpp"

namespace dictcomm::detail {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

void poll_until(const Condition& done, const std::function<void(Clock::time_point)>& check) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Clock::time_point now = Clock::now();
    check(now);
    // A device has no descriptor to sleep on. Each pause is a small part of the time waited so far.
    now - start < 1ms ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, 5ms));
  }
}

void wait_outside_call(const Condition& done) {
  const Clock::time_point start = Clock::now();
  const std::chrono::milliseconds limit = default_timeout();
  poll_until(done, [&](Clock::time_point now) {
    if (now - start < limit) return;
    throw Error(Errc::timeout, fmt::format("the GPU is still busy after {:g} s, which is DICTCOMM_TIMEOUT",
                                           std::chrono::duration<double>(limit).count()));
  });
}

bool wait_briefly(const Condition& done, std::chrono::milliseconds limit, const Waiter& waiter) {
  const Clock::time_point deadline = Clock::now() + limit;
  bool is_done = false;
  waiter([&] {
    is_done = done();
    return is_done || Clock::now() >= deadline;
  });
  return is_done;
}

Condition run_aside(std::function<void()> work) noexcept {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
  const std::shared_future<void> outcome = task->get_future();
  try {
    const SignalsBlocked blocked;
    std::thread([task] { (*task)(); }).detach();
  } catch (const std::system_error& error) {
    keep_forever(task);  // to destroy what the work owns might block too
    return [why = std::string(error.what())]() -> bool { throw Error(Errc::device, "cannot start a thread: " + why); };
  }
  return [outcome] {
    if (outcome.wait_for(0s) != std::future_status::ready) return false;
    outcome.get();
    return true;
  };
}

}  // namespace dictcomm::detail
