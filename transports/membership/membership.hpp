#pragma once
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include <dictcomm/config.hpp>

#include "base/clock.hpp"
#include "transports/membership/heartbeat.hpp"
#include "transports/membership/roll_call.hpp"

namespace dictcomm::detail {

/// Has the ranks agree on who is left. This is the gather phase of Totem's membership protocol, with a quorum;
/// docs/recovery.md says why it is safe. It knows ranks by their ids, knows nothing of calls, and does no I/O.
///
/// Each rank has links to those a power of two away, and passes news along them, so no rank is special. The first loss
/// starts a roll call, in which each rank dials its way past the lost that follow it. From then on it neither talks nor
/// listens to those. Once all the others have answered to the same losses, and are a quorum, they are the next view.
///
/// All but call_roll() runs under the lock. A function that is given the lock lets go of it while it blocks.
class Membership {
 public:
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  virtual ~Membership() = default;

 protected:
  using Lock = std::unique_lock<std::mutex>;
  using Choice = std::function<bool(int id)>;
  enum class Reply { linked, gone, none };

  Membership(int id, int size, Timeout heartbeat_timeout, TimeSource& clock, std::mutex& mutex);

  Lock lock() const { return Lock(mutex_); }
  Time now() const { return clock_.now(); }
  int id() const { return id_; }

  // For a driver, which moves the messages.

  /// The ranks that this one dials for the latest view.
  std::vector<int> first_links() const;
  /// All ranks have all their first links.
  void set_linked();
  bool is_linked() const { return is_linked_; }
  /// False if the link is to be closed, which is no death.
  bool hear(int neighbour, const control::Message& message);
  /// A link has ended without a word.
  void lose_link(int neighbour, const std::string& fate);
  /// What a new link must be told first.
  std::vector<control::Message> news(int neighbour) const;
  /// To be called again by the time that it gives.
  Time beat();
  /// Takes this rank's part in all roll calls, until it leaves. It takes the lock itself.
  void call_roll();

  // What the protocol asks of a driver.

  virtual void send(const control::Message& message, const Choice& is_for) = 0;
  /// Stops using those links. They are closed at once, or else when the other side has heard.
  virtual void hang_up(const Choice& is_for, bool at_once) = 0;
  virtual bool has_link_to(int peer) const = 0;
  virtual Reply dial(Lock& lock, int peer, std::chrono::milliseconds patience) = 0;
  /// Runs call_roll() beside the rank's program, and tells whether it could.
  virtual bool start_calling_rolls() = 0;
  /// Returns after notify(), at `until`, or for no reason.
  virtual void wait(Lock& lock, Time until) = 0;
  virtual void notify() = 0;

  // For the layer that knows of calls.

  /// That of the latest view, whether or not it has begun.
  const control::RollCall& roll() const { return roll_; }
  bool is_calling_roll() const { return is_calling_roll_; }
  void begin_roll_call();
  /// Why there will be no next view with this rank, once that is known.
  enum class Ending { none, left, left_out, no_quorum, no_roll_call };
  Ending ending() const { return ending_; }
  bool is_lost_or_leaving(int peer) const { return leavers_.contains(peer) || !roll_.is_present(peer); }
  /// To all neighbours that are not lost.
  void flood(const control::Message& message);
  void say_farewell();
  /// Dials the first links that are missing, and then drops those that the view does not need. It gives up at the
  /// first rank that does not answer.
  void mend_links(Lock& lock);

  // What the protocol asks of that layer.

  /// The latest commit that this rank has entered in the latest view. It enters none after that.
  virtual control::Position seal() = 0;
  /// A member of the latest view is lost. That may be said more than once.
  virtual void on_loss(const control::Loss& loss) = 0;
  /// Others count this rank as lost.
  virtual void on_accusation(const std::string& fate) = 0;
  /// roll() has all the losses that it will get for now.
  virtual void on_roll_call_end() = 0;
  /// roll() is now that of the next view.
  virtual void on_verdict(const control::Verdict& verdict) = 0;
  virtual void hear_of_calls(int neighbour, const control::Message& message) = 0;
  virtual void add_news_of_calls(int neighbour, std::vector<control::Message>& messages) const = 0;
  virtual bool has_retired(int neighbour) const = 0;

 private:
  bool is_out() const { return ending_ == Ending::left || ending_ == Ending::left_out; }
  control::Loss witness(int peer, control::Loss::Kind kind, const std::string& fate = {}) const;
  Reply reach(Lock& lock, int peer);
  void note_leaver(int peer);
  void spread(std::vector<control::Loss> losses);
  void answer_roll_call();
  void adopt(const control::Verdict& verdict);
  void end(Ending ending);

  const int id_;
  const Timeout heartbeat_timeout_;
  TimeSource& clock_;
  std::mutex& mutex_;
  control::RollCall roll_;
  std::optional<control::Verdict> verdict_;      // the latest
  std::optional<control::Heartbeat> heartbeat_;  // once linked, if there is a timeout
  std::map<int, control::Loss> leavers_;         // among the neighbours; the others hear of them in a roll call
  Time answer_at_{};
  Ending ending_ = Ending::none;
  bool is_linked_ = false;
  bool is_accused_ = false;
  bool is_calling_roll_ = false;
  bool has_caller_ = false;
};

}  // namespace dictcomm::detail
