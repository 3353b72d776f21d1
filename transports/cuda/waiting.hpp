// How dictcomm waits for a device: by polling, and never inside the driver. A kernel of NCCL's may be waiting for this
// very rank, or for one that has died, and the driver's waits have no deadline.
#pragma once
#include <chrono>
#include <functional>

namespace dictcomm::detail {

/// Whether something has ended. It does not block, and throws if that has failed.
using Condition = std::function<bool()>;
/// Returns once `done()` is true, or throws.
using Waiter = std::function<void(const Condition& done)>;

/// Polls until `done()`. In between it gives `check` the time, and `check` may throw.
void poll_until(const Condition& done, const std::function<void(std::chrono::steady_clock::time_point)>& check);

/// The Waiter outside any call. It throws `timeout` after DICTCOMM_TIMEOUT.
void wait_outside_call(const Condition& done);

/// Gives up quietly after `limit`, and tells whether `done()` came true.
bool wait_briefly(const Condition& done, std::chrono::milliseconds limit, const Waiter& waiter = wait_outside_call);

/// Runs work that may wait for the whole device on a thread of its own, which nobody joins.
Condition run_aside(std::function<void()> work) noexcept;

}  // namespace dictcomm::detail
