#pragma once
#include <algorithm>
#include <numeric>
#include <vector>

#include "runtime/core/hosts.hpp"

namespace dictcomm::detail {

/// Who sends whom which rank's device tensors, as arithmetic. A part for all enters each host at its carrier there,
/// which hands it on. Unlike Spread, it takes turns with one whole message for each pair, as a DeviceLink does.
class Carriers {
 public:
  struct Turn {
    std::vector<int> origins;  ///< whose parts move
    bool is_handed_on;
  };

  /// Without `may_hand_on`, each part goes straight to its receivers.
  Carriers(const Hosts& hosts, bool may_hand_on) : hosts_(hosts), hands_on_(may_hand_on && hosts.are_nested()) {}

  std::vector<Turn> turns(int size) const {
    std::vector<Turn> turns{{std::vector<int>(size), false}};
    std::iota(turns[0].origins.begin(), turns[0].origins.end(), 0);
    if (!hands_on_) return turns;
    // No rank that has neighbours may carry for two origins in one turn.
    auto most = static_cast<std::size_t>(size);
    for (int host = 0; host < hosts_.count(); ++host) {
      if (hosts_.ranks_on(host).size() > 1) most = std::min(most, hosts_.ranks_on(host).size());
    }
    for (int host = 0; host < hosts_.count(); ++host) {
      for (const int origin : hosts_.ranks_on(host)) {
        if (hosts_.position(origin) % most == 0) turns.push_back({{}, true});
        turns.back().origins.push_back(origin);
      }
    }
    return turns;
  }

  /// Who sends `receiver` the origin's part in this turn; -1 if nobody does.
  int sender(const Turn& turn, int origin, int receiver) const {
    if (receiver == origin) return -1;
    const std::span<const int> ranks = hosts_.ranks_on(hosts_.of(receiver));
    const int carrier = ranks[hosts_.position(origin) % ranks.size()];
    const bool is_handed_on = hands_on_ && hosts_.of(origin) != hosts_.of(receiver) && carrier != receiver;
    return is_handed_on != turn.is_handed_on ? -1 : is_handed_on ? carrier : origin;
  }

 private:
  const Hosts& hosts_;
  bool hands_on_;
};

}  // namespace dictcomm::detail
