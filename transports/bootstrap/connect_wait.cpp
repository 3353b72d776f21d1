#include <algorithm>
#include <thread>

#include <dictcomm/detail/connect_wait.hpp>

#include "transports/bootstrap/interruption.hpp"
#include "transports/bootstrap/settings.hpp"

namespace dictcomm::detail {

using Clock = std::chrono::steady_clock;

Clock::time_point connect_deadline(const Config& config) { return deadline_in(read_settings(config).connect_timeout); }

bool wait_in_connect(const std::function<bool()>& is_done, Clock::time_point deadline) {
  // MPI moves data only while it is being asked, so the pauses stay short.
  constexpr Clock::duration kLongestPause = std::chrono::milliseconds(1);
  for (const Clock::time_point start = Clock::now(); !is_done();) {
    Interruption::check(deadline);
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    std::this_thread::sleep_for(std::min((now - start) / 32, kLongestPause));
  }
  return true;
}

}  // namespace dictcomm::detail
