#include "transports/bootstrap/interruption.hpp"

#include <algorithm>
#include <utility>

#include <dictcomm/error.hpp>

namespace dictcomm::detail {
namespace {

using Clock = std::chrono::steady_clock;

thread_local Interruption* current = nullptr;

}  // namespace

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

}  // namespace dictcomm::detail
