#pragma once
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include <dictcomm/bytes.hpp>

#include "base/clock.hpp"
#include "transports/membership/roll_call.hpp"

namespace dictcomm::detail {

/// The ranks of a group that is being formed.
struct Roster {
  int rank;
  std::vector<int> hosts;  ///< a number for each rank, equal for those that share a host
  RankNames names;
  /// What each rank passed, in rank order. All ranks call it equally often.
  std::function<std::vector<Bytes>(ByteView mine)> all_gather;
  Time deadline;
};

/// Tells a rank that another has died, aborted or left, and which ranks are holding a call up.
///
/// Each rank has links to those a power of two away, and passes news along them, so no rank is special. The end of a
/// link is a death. A rank passes on what it has heard before it leaves, so the first cause always arrives before its
/// consequences.
///
/// Deaths come in groups, and a dead rank's neighbours may be dead too. So the first starts a roll call, in which each
/// survivor dials its way past the dead that follow it. No rank reports a death, or leaves, before that has ended.
///
/// This class is the protocol, and does no I/O. A subclass drives it: over sockets, or over a simulated network.
class FailureDetector {
 public:
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  /// A subclass says goodbye here, unless leave() has been called.
  virtual ~FailureDetector() = default;

  /// A detector of the same kind for some of these ranks, who all call this together. It has links of its own, so that
  /// the groups do not fail together. Throws `bootstrap`, or the error of a rank that is already gone.
  virtual std::unique_ptr<FailureDetector> branch(const Roster& roster) const = 0;

  // Collectives are numbered from 1, and connecting is the first.
  void enter(std::uint64_t call) { entered_.store(2 * call, std::memory_order_relaxed); }
  void complete(std::uint64_t call) { completed_.store(2 * call, std::memory_order_relaxed); }
  // A send or a recv has no such number. A third rank's failure fails it, but not one's goodbye.
  void enter_transfer() { entered_.store(completed_ + 1, std::memory_order_relaxed); }
  void complete_transfer() { entered_.store(completed_, std::memory_order_relaxed); }
  void set_waiting(bool waiting) { waiting_.store(waiting, std::memory_order_relaxed); }

  /// Whether the current call can no longer be counted on to finish, and the first reason why.
  bool has_failure() const {
    return entered_.load(std::memory_order_relaxed) > last_possible_.load(std::memory_order_relaxed);
  }
  /// After a death it waits for the roll call, which takes a second at most, and names all the dead.
  Error failure();
  /// The timeout or abort that has ended the job, even if that was in a later call than this rank's.
  std::optional<Error> reason_for_leaving() const;
  /// Whether any rank has gone, for whatever reason.
  bool has_lost_a_rank() const { return last_possible_ != UINT64_MAX; }
  /// Whether a rank has given up in the middle of the current call, by all the news that has reached this process.
  bool has_withdrawal();

  /// Fails every rank's calls beyond those that this one has completed, and hangs up. Only the first call counts,
  /// and one from another thread meanwhile waits for it.
  virtual void leave(const Error& why) noexcept = 0;
  void say_goodbye() noexcept;

  /// Asks all ranks where they are. statuses() has the answers so far to a question put at `asked`, without this
  /// rank's.
  void ask();
  std::vector<std::optional<control::Status>> statuses(Time asked) const;

  /// Gets a link to the peer, so that its end is heard of whoever else has left. It may block for a moment, and tells
  /// whether it need not be tried again.
  bool watch(int peer);
  /// Whether a neighbour or a watched rank has said farewell, or listens no more.
  bool has_gone(int peer) const;

  /// Tells all ranks whom this one waits for. It sets the rank and the serial.
  void announce(control::Wait wait);
  /// Grows whenever waits() changes.
  std::uint64_t waits_heard() const { return waits_heard_; }
  /// The latest of each rank that has announced one.
  std::map<int, control::Wait> waits() const;

 protected:
  using Lock = std::unique_lock<std::mutex>;
  enum class Reply { linked, gone, none };

  FailureDetector(int rank, RankNames names, TimeSource& clock, std::mutex& mutex);

  int rank() const { return rank_; }
  const RankNames& names() const { return names_; }
  /// The ranks that this one dials at the start.
  std::vector<int> first_links() const;
  /// Takes this rank's part in the roll call. It blocks, and takes the lock itself.
  void call_roll();

  // What a driver tells the protocol. All from here on runs under the lock.
  Lock lock() const { return Lock(mutex_); }
  /// All ranks have all their first links.
  void set_linked() { is_linked_ = true; }
  bool is_linked() const { return is_linked_; }
  /// False if the neighbour has said farewell: its link is to be closed, and that is no death.
  bool hear(int neighbour, const control::Message& message);
  /// What a new link must be told first.
  std::vector<control::Message> news() const;
  /// Sends the last messages of leave().
  void announce_leaving(Lock& lock, const Error& why);
  void spread(const control::Notice& notice);
  void spread(const control::Death& death);

 private:
  struct Answer {
    control::Status status;
    Time time;
  };

  // What the protocol asks of a driver. One that is given the lock lets go of it while it blocks.
  virtual void send_to_neighbours(const control::Message& message) = 0;
  virtual bool has_link_to(int peer) const = 0;
  virtual Reply dial(Lock& lock, int peer, std::chrono::milliseconds patience) = 0;
  /// Opens a link that ends with these messages, and awaits no answer: a stopped rank reads them when it goes on.
  virtual void leave_word(Lock& lock, int peer, const std::vector<control::Message>& messages,
                          std::chrono::milliseconds patience) = 0;
  /// Runs call_roll() beside the rank's program, and tells whether it could.
  virtual bool start_roll_call() = 0;
  /// Returns after notify(), at `until`, or for no reason.
  virtual void wait(Lock& lock, Time until) = 0;
  virtual void notify() = 0;
  /// Returns once the messages that have reached this process have been heard.
  virtual void catch_up(Lock& lock) = 0;

  void await_roll_call(Lock& lock);
  void end_roll_call();
  void tell_the_blamed(Lock& lock, const control::Notice& notice);
  void spread(const control::Status& status);
  void spread(const control::Withdrawal& withdrawal);
  void spread(const control::Wait& wait);
  void spread_query();
  Error goodbye() const;
  void flood(const control::Message& message);

  const int rank_;
  const RankNames names_;
  TimeSource& clock_;
  std::mutex& mutex_;
  std::atomic<control::Position> entered_ = 2;
  std::atomic<control::Position> completed_ = 0;
  std::atomic<bool> waiting_ = false;
  std::atomic<control::Position> last_possible_ = UINT64_MAX;
  std::atomic<std::uint64_t> waits_heard_ = 0;

  bool is_linked_ = false;
  bool has_left_ = false;
  std::vector<control::Notice> notices_;      // in the order heard; each allows fewer calls than the one before
  control::Position withdrawn_ = UINT64_MAX;  // the first call that a rank has given up
  std::map<int, Answer> answers_;
  std::map<int, control::Wait> waits_;
  std::set<int> gone_;
  Time queried_{};
  control::RollCall roll_;
  Time first_death_{};
};

}  // namespace dictcomm::detail
