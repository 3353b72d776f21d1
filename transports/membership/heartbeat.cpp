#include "transports/membership/heartbeat.hpp"

#include <bit>

namespace dictcomm::detail::control {

// A beat moves one link in each period at worst, and reaches any rank over fewer links than the size has bits. So it
// takes under a quarter of the timeout, and a gap of half the timeout shows on one side before the other gives up.
Heartbeat::Heartbeat(int id, int size, std::chrono::milliseconds timeout, Time now)
    : id_(id),
      beats_per_timeout_(4 * (static_cast<int>(std::bit_width(static_cast<unsigned>(size))) + 1)),
      period_(Time::duration(timeout) / beats_per_timeout_),
      longest_gap_(Time::duration(timeout) / 2),
      due_(now),
      latest_{std::vector<std::uint64_t>(size)},
      peers_(size, Peer{now}) {}

const Beats& Heartbeat::beat(Time now) {
  due_ = (now < due_ + period_ ? due_ : now) + period_;
  for (Peer& peer : peers_) peer.missed += peer.missed > beats_per_timeout_ ? 0 : 1;
  peers_[id_].missed = 0;
  ++latest_.counts[id_];
  return latest_;
}

void Heartbeat::hear(const Beats& beats, Time now) {
  for (std::size_t id = 0; id < peers_.size(); ++id) {
    if (beats.counts[id] <= latest_.counts[id]) continue;
    latest_.counts[id] = beats.counts[id];
    Peer& peer = peers_[id];
    // Beats that have lain in a buffer come in a burst, and say nothing of the present.
    if (now - peer.heard > longest_gap_) peer.doubted_until = now + 2 * longest_gap_;
    peer.heard = now;
    peer.missed = 0;
  }
}

bool Heartbeat::vouches_for(int id, Time now) const {
  return now - peers_[id].heard <= longest_gap_ && now >= peers_[id].doubted_until;
}

}  // namespace dictcomm::detail::control
