#pragma once
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include <dictcomm/bytes.hpp>

#include "transports/membership/membership.hpp"
#include "transports/membership/rank_names.hpp"
#include "transports/membership/view.hpp"

namespace dictcomm::detail {

/// The ranks of a group that is being formed.
struct Roster {
  int rank;
  std::vector<int> hosts;  ///< a number for each rank, equal for those that share a host
  RankNames names;
  /// What each rank passed, in rank order. All ranks call it equally often.
  std::function<std::vector<Bytes>(ByteView mine)> all_gather;
  Time deadline;
  Timeout heartbeat_timeout{};  ///< the same on all
};

/// Tells a rank's program what has become of the others, and what that means for its calls: that one has died, aborted
/// or left, and which are holding a call up. It lasts through recoveries. Ranks count as in the view that the program
/// uses, which may be older than the latest.
///
/// A rank passes on what it has heard before it leaves, so the first cause always arrives before its consequences.
/// Deaths come in groups, so no rank reports one, or leaves, before the roll call has ended.
///
/// This class is the protocol, and does no I/O. A subclass drives it: over sockets, or over a simulated network, and
/// says goodbye in its destructor unless leave() has been called.
class FailureDetector : public Membership {
 public:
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
  /// After a death it waits for the roll call, for a second at most, and names all the dead.
  Error failure();
  /// The timeout or abort that has ended the job, even if that was in a later call than this rank's.
  std::optional<Error> reason_for_leaving() const;
  /// Whether any rank has gone, for whatever reason.
  bool has_lost_a_rank() const { return last_possible_ != UINT64_MAX; }
  /// Whether one of the lost may still be running, with its transports.
  bool has_lost_a_silent_rank() const { return has_lost_a_silent_rank_; }
  /// Whether a rank has given up in the middle of the current call, by all the news that has reached this process.
  bool has_withdrawal();

  /// Fails every rank's calls beyond those that this one has completed. It stays a member. Only the first call in a
  /// view counts.
  void retire(const Error& why) noexcept;
  /// The same, but it hangs up. Only the first call counts, and one from another thread meanwhile waits for it.
  virtual void leave(const Error& why) noexcept = 0;
  void say_goodbye() noexcept;

  /// Asks all ranks where they are. statuses() has the answers so far to a question put at `asked`, without this
  /// rank's.
  void ask();
  std::vector<std::optional<control::Status>> statuses(Time asked) const;

  /// Gets a link to the peer, so that its end is heard of whoever else has left. It may block for a moment, and tells
  /// whether it need not be tried again.
  bool watch(int peer);
  /// Whether a rank is lost, or a neighbour or a watched one has said farewell or listens no more.
  bool has_gone(int peer) const;

  /// Tells all ranks whom this one waits for. It sets the epoch, the rank and the serial.
  void announce(control::Wait wait);
  /// Grows whenever waits() changes.
  std::uint64_t waits_heard() const { return waits_heard_; }
  /// The latest of each rank that has announced one.
  std::map<int, control::Wait> waits() const;

  // These two make the current call count as an entered commit, and take that back. They are false once this rank has
  // answered a roll call: its answer stands, and the call must send nothing more.
  bool enter_commit();
  bool retract_commit() { return used_->set_commit(commit_before_); }
  bool is_in_commit() const { return (used_->commit & ~control::View::kSealed) == entered_; }

  // These follow retire(). The waits give nothing if `until` comes first. Where this rank cannot go on, the first two
  // throw `peer_failed`, or the timeout at which the others have given up.

  /// Whether all survivors had entered the commit that this rank is in.
  std::optional<bool> await_commit(Time until);
  /// Moves on to the latest view, once that is a later one and has no known loss. Gives its ranks, counted as before.
  std::optional<std::vector<int>> move_on(Time until);
  void offer(Bytes address);
  /// What each rank has offered in that view.
  std::optional<std::vector<Bytes>> await_addresses(Time until);

 protected:
  FailureDetector(int rank, RankNames names, Timeout heartbeat_timeout, TimeSource& clock, std::mutex& mutex);

  /// By id.
  const RankNames& names() const { return names_; }
  // These two run under the lock.
  /// Sends the last messages of leave().
  void announce_leaving(Lock& lock, const Error& why);
  void spread(const control::Notice& notice);

 private:
  // What this layer asks of a driver.
  /// Opens a link that ends with these messages, and awaits no answer: a stopped rank reads them when it goes on.
  virtual void leave_word(Lock& lock, int peer, const std::vector<control::Message>& messages,
                          std::chrono::milliseconds patience) = 0;
  /// Returns once the messages that have reached this process have been heard.
  virtual void catch_up(Lock& lock) = 0;

  control::Position seal() override { return latest().seal(); }
  void on_loss(const control::Loss& loss) override;
  void on_accusation(const std::string& fate) override;
  void on_roll_call_end() override;
  void on_verdict(const control::Verdict& verdict) override;
  void hear_of_calls(int neighbour, const control::Message& message) override;
  void add_news_of_calls(int neighbour, std::vector<control::Message>& messages) const override;
  bool has_retired(int neighbour) const override;

  control::View& latest() { return views_.rbegin()->second; }
  std::string name_of(int member, const control::View& view) const;
  std::vector<int> ranks_of(const std::vector<int>& members) const;
  Error goodbye(int member, const control::View& view) const;
  void await_roll_call(Lock& lock);
  void throw_if_hopeless() const;
  bool await_verdict(Lock& lock, Time until, const std::function<bool()>& has_come);
  control::Notice give_notice(Lock& lock, const Error& why);
  void tell_the_blamed(Lock& lock, const control::Notice& notice);
  template <class News>
  void spread(const News& news);
  void spread(const control::Query& query);
  void spread(const control::Status& status);
  void spread(const control::Address& address);

  const RankNames names_;
  std::map<control::Epoch, control::View> views_;  // all that a member's program may still be using
  std::map<int, control::Epoch> retired_;          // by id: this rank and its neighbours
  std::atomic<bool> has_lost_a_silent_rank_ = false;

  // Of the view that the program uses.
  control::View* used_;
  std::atomic<control::Position> entered_ = 2;
  std::atomic<control::Position> completed_ = 0;
  std::atomic<bool> waiting_ = false;
  std::atomic<control::Position> last_possible_ = UINT64_MAX;
  std::atomic<std::uint64_t> waits_heard_ = 0;
  control::Position commit_before_ = 0;
  std::optional<Time> first_death_;
  std::optional<Error> deaths_;  // once the roll call has ended
  std::set<int> unlistening_;    // watched ranks
};

}  // namespace dictcomm::detail
