#include "runtime/core/schedule.hpp"

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// Positions below `holders` have the data, and each round doubles them until all `count` do.
Relay doubling(int position, int holders, int count) {
  Relay relay;
  for (int have = holders; have < count; have *= 2) {
    if (position >= have && position < 2 * have) relay.parent = position - have;
    if (position < have && position + have < count) relay.children.push_back(position + have);
  }
  return relay;
}

/// The levels after which the leader at `position` has heard of all `count`.
std::vector<Level> tree_levels(int position, int count) {
  std::vector<Level> levels;
  for (int width = 1; width < count; width *= 2) {
    const int left = position / (2 * width) * (2 * width);
    const int right = left + width;
    if (right >= count) continue;
    if (position >= right) {
      levels.push_back({false, position - width, true, {}});
      continue;
    }
    Relay relay = doubling(position - left, std::min(width, count - right), width);
    for (int& child : relay.children) child += left;
    const bool paired = relay.parent < 0;
    levels.push_back({true, paired ? position + width : left + relay.parent, paired, std::move(relay.children)});
  }
  return levels;
}

}  // namespace

// A position's parent is that number without its lowest digit other than zero.
Relay relay_at(int position, int count, int radix) {
  Relay relay{.depth = relay_depth(position, radix)};
  for (int unit = 1; unit < count; unit *= radix) {
    if (const int digit = position / unit % radix; digit != 0) {
      relay.parent = position - digit * unit;
      break;
    }
    for (int child = position + unit; child < std::min(count, position + radix * unit); child += unit)
      relay.children.push_back(child);
  }
  std::ranges::reverse(relay.children);  // those with the most to pass on come first
  return relay;
}

int relay_depth(int position, int radix) {
  int depth = 0;
  for (; position != 0; position /= radix) depth += position % radix != 0 ? 1 : 0;
  return depth;
}

CombineRoute::CombineRoute(const Hosts& hosts, int rank, int radix) {
  const std::span<const int> neighbours = hosts.ranks_on(hosts.of(rank));
  if (hosts.count() == 1) {
    levels = tree_levels(rank, static_cast<int>(neighbours.size()));
    return;
  }
  local = relay_at(hosts.position(rank), static_cast<int>(neighbours.size()), radix);
  for (int& child : local.children) child = neighbours[child];
  if (local.parent >= 0) {
    local.parent = neighbours[local.parent];
    return;
  }
  levels = tree_levels(hosts.of(rank), hosts.count());
  for (Level& level : levels) {
    level.source = hosts.ranks_on(level.source)[0];
    for (int& host : level.forward_to) host = hosts.ranks_on(host)[0];
  }
}

}  // namespace dictcomm::detail
