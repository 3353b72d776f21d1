#pragma once
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/core/group_parts.hpp"

namespace dictcomm::detail {

/// Decides when a call that is waiting warns and when it gives up, and whom it blames.
class Deadline {
 public:
  explicit Deadline(const GroupParts& parts) : parts_(parts), world_(parts.world) {}

  /// All waits from here to finish() share the timeout. `kind` must be a literal. Calls are numbered from 1, and
  /// connecting is 0.
  void start(std::uint64_t number, std::string_view kind, std::string_view label, std::chrono::milliseconds timeout);
  void restart(std::chrono::milliseconds timeout);
  void rename(std::string_view kind, std::string_view label) {
    calls_[current_].kind = kind;
    calls_[current_].label = label;
  }
  void finish() const {
    if (parts_.detector) parts_.detector->complete(calls_[current_].number + 1);
  }
  /// Such as `all_reduce #17 "train"`.
  std::string title() const { return calls_[current_].title(); }

  /// To be called again and again by a wait for other ranks, which has seen nothing move for `idle`.
  /// Throws `timeout`, or the failure of another rank. Returns how long the wait may sleep.
  std::chrono::milliseconds check_peers(Time now, Time::duration idle);
  /// The same for a wait for this rank's own device.
  void check_device(Time now);
  /// Throws `peer_aborted` if Config::interrupted says so. Those two call it.
  void check_interruption();
  Error interruption() const;

 private:
  struct Entry {
    std::uint64_t number = 0;
    std::string_view kind;
    std::string label;

    std::string title() const;
  };

  std::chrono::milliseconds waited(Time now);
  /// Who is holding the call up, once all ranks have answered or have had time to.
  std::optional<Error> find_missing(Time now, std::chrono::milliseconds after);

  const GroupParts& parts_;
  const World& world_;
  Entry calls_[2];  // this one and the one before
  int current_ = 0;
  std::chrono::milliseconds timeout_{};
  std::optional<Time> waiting_since_;  // set only once a wait is slow: a fast call reads no clock
  Time checked_{};
  Time next_interruption_check_{};
  std::optional<Time> failed_since_;
  std::optional<Time> lost_since_;
  std::optional<Time> asked_;
  bool has_asked_twice_ = false;
  bool has_warned_ = false;
  bool is_first_waiting_ = false;
};

}  // namespace dictcomm::detail
