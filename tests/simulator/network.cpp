#include "tests/simulator/network.hpp"

#include <algorithm>

#include "base/hash.hpp"

namespace dictcomm::sim {

void Process::kill() {
  if (is_dead_) return;
  is_dead_ = true;
  for (const auto& action : at_death_) action();
  notify_of_data();
}

Network::Network(const std::vector<int>& hosts, const Weather& weather, std::uint64_t seed)
    : seed_(seed), weather_(weather), random_(seed) {
  for (int id = 0; id < std::ssize(hosts); ++id) processes_.emplace_back(scheduler_, id, hosts[id]);
}

Duration Network::delay() {
  const bool hiccups = weather_.hiccup_one_in != 0 && random_.one_in(weather_.hiccup_one_in);
  const Duration longest = hiccups ? std::chrono::milliseconds(5) : 2 * weather_.latency;
  return Duration(1 + random_.below(longest.count()));
}

void Network::carry(Wire& wire, std::size_t bytes, std::function<void()> arrive) {
  const Time departure = std::max(end_of_cuts(*wire.from, *wire.to), scheduler_.now());
  wire.last_arrival = std::max(wire.last_arrival, departure == kNever ? kNever : departure + delay());
  const std::int64_t when = wire.last_arrival.time_since_epoch().count();
  for (const std::int64_t fact : {when, std::int64_t{wire.from->id()} << 32 | wire.to->id(), std::int64_t(bytes)})
    fingerprint_ = detail::mix_hash(fingerprint_, fact);
  scheduler_.at(wire.last_arrival, std::move(arrive));
}

void Network::cut(std::vector<int> side, Time until) { cuts_.push_back({std::move(side), until}); }

Time Network::end_of_cuts(const Process& one, const Process& other) const {
  Time end{};
  for (const Cut& cut : cuts_) {
    if (std::ranges::binary_search(cut.side, one.id()) != std::ranges::binary_search(cut.side, other.id()))
      end = std::max(end, cut.until);
  }
  return end;
}

bool Network::drops_last_words(const Wire& wire) const {
  return weather_.loses_last_words && (wire.from->is_dead() || wire.to->is_stopped() || is_cut(*wire.from, *wire.to)) &&
         (detail::mix_hash(seed_, std::uint64_t(wire.from->id()) << 32 | wire.to->id()) >> 20) % 2 == 0;
}

void Network::breach(const std::string& why) {
  breaches_.push_back(why);
  throw std::logic_error(why);
}

}  // namespace dictcomm::sim
