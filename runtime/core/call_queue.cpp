#include "runtime/core/call_queue.hpp"

#include <pthread.h>

#include <utility>

#include "base/process.hpp"

namespace dictcomm::detail {

CallQueue::CallQueue() {
  const SignalsBlocked blocked;
  thread_ = std::thread([this] { serve(); });
}

CallQueue::~CallQueue() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  has_work_.notify_one();
  thread_.join();
}

void CallQueue::submit(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    ++unfinished_;
  }
  has_work_.notify_one();
}

bool CallQueue::drain_for(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  return is_idle_.wait_for(lock, time, [this] { return unfinished_ == 0; });
}

void CallQueue::serve() {
  pthread_setname_np(pthread_self(), "dictcomm-async");
  // A batch thread gets its fair share, but does not take the core from the caller who has just woken it.
  if (const sched_param none{}; sched_getscheduler(0) == SCHED_OTHER)
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
  std::unique_lock lock(mutex_);
  while (!is_closing_ || !jobs_.empty()) {
    if (jobs_.empty()) {
      has_work_.wait(lock);
      continue;
    }
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    if (--unfinished_ == 0) is_idle_.notify_all();
  }
}

}  // namespace dictcomm::detail
