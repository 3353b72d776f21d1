#pragma once
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace dictcomm::detail {

/// Runs jobs in order on a thread of its own, which sleeps between them and takes no signals.
class CallQueue {
 public:
  CallQueue();
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  /// Finishes the jobs first.
  ~CallQueue();

  /// The job must not throw, and must end by a deadline of its own.
  void submit(std::function<void()> job);
  /// Waits until all jobs are done or `time` has passed, and tells whether they are.
  bool drain_for(std::chrono::milliseconds time);
  bool is_own_thread() const { return std::this_thread::get_id() == thread_.get_id(); }

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable is_idle_;
  std::deque<std::function<void()>> jobs_;
  std::size_t unfinished_ = 0;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace dictcomm::detail
