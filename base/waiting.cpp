#include "base/waiting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include <dictcomm/detail/connect_wait.hpp>
#include <dictcomm/error.hpp>

#include "base/process.hpp"
#include "base/quarantine.hpp"
#include "base/settings.hpp"

namespace dictcomm::detail {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

namespace {

thread_local Interruption* current = nullptr;

}  // namespace

void poll_until(const Condition& done, const std::function<void(Clock::time_point)>& check,
                std::chrono::milliseconds longest_pause) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Clock::time_point now = Clock::now();
    check(now);
    // There is no descriptor to sleep on. Each pause is a small part of the time waited so far.
    now - start < 1ms ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, longest_pause));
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

Interruption::Interruption(const std::function<bool()>& interrupted)
    : interrupted_(interrupted), outer_(std::exchange(current, this)), next_(Clock::now() + kInterruptionPeriod) {}

Interruption::~Interruption() { current = outer_; }

Clock::time_point Interruption::check(Clock::time_point deadline) {
  if (current == nullptr || !current->interrupted_) return deadline;
  if (!current->has_fired_ && Clock::now() >= current->next_) {
    current->has_fired_ = current->interrupted_();
    current->next_ = Clock::now() + kInterruptionPeriod;
  }
  if (current->has_fired_) throw Error(Errc::bootstrap, "connect() was interrupted");
  return std::min(deadline, current->next_);
}

Clock::time_point connect_deadline(const Config& config) { return deadline_in(read_settings(config).connect_timeout); }

bool wait_in_connect(const std::function<bool()>& is_done, Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return wait_briefly(is_done, left, [deadline](const Condition& is_over) {
    const auto check = [deadline](Clock::time_point /*now*/) { Interruption::check(deadline); };
    poll_until(is_over, check, 1ms);  // MPI moves data only while it is being asked
  });
}

}  // namespace dictcomm::detail
