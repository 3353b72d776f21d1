// Works out who has fallen silent. Nothing here does I/O.
#pragma once
#include <chrono>
#include <vector>

#include "base/clock.hpp"
#include "transports/membership/messages.hpp"

namespace dictcomm::detail::control {

/// Each rank counts its own beats, and with each sends its neighbours the latest count that it knows of every rank. So
/// all notice a silence at about the same time, and one bad link makes none.
class Heartbeat {
 public:
  /// Watches from `now` on.
  Heartbeat(int id, int size, std::chrono::milliseconds timeout, Time now);

  Time due() const { return due_; }
  /// Once that time has come.
  const Beats& beat(Time now);
  void hear(const Beats& beats, Time now);

  /// Silence is counted in this rank's own beats, so a job that is suspended as a whole wakes up to none.
  bool is_silent(int id) const { return peers_[id].missed > beats_per_timeout_; }
  /// Whether that rank has been heard so steadily that it cannot have taken this one for silent. Only then does the end
  /// of its socket prove anything: otherwise it may have gone on without this rank, and ended later.
  bool vouches_for(int id, Time now) const;

 private:
  struct Peer {
    Time heard;
    Time doubted_until{};
    int missed = 0;
  };

  int id_;
  int beats_per_timeout_;
  Time::duration period_;
  Time::duration longest_gap_;
  Time due_;
  Beats latest_;
  std::vector<Peer> peers_;
};

}  // namespace dictcomm::detail::control
