// All that a seed decides before a run starts. The delay of each message is drawn during it.
#pragma once
#include <algorithm>
#include <string>
#include <vector>

#include "tests/simulator/cluster.hpp"
#include "tests/simulator/steps.hpp"

namespace dictcomm::sim {

/// What goes wrong. It begins as the first of its ranks comes to its step.
struct Fault {
  enum class Kind {
    none,
    delay,    ///< the rank is late, by less than the timeout
    outage,   ///< the ranks are cut off from the rest, for less than the timeout
    death,    ///< the ranks are killed together
    cut,      ///< the ranks are cut off for good
    stall,    ///< the rank stops within a call until the others have given up, and may be cut off meanwhile
    absence,  ///< the rank is late by more than the timeout
    abort,    ///< the rank calls abort()
    exit      ///< the rank ends without making the call
  };

  Kind kind = Kind::none;
  std::vector<int> ranks{};  ///< ascending
  std::size_t step = 0;
  Duration after{};    ///< from then until a death, a cut, an outage or a stall strikes
  Duration lasting{};  ///< of a delay, an outage, a stall or an absence

  bool is_harmless() const { return kind <= Kind::outage; }
};

struct Scenario {
  std::uint64_t seed = 0;
  std::vector<int> hosts;  ///< of each rank
  detail::SharedSettings settings;
  Weather weather;
  std::vector<Step> steps;
  Fault fault;

  int size() const { return static_cast<int>(hosts.size()); }
  int host_count() const { return std::ranges::max(hosts) + 1; }
  std::string describe() const;
};

Scenario scenario_of(std::uint64_t seed);
/// Reductions, gathers and broadcasts on 1 to 64 hosts, with the ranks placed in any way. Nothing goes wrong.
Scenario placement_scenario(std::uint64_t seed);
/// A job of many ranks with the default settings, in which nothing goes wrong.
Scenario large_scenario(int size);

}  // namespace dictcomm::sim
