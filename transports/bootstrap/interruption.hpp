#pragma once
#include <chrono>
#include <functional>

namespace dictcomm::detail {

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
