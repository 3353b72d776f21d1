#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "transports/bootstrap/bootstrap.hpp"
#include "transports/membership/link.hpp"
#include "transports/membership/roll_call.hpp"

namespace dictcomm::detail {

/// Tells a rank that another has died, aborted or left, and which ranks are holding a call up.
///
/// Each rank keeps sockets to those a power of two away, and one quiet thread passes news along them, so no rank is
/// special. The end of a socket is a death: the kernel reports it for a killed process too, reaped or not. A rank
/// passes on what it has heard before it leaves, so the first cause always arrives before its consequences.
///
/// Deaths come in groups, and a dead rank's neighbours may be dead too. So the first starts a roll call, in which each
/// survivor dials its way past the dead that follow it. No rank reports a death, or leaves, before that has ended.
class FailureDetector {
 public:
  using Clock = std::chrono::steady_clock;

  /// All ranks call this together. `names` are such as "rank 2 (node-b, pid 4711)". Throws `bootstrap`, or the error of
  /// a rank that is already gone.
  FailureDetector(Bootstrap& bootstrap, const std::vector<int>& hosts, std::vector<std::string> names,
                  Clock::time_point deadline);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  /// Says goodbye, unless leave() has been called. So does exit().
  ~FailureDetector();

  // Calls are numbered from 1, and connecting is the first.
  void enter(std::uint64_t call) { entered_.store(call, std::memory_order_relaxed); }
  void complete(std::uint64_t call) { completed_.store(call, std::memory_order_relaxed); }
  void set_waiting(bool waiting) { waiting_.store(waiting, std::memory_order_relaxed); }

  /// Whether the current call can no longer be counted on to finish, and the first reason why.
  bool has_failure() const {
    return entered_.load(std::memory_order_relaxed) > last_possible_.load(std::memory_order_relaxed);
  }
  /// After a death it waits for the roll call, which takes a second at most, and names all the dead.
  Error failure() const;
  /// Whether any rank has gone, for whatever reason.
  bool has_lost_a_rank() const { return last_possible_ != UINT64_MAX; }
  /// Whether a rank has given up in the middle of the current call, by all the news that has reached this process.
  bool has_withdrawal() const;

  /// Fails every rank's calls beyond those that this one has completed, and hangs up. Only the first call counts,
  /// and one from another thread meanwhile waits for it.
  void leave(const Error& why) noexcept;

  /// Asks all ranks where they are. statuses() has the answers so far to a question put at `asked`, without this
  /// rank's.
  void ask();
  std::vector<std::optional<control::Status>> statuses(Clock::time_point asked) const;

 private:
  friend struct FailureDetectors;
  struct Neighbour {
    control::Link link;
    int rank = -1;         // unknown until its hello
    bool is_open = false;  // welcomed on both sides
    Clock::time_point since = Clock::now();
  };
  struct Answer {
    std::optional<control::Status> status;
    Clock::time_point time;
  };

  void link_up(Bootstrap& bootstrap, Clock::time_point deadline);
  void link_to(int peer, Clock::time_point deadline);
  control::Dialled dial(int peer, std::chrono::milliseconds patience) const;
  void say_goodbye() noexcept;
  void hang_up(const Error& why) noexcept;
  void serve();
  void call_roll();
  // These need the lock.
  void adopt(int peer, control::Dialled dialled);
  void await_roll_call(std::unique_lock<std::mutex>& lock) const;
  void end_roll_call();
  void accept_links();
  bool read(Neighbour& neighbour);
  bool handle(Neighbour& neighbour, const control::Message& message);
  void open(Neighbour& neighbour);
  void spread(const control::Notice& notice);
  void spread(const control::Death& death);
  void spread(const control::Status& status);
  void spread(const control::Withdrawal& withdrawal);
  void spread_query();
  void flood(const control::Message& message);
  void wake() const;

  const int rank_;
  const std::vector<std::string> names_;
  const std::vector<int> hosts_;
  std::vector<Bytes> contacts_;  // fixed before any thread starts
  control::Listener listener_;
  FileDescriptor wakeup_;
  std::atomic<std::uint64_t> entered_ = 1;
  std::atomic<std::uint64_t> completed_ = 0;
  std::atomic<bool> waiting_ = false;
  std::atomic<std::uint64_t> last_possible_ = UINT64_MAX;
  std::atomic<bool> is_exiting_ = false;  // exit() is using this object, perhaps on another thread
  std::once_flag has_left_;

  std::list<Neighbour> neighbours_;
  bool is_linked_ = false;                // all ranks have all their first links
  std::vector<control::Notice> notices_;  // in the order heard; each allows fewer calls than the one before
  std::uint64_t withdrawn_ = UINT64_MAX;  // the first call that a rank has given up
  std::vector<Answer> answers_;
  Clock::time_point queried_{};
  std::optional<Clock::time_point> leaving_by_;
  control::RollCall roll_;
  Clock::time_point first_death_{};
  mutable std::condition_variable roll_has_moved_;
  std::thread roll_thread_;  // dialling blocks, and two ranks that dial each other must both go on answering
  std::thread thread_;
};

}  // namespace dictcomm::detail
