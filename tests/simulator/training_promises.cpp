#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "tests/simulator/training.hpp"

namespace dictcomm::sim {
namespace {

/// Whether news gets round among these of the ranks over the first links alone.
bool are_linked(const std::set<int>& ranks, int size) {
  std::set<int> reached{*ranks.begin()};
  for (std::vector<int> next{*ranks.begin()}; !next.empty();) {
    const int rank = next.back();
    next.pop_back();
    for (int step = 1; step < size; step *= 2) {
      for (const int peer : {(rank + step) % size, (rank + size - step) % size}) {
        if (ranks.contains(peer) && reached.insert(peer).second) next.push_back(peer);
      }
    }
  }
  return reached == ranks;
}

/// All that live, if none was ever silent. If that was the only fault, the majority.
std::set<int> due_to_finish(const Training& training, const History& history) {
  const auto blows = std::span(training.blows).first(history.blows_struck);
  std::set<int> ranks;
  for (int rank = 0; rank < training.size(); ++rank) {
    if (!history.lives[rank].is_struck) ranks.insert(rank);
  }
  const auto pauses = std::ranges::count_if(blows, [](const Blow& blow) { return blow.lasting != Duration(); });
  if (std::ranges::none_of(blows, &Blow::silences) && pauses <= 2) return ranks;
  if (blows.size() != 1 || !training.settings.heartbeat_timeout() || blows[0].lasting < 2 * kHeartbeat) return {};
  const std::set<int> side(blows[0].ranks.begin(), blows[0].ranks.end());
  std::erase_if(ranks, [&side](int rank) { return side.contains(rank); });
  if (blows[0].kind == Blow::Kind::cut && side.size() > ranks.size()) ranks = side;
  return 2 * std::ssize(ranks) > training.size() && are_linked(ranks, training.size()) ? ranks : std::set<int>();
}

}  // namespace

std::vector<std::string> broken_promises(const Training& training, const History& history) {
  std::vector<std::string> broken = history.breaches;
  if (!history.has_ended) broken.emplace_back("no hang: a rank never ends");

  // Each rank, even one that is lost later, has seen a beginning of one history. A second group would make another.
  const auto longest =
      std::ranges::max_element(history.lives, {}, [](const Life& life) { return life.milestones.size(); });
  for (int rank = 0; rank < training.size(); ++rank) {
    const std::vector<Milestone>& mine = history.lives[rank].milestones;
    const auto [own, other] = std::ranges::mismatch(mine, longest->milestones);
    if (own == mine.end()) continue;
    broken.push_back(fmt::format("one history: rank {} {}, where rank {} {}", rank, own->describe(),
                                 longest - history.lives.begin(), other->describe()));
  }

  for (const Milestone& milestone : longest->milestones) {
    double sum = 0;
    for (const int rank : milestone.members) sum += gradient(rank, milestone.step);
    if (milestone.sum && milestone.sum != sum)
      broken.push_back(fmt::format("the right answer: a rank {}, where {} is due", milestone.describe(), sum));
  }

  const std::set<int> due = due_to_finish(training, history);
  for (int rank = 0; rank < training.size() && history.has_ended; ++rank) {
    const Life& life = history.lives[rank];
    if (life.has_finished || life.is_struck) continue;
    const bool is_fair = life.error && (life.error->code() == Errc::peer_failed || life.error->code() == Errc::timeout);
    if (due.contains(rank) || !is_fair)
      broken.push_back(fmt::format("going on: rank {} ends with \"{}\"", rank, life.error ? life.error->what() : ""));
  }
  return broken;
}

}  // namespace dictcomm::sim
