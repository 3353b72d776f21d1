#include "tests/simulator/scheduler.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <tuple>

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

#include "base/quarantine.hpp"

// Null unless AddressSanitizer is in the program. It must be told which stack is in use.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* bottom, std::size_t size);    // NOLINT
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** bottom, std::size_t* size);  // NOLINT
}

namespace dictcomm::sim {
namespace {

namespace context = boost::context;

constexpr std::size_t kStackBytes = 512 << 10;

struct Stack {
  const void* bottom = nullptr;
  std::size_t size = 0;
};

void leave_for(Stack next) {
  if (__sanitizer_start_switch_fiber != nullptr) __sanitizer_start_switch_fiber(nullptr, next.bottom, next.size);
}

/// Gives the stack that was left.
Stack arrive() {
  Stack last;
  if (__sanitizer_finish_switch_fiber != nullptr) __sanitizer_finish_switch_fiber(nullptr, &last.bottom, &last.size);
  return last;
}

/// Keeps stacks for later fibers, as mapping one costs more than most fibers do.
struct StackPool {
  static inline std::vector<context::stack_context> idle;
  Stack* taken;

  context::stack_context allocate() const {
    if (idle.empty()) idle.push_back(context::protected_fixedsize_stack(kStackBytes).allocate());
    const context::stack_context stack = idle.back();
    idle.pop_back();
    *taken = {static_cast<char*>(stack.sp) - stack.size, stack.size};
    return stack;
  }
  static void deallocate(context::stack_context& stack) { idle.push_back(stack); }
};

/// What the C++ runtime keeps for each thread, as the Itanium ABI lays it out. A rank may block while it handles an
/// exception, or unwinds, so each fiber needs its own.
struct Exceptions {
  void* caught = nullptr;
  unsigned uncaught = 0;

  void swap_with_thread() { std::swap(*this, *reinterpret_cast<Exceptions*>(abi::__cxa_get_globals())); }
};

}  // namespace

struct Scheduler::Fiber {
  context::fiber self;       // while it is blocked
  context::fiber scheduler;  // while it runs
  Stack stack;
  Stack scheduler_stack;
  Exceptions exceptions;
  std::uint64_t turn = 0;  // a wake-up that was meant for an earlier one is stale
};

Scheduler::Scheduler() = default;

Scheduler::~Scheduler() {
  // Boost would unwind a fiber that hangs with an exception, which the library would catch.
  for (std::unique_ptr<Fiber>& fiber : fibers_) {
    if (fiber->self) detail::keep_forever(std::move(fiber));
  }
}

bool Scheduler::is_later(const Event& a, const Event& b) {
  return std::tie(a.time, a.order) > std::tie(b.time, b.order);
}

void Scheduler::at(Time time, std::function<void()> action) {
  if (time == kNever) return;
  events_.push_back({std::max(time, now_), scheduled_++, std::move(action)});
  std::ranges::push_heap(events_, is_later);
}

void Scheduler::spawn(std::function<void()> body) {
  Fiber& fiber = *fibers_.emplace_back(std::make_unique<Fiber>());
  auto main = [this, &fiber, body = std::move(body)](context::fiber&& scheduler) {
    fiber.scheduler = std::move(scheduler);
    fiber.scheduler_stack = arrive();
    body();
    --unfinished_;
    leave_for(fiber.scheduler_stack);
    return std::move(fiber.scheduler);
  };
  fiber.self = context::fiber(std::allocator_arg, StackPool{&fiber.stack}, std::move(main));
  ++unfinished_;
  wake_at(now_, fiber);
}

bool Scheduler::run(Time limit) {
  while (unfinished_ != 0 && !events_.empty() && events_.front().time <= limit) {
    std::ranges::pop_heap(events_, is_later);
    const Event event = std::move(events_.back());
    events_.pop_back();
    now_ = event.time;
    event.action();
  }
  return unfinished_ == 0;
}

void Scheduler::wait(Waiters& waiters, Time until) {
  Fiber& fiber = *running_;
  waiters.push_back(&fiber);
  wake_at(until, fiber);
  leave_for(fiber.scheduler_stack);
  fiber.scheduler = std::move(fiber.scheduler).resume();
  arrive();
  std::erase(waiters, &fiber);
}

void Scheduler::notify(Waiters& waiters) {
  for (Fiber* fiber : waiters) wake_at(now_, *fiber);
  waiters.clear();
}

void Scheduler::sleep(Duration time) {
  Waiters alone;
  wait(alone, now_ + time);
}

void Scheduler::wake_at(Time time, Fiber& fiber) {
  at(time, [this, &fiber, turn = fiber.turn] {
    if (turn == fiber.turn) resume(fiber);
  });
}

void Scheduler::resume(Fiber& fiber) {
  ++fiber.turn;
  running_ = &fiber;
  fiber.exceptions.swap_with_thread();
  leave_for(fiber.stack);
  fiber.self = std::move(fiber.self).resume();
  arrive();
  fiber.exceptions.swap_with_thread();
  running_ = nullptr;
}

}  // namespace dictcomm::sim
