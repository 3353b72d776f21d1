#pragma once
#include <sched.h>

#include <chrono>

namespace dictcomm::detail {

using Time = std::chrono::steady_clock::time_point;

/// The clock of a Group and of its failure detector. The simulator passes in one of its own.
class TimeSource {
 public:
  virtual ~TimeSource() = default;
  virtual Time now() const = 0;
  /// Lets whoever else wants this core have it for a moment.
  virtual void yield() = 0;
};

inline TimeSource& real_time() {
  struct Steady final : TimeSource {
    Time now() const override { return std::chrono::steady_clock::now(); }
    void yield() override { sched_yield(); }
  };
  static auto* const steady = new Steady;  // threads may use it after exit() has begun
  return *steady;
}

}  // namespace dictcomm::detail
