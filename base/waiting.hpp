// How dictcomm waits for a device or for another library: by polling, and never inside it. A kernel of NCCL's may be
// waiting for this very rank, or for one that has died, and the driver's waits have no deadline.
#pragma once
#include <chrono>
#include <functional>

namespace dictcomm::detail {

/// Whether something has ended. It does not block, and throws if that has failed.
using Condition = std::function<bool()>;
/// Returns once `done()` is true, or throws.
using Waiter = std::function<void(const Condition& done)>;

/// Polls until `done()`. In between it gives `check` the time, and `check` may throw.
void poll_until(const Condition& done, const std::function<void(std::chrono::steady_clock::time_point)>& check,
                std::chrono::milliseconds longest_pause = std::chrono::milliseconds(5));

/// The Waiter outside any call. It throws `timeout` after DICTCOMM_TIMEOUT.
void wait_outside_call(const Condition& done);

/// Gives up quietly after `limit`, and tells whether `done()` came true.
bool wait_briefly(const Condition& done, std::chrono::milliseconds limit, const Waiter& waiter = wait_outside_call);

/// Runs work that may block for good on a thread of its own, which nobody joins.
Condition run_aside(std::function<void()> work) noexcept;

inline constexpr std::chrono::milliseconds kInterruptionPeriod{50};

/// While one lives, the waits of connect() on its thread ask Config::interrupted.
class Interruption {
 public:
  explicit Interruption(const std::function<bool()>& interrupted);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  /// Throws `bootstrap` if this thread has been interrupted. Otherwise gives the time, no later than `deadline`, until
  /// which the caller may sleep before it checks again.
  static std::chrono::steady_clock::time_point check(std::chrono::steady_clock::time_point deadline);

 private:
  const std::function<bool()>& interrupted_;
  Interruption* const outer_;
  std::chrono::steady_clock::time_point next_;
  bool has_fired_ = false;
};

}  // namespace dictcomm::detail
