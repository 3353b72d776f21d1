#include "runtime/collectives/reduce/reduce_schedule.hpp"

#include <algorithm>

#include "runtime/core/schedule.hpp"

namespace dictcomm::detail {

class ReduceSchedule::Builder {
 public:
  /// A subtree's ranks, in the order of their shares.
  using Order = std::vector<int>;

  Builder(ReduceSchedule& schedule, const Hosts& hosts, int size, int radix)
      : schedule_(schedule), hosts_(hosts), me_(schedule.rank_), radix_(radix), changes_(size) {
    for (int rank = 1; rank < size; ++rank)
      changes_[rank] = changes_[rank - 1] + (hosts.of(rank) != hosts.of(rank - 1) ? 1 : 0);
    join(0, size, 0);
    schedule.has_relays_ = local_subtrees_ > hosts.count();
  }

 private:
  bool is_on_one_host(int low, int high) const { return changes_[low] == changes_[high - 1]; }

  /// Appends the end of each of at most `most` subtrees. One that spans hosts is not divided beyond them.
  void divide(int low, int high, int most, bool spans_hosts, std::vector<int>& bounds) {
    const bool is_local = spans_hosts && is_on_one_host(low, high);
    local_subtrees_ += is_local ? 1 : 0;
    if (is_local || high - low == 1 || most < 2) return bounds.push_back(high);
    divide(low, tree_split(low, high), most / 2, spans_hosts, bounds);
    divide(tree_split(low, high), high, most / 2, spans_hosts, bounds);
  }

  /// Plans the step that gives the ranks from `low` up to `high`, and those before it.
  Order join(int low, int high, int depth) {
    schedule_.depths_ = std::max(schedule_.depths_, depth + 1);
    std::vector<int> bounds{low};
    divide(low, high, radix_, !is_on_one_host(low, high), bounds);
    std::vector<Order> subtrees;
    for (std::size_t i = 0; i + 1 < bounds.size(); ++i)
      subtrees.push_back(bounds[i + 1] - bounds[i] == 1 ? Order{bounds[i]} : join(bounds[i], bounds[i + 1], depth + 1));
    Order order = interleave(subtrees);
    if (me_ < low || me_ >= high) return order;

    const auto own = static_cast<std::size_t>(std::ranges::upper_bound(bounds, me_) - bounds.begin() - 1);
    Step& step = schedule_.steps_.emplace_back(Step{depth, std::move(bounds), own, {}});
    const auto [first_owned, last_owned] = share_in(order);
    const auto [first_held, last_held] = share_in(subtrees[own]);
    schedule_.first_owned_ = std::min(schedule_.first_owned_, first_owned);
    schedule_.last_owned_ = std::max(schedule_.last_owned_, last_owned);
    add_chunks(step, std::min(first_owned, first_held), std::max(last_owned, last_held), order, subtrees);
    return order;
  }

  /// A rank's new share lies about within its old one, so that it has few partners.
  static Order interleave(const std::vector<Order>& subtrees) {
    std::vector<std::pair<Fraction, int>> middles;
    for (const Order& subtree : subtrees) {
      for (std::size_t i = 0; i < subtree.size(); ++i) middles.push_back({{2 * i + 1, 2 * subtree.size()}, subtree[i]});
    }
    std::sort(middles.begin(), middles.end());
    Order order;
    order.reserve(middles.size());
    for (const auto& [middle, rank] : middles) order.push_back(rank);
    return order;
  }

  std::pair<Fraction, Fraction> share_in(const Order& order) const {
    const auto position = static_cast<std::uint64_t>(std::ranges::find(order, me_) - order.begin());
    return {{position, order.size()}, {position + 1, order.size()}};
  }

  void add_chunks(Step& step, Fraction from, Fraction end, const Order& order,
                  const std::vector<Order>& subtrees) const {
    while (from < end) {
      Chunk chunk{from, end, 0};
      const auto rank_in = [&chunk](const Order& ranks) {
        const std::uint64_t position = chunk.from.part * ranks.size() / chunk.from.whole;
        chunk.to = std::min(chunk.to, Fraction{position + 1, ranks.size()});
        return ranks[position];
      };
      chunk.owner = rank_in(order);
      for (const Order& subtree : subtrees) chunk.holders.push_back(rank_in(subtree));
      from = chunk.to;
      if (chunk.owner != me_ && chunk.holders[step.own] != me_) continue;
      route_results(chunk);
      step.chunks.push_back(std::move(chunk));
    }
  }

  void route_results(Chunk& chunk) const {
    for (const int holder : chunk.holders) {
      if (holder == chunk.owner) continue;
      std::vector<int> neighbours = chunk.holders;
      std::erase_if(neighbours, [&](int rank) { return hosts_.of(rank) != hosts_.of(holder); });
      const int relay = neighbours[hosts_.position(chunk.owner) % neighbours.size()];
      const int source = holder == relay || hosts_.of(holder) == hosts_.of(chunk.owner) ? chunk.owner : relay;
      if (holder == me_) chunk.source = source;
      if (source == me_) chunk.targets.push_back(holder);
    }
  }

  ReduceSchedule& schedule_;
  const Hosts& hosts_;
  int me_;
  int radix_;
  std::vector<int> changes_;  // of host, up to each rank
  int local_subtrees_ = 0;    // the largest that lie on one host each
};

ReduceSchedule::ReduceSchedule(const Hosts& hosts, int rank, int size, int radix) : rank_(rank) {
  const Builder builder(*this, hosts, size, radix);
}

std::size_t ReduceSchedule::most_traffic(std::size_t slab) const {
  std::size_t most = 0;
  for (const Step& step : steps_) {
    std::size_t as_owner = 0;
    std::size_t as_holder = 0;
    std::size_t passed_on = 0;
    for (const Chunk& chunk : step.chunks) {
      const std::size_t others = chunk.holders.size() - std::ranges::count(chunk.holders, rank_);
      chunk.owner == rank_ ? as_owner += others * chunk.bytes(slab) : as_holder += chunk.bytes(slab);
      passed_on += chunk.targets.size() * chunk.bytes(slab);
    }
    most = std::max({most, as_owner, as_holder, passed_on});
  }
  return most;
}

}  // namespace dictcomm::detail
