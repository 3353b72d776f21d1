#pragma once
// Who talks to whom, as arithmetic on rank numbers.
#include <algorithm>
#include <bit>
#include <vector>

#include "runtime/core/hosts.hpp"

namespace dictcomm::detail {

/// Where the tree over ranks divides those from `low` up to `high`: after the largest power of two below their number.
inline int tree_split(int low, int high) {
  return low + static_cast<int>(std::bit_floor(static_cast<unsigned>(high - low - 1)));
}

/// The same for the subtrees from `first` up to `last`, where `bounds` has the first rank of each and then the end.
inline std::size_t subtree_split(std::span<const int> bounds, std::size_t first, std::size_t last) {
  return std::ranges::lower_bound(bounds, tree_split(bounds[first], bounds[last])) - bounds.begin();
}

/// A place in a tree that spreads data from position 0, or collects it there.
struct Relay {
  int parent = -1;
  int depth = 0;
  std::vector<int> children{};
};
/// Among `count` positions, in a k-nomial tree: binomial for a radix of 2, and flat for one of `count` or more.
Relay relay_at(int position, int count, int radix);
/// Its depth alone.
int relay_depth(int position, int radix);

/// One level of the tree over the leaders, at which this one's block of them meets its sibling block.
struct Level {
  bool on_left;                 ///< this one's block holds the lower leaders
  int source;                   ///< sends this rank what the sibling block has combined
  bool paired;                  ///< and is sent what this rank's block has combined
  std::vector<int> forward_to;  ///< where the sibling block is the smaller, its message spreads by doubling
};

/// A rank's part in combining a message of every rank. Each host collects its ranks' at the lowest, its leader. The
/// leaders exchange in at most log2(hosts) levels and 2 log2(hosts) messages each, and then tell their hosts. On a
/// single host every rank is a leader, which saves the way back.
struct CombineRoute {
  CombineRoute(const Hosts& hosts, int rank, int radix);

  Relay local;  ///< in ranks
  std::vector<Level> levels;
};

}  // namespace dictcomm::detail
