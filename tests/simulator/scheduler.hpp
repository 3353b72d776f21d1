// Simulated time, and fibers that block in it. One thread runs everything, in an order that only the seed decides.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/clock.hpp"

namespace dictcomm::sim {

using detail::Time;
using Duration = Time::duration;

inline constexpr Time kStart{std::chrono::hours(1)};
inline constexpr Time kNever = Time::max();

class Scheduler {
 public:
  struct Fiber;
  /// The fibers that wait for something, as for a condition variable.
  using Waiters = std::vector<Fiber*>;

  Scheduler();
  ~Scheduler();

  Time now() const { return now_; }
  /// An action must not block. Those of one instant run in the order given.
  void at(Time time, std::function<void()> action);
  /// The body must not throw.
  void spawn(std::function<void()> body);
  /// Runs until all fibers have ended, and tells whether they did by `limit`.
  bool run(Time limit);

  /// Blocks the running fiber until it is notified, or until the time has come.
  void wait(Waiters& waiters, Time until);
  void notify(Waiters& waiters);
  void sleep(Duration time);

 private:
  struct Event {
    Time time;
    std::uint64_t order;
    std::function<void()> action;
  };

  static bool is_later(const Event& a, const Event& b);
  void wake_at(Time time, Fiber& fiber);
  void resume(Fiber& fiber);

  Time now_ = kStart;
  std::uint64_t scheduled_ = 0;
  std::vector<Event> events_;  // a heap
  std::vector<std::unique_ptr<Fiber>> fibers_;
  int unfinished_ = 0;
  Fiber* running_ = nullptr;
};

}  // namespace dictcomm::sim
