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

}  // namespace

std::vector<Level> tree_levels(int rank, int size) {
  std::vector<Level> levels;
  for (int width = 1; width < size; width *= 2) {
    const int left = rank / (2 * width) * (2 * width);
    const int right = left + width;
    if (right >= size) continue;
    if (rank >= right) {
      levels.push_back({false, rank - width, true, {}});
      continue;
    }
    Relay relay = doubling(rank - left, std::min(width, size - right), width);
    for (int& child : relay.children) child += left;
    const bool paired = relay.parent < 0;
    levels.push_back({true, paired ? rank + width : left + relay.parent, paired, std::move(relay.children)});
  }
  return levels;
}

Relay relay_from(int root, int rank, int size) {
  Relay relay = doubling((rank - root + size) % size, 1, size);
  if (relay.parent >= 0) relay.parent = (relay.parent + root) % size;
  for (int& child : relay.children) child = (child + root) % size;
  return relay;
}

}  // namespace dictcomm::detail
