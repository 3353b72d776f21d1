#include "runtime/collectives/spread.hpp"

#include <algorithm>
#include <array>

namespace dictcomm::detail {
namespace {

/// How far `position` is after `first`, in a ring of `count`.
int distance(int first, int position, int count) { return (position - first + count) % count; }

}  // namespace

void Spread::run(Group& group, const Blocks& blocks, const std::function<void()>& meanwhile) {
  int givers = 0;
  for (int rank = 0; rank < group.size(); ++rank) givers += blocks(rank).empty() ? 0 : 1;
  // A lone giver would do all the copying of a flat tree by itself, so it soon pays to pass that on.
  const int most_direct = static_cast<int>(group.settings().direct_ranks);
  radix_ = givers > 1 ? group.radix() : group.hosts().largest() <= most_direct ? std::max(most_direct, 2) : 2;
  steps_.clear();
  for (int host = 0; host < group.hosts().count(); ++host) plan_host(group, host, blocks);

  // All ranks have listed the chunks in the same order, so each pair's messages match.
  const auto order = [](const Step& step) { return std::pair(step.round, !step.is_send); };
  if (!std::ranges::is_sorted(steps_, {}, order)) std::ranges::stable_sort(steps_, {}, order);
  if (steps_.empty()) meanwhile();
  for (auto step = steps_.begin(); step != steps_.end();) {
    const bool is_first = step == steps_.begin();
    for (const int round = step->round; step != steps_.end() && step->round == round; ++step) {
      step->is_send ? group.send(step->peer, std::array{ByteView(step->bytes)})
                    : group.receive(step->peer, step->bytes, step->block->owner);
    }
    if (is_first) meanwhile();
    group.wait();
  }
}

/// Cuts the blocks of a host's ranks into chunks, taking one of each rank in turn.
void Spread::plan_host(const Group& group, int host, const Blocks& blocks) {
  const Hosts& hosts = group.hosts();
  origins_.clear();
  for (const int rank : hosts.ranks_on(host)) {
    if (!blocks(rank).empty()) origins_.push_back({rank, blocks(rank)});
  }
  if (origins_.empty()) return;
  const bool has_overlap = hosts.count() > 1 && group.size() > 2;
  const std::size_t chunk_bytes = has_overlap ? group.settings().chunk_bytes / 4 : SIZE_MAX;
  const Relay between_hosts = relay_at(distance(host, hosts.of(group.rank()), hosts.count()), hosts.count(), 2);
  int lane = hosts.position(origins_[0].rank);  // so that ranks with equal blocks carry their own
  for (std::size_t bytes = 0; !origins_.empty();) {
    for (Origin& origin : origins_) {
      const Block& block = origin.blocks[0];
      const std::size_t size = std::min(chunk_bytes, block.bytes.size() - origin.offset);
      const auto wave = static_cast<int>(bytes / hosts.ranks_on(host).size() / chunk_bytes);
      plan(group, {origin.rank, lane++, wave, block.bytes.subspan(origin.offset, size), &block}, between_hosts);
      bytes += size;
      origin.offset += size;
      if (origin.offset == block.bytes.size()) origin = {origin.rank, origin.blocks.subspan(1)};
    }
    std::erase_if(origins_, [](const Origin& origin) { return origin.blocks.empty(); });
  }
}

void Spread::plan(const Group& group, const Chunk& chunk, const Relay& between_hosts) {
  const Hosts& hosts = group.hosts();
  const int me = group.rank();
  const int home = hosts.of(chunk.origin);
  const auto carrier = [&](int hosts_from_home) {
    const std::span<const int> ranks = hosts.ranks_on((home + hosts_from_home) % hosts.count());
    return ranks[chunk.lane % ranks.size()];
  };
  const auto add = [&](int round, int peer, bool is_send) {
    steps_.push_back({round, peer, is_send, chunk.bytes, chunk.block});
  };

  // The first round in which this host's carrier has the chunk.
  const int at_home = static_cast<int>(hosts.ranks_on(home).size());
  const int to_carrier = distance(hosts.position(chunk.origin), hosts.position(carrier(0)), at_home);
  const int carried = chunk.wave + relay_depth(to_carrier, radix_) + between_hosts.depth;
  const int own_carrier = carrier(distance(home, hosts.of(me), hosts.count()));
  if (me == own_carrier) {
    if (between_hosts.parent >= 0) add(carried - 1, carrier(between_hosts.parent), false);
    for (const int child : between_hosts.children) add(carried, carrier(child), true);
  }

  const bool is_home = hosts.of(me) == home;
  const std::span<const int> neighbours = hosts.ranks_on(hosts.of(me));
  const int count = static_cast<int>(neighbours.size());
  const int first = hosts.position(is_home ? chunk.origin : own_carrier);
  const Relay local = relay_at(distance(first, hosts.position(me), count), count, radix_);
  const int held = (is_home ? chunk.wave : carried) + local.depth;
  if (local.parent >= 0) add(held - 1, neighbours[(first + local.parent) % count], false);
  for (const int child : local.children) add(held, neighbours[(first + child) % count], true);
}

}  // namespace dictcomm::detail
