#pragma once
// Who talks to whom, as arithmetic on rank numbers.
#include <vector>

namespace dictcomm::detail {

/// One level of the tree over ranks, at which this rank's block of ranks meets its sibling block.
struct Level {
  bool on_left;                 ///< this rank's block holds the lower ranks
  int source;                   ///< sends this rank what the sibling block has combined
  bool paired;                  ///< and is sent what this rank's block has combined
  std::vector<int> forward_to;  ///< where the sibling block is the smaller, its message spreads by doubling
};

/// The levels after which `rank` has combined all ranks: at most log2(size) of them, and 2 log2(size) messages.
std::vector<Level> tree_levels(int rank, int size);

/// A rank's place in a binomial tree that spreads the root's data.
struct Relay {
  int parent = -1;
  std::vector<int> children;
};
Relay relay_from(int root, int rank, int size);

}  // namespace dictcomm::detail
