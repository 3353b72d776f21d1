#include "runtime/core/deadlock.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

namespace dictcomm::detail {
namespace {

using control::Wait;
using Cycle = std::vector<const Wait*>;

constexpr std::size_t kNamedCalls = 8;

std::uint64_t transfers(const Wait& of, int peer) {
  const auto found = of.transfers.find(peer);
  return found != of.transfers.end() ? found->second : 0;
}

/// Whether `waiter` needs a call that `other` can begin only after the one that it is in.
bool is_held_up(const Wait& waiter, const Wait& other) {
  if (waiter.peer == kAllRanks) return other.collectives < waiter.collectives;
  return waiter.peer == other.rank && transfers(other, waiter.rank) < transfers(waiter, other.rank);
}

/// A collective waits for all ranks, so any cycle through it has a short cut: the rank that waits for this one.
Cycle find_cycle(const Wait& mine, const Waits& waits) {
  if (mine.peer == kAllRanks) {
    for (const auto& [rank, theirs] : waits) {
      if (is_held_up(mine, theirs) && is_held_up(theirs, mine)) return {&mine, &theirs};
    }
    return {};
  }
  for (Cycle cycle{&mine}; cycle.size() <= waits.size() + 1;) {
    const Wait& last = *cycle.back();
    if (last.peer == mine.rank) return is_held_up(last, mine) ? cycle : Cycle();
    const auto next = waits.find(last.peer);
    if (next == waits.end() || !is_held_up(last, next->second)) break;
    cycle.push_back(&next->second);
  }
  return {};
}

}  // namespace

std::optional<Error> find_deadlock(const Wait& mine, const Waits& waits) {
  Cycle cycle = find_cycle(mine, waits);
  if (cycle.empty()) return std::nullopt;
  std::ranges::sort(cycle, {}, &Wait::rank);
  std::string text = "these calls wait for each other, so none can end";
  std::vector<int> ranks;
  for (const Wait* wait : cycle) {
    if (ranks.size() < kNamedCalls)
      text += fmt::format("{} {} on rank {}", ranks.empty() ? ":" : ",", wait->title, wait->rank);
    if (ranks.size() == kNamedCalls) text += ", among others";
    ranks.push_back(wait->rank);
  }
  return Error(Errc::timeout, text + "; a send waits for its recv, so put the calls in one order on all ranks", ranks);
}

}  // namespace dictcomm::detail
