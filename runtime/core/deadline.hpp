#pragma once
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/core/deadlock.hpp"
#include "runtime/core/group_parts.hpp"

namespace dictcomm::detail {

/// Such as "train.cpp:88".
std::string describe(CallSite site);
/// Such as "1.5 s".
std::string seconds(std::chrono::milliseconds time);
/// What a rank throws once Config::interrupted has said so.
Error interruption(const World& world);
/// Whether that is the failure of other ranks, which this one may outlive.
bool is_survivable(const Error& why, int rank);

/// A wait looks at the clock far more often than this, unless its process is stopped.
inline constexpr std::chrono::milliseconds kAbsence{500};
/// After which a rank that has been asked where it is counts as silent.
inline std::chrono::milliseconds time_to_answer(int ranks) { return std::chrono::milliseconds(1000 + 10 * ranks); }

/// Decides when a call that is waiting warns and when it gives up, and whom it blames.
class Deadline {
 public:
  explicit Deadline(const GroupParts& parts) : parts_(parts), world_(parts.world) {}

  /// All waits from here to finish() share the timeout. `kind` must be a literal, and `peer` is kAllRanks for a
  /// collective. Gives the call's number, from 1: among the collectives, or among the transfers with that peer.
  std::uint64_t start(std::string_view kind, std::string_view label, int peer, CallSite site,
                      std::chrono::milliseconds timeout);
  void restart(std::chrono::milliseconds timeout);
  void rename(std::string_view kind, std::string_view label) {
    call_->kind = kind;
    call_->label = label;
  }
  /// Whether the other ranks' first messages of this call have come.
  void set_met(bool has_met) { has_met_ = has_met; }
  void finish() const {
    if (!parts_.detector) return;
    is_transfer() ? parts_.detector->complete_transfer() : parts_.detector->complete(call_->number + 1);
  }
  /// Such as `all_reduce #17 "train"`, or `send #3 to rank 1`.
  std::string title() const { return call_->title(); }
  std::string title_and_site() const { return title() + " (" + describe(site_) + ")"; }

  /// To be called again and again by a wait for other ranks, which has seen nothing move for `idle`.
  /// Throws `timeout`, or the failure of another rank. Returns how long the wait may sleep.
  std::chrono::milliseconds check_peers(Time now, Time::duration idle);
  /// The same for a wait for this rank's own device.
  void check_device(Time now);
  /// Throws `peer_aborted` if Config::interrupted says so. Those two call it.
  void check_interruption();

 private:
  struct Entry {
    std::uint64_t number = 0;
    std::string_view kind;
    std::string label;
    int peer = kAllRanks;

    std::string title() const;
  };

  bool is_transfer() const { return call_ == &transfer_; }
  std::chrono::milliseconds waited(Time now);
  void check_last_words(Time now, Time::duration idle);
  control::Wait own_wait() const;
  void watch_peer(std::chrono::milliseconds so_far);
  void check_for_deadlock();
  std::optional<Error> blame_peer(const std::vector<std::optional<control::Status>>& statuses, Time now,
                                  std::chrono::milliseconds after);
  /// Who is holding the call up, once all ranks have answered or have had time to.
  std::optional<Error> find_missing(Time now, std::chrono::milliseconds after);

  const GroupParts& parts_;
  const World& world_;
  Entry collectives_[2];  // the last one and the one before
  int last_ = 0;
  Entry transfer_;
  Entry* call_ = collectives_;
  CallSite site_{};
  std::map<int, std::uint64_t> transfers_;  // by peer
  std::chrono::milliseconds timeout_{};
  std::optional<Time> waiting_since_;  // set only once a wait is slow: a fast call reads no clock
  Time checked_{};
  Time next_interruption_check_{};
  std::optional<Time> failed_since_;
  std::optional<Time> lost_since_;
  std::optional<Time> asked_;
  std::uint64_t waits_seen_ = 0;
  std::chrono::milliseconds next_watch_{};
  bool has_announced_ = false;
  bool has_met_ = false;
  bool has_asked_twice_ = false;
  bool has_warned_ = false;
  bool is_first_waiting_ = false;
};

}  // namespace dictcomm::detail
