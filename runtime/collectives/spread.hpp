#pragma once
#include <functional>
#include <span>
#include <vector>

#include "runtime/collectives/parts.hpp"

namespace dictcomm::detail {

/// Gets blocks from the ranks that have them to all others, for an all-gather or a broadcast. Each byte enters each
/// host once, and the ranks there take turns at carrying a chunk across.
///
/// A chunk follows a binomial tree over the hosts, and fans out within each. Chunks set out in waves, one round
/// apart, so that copies within the hosts overlap with the network.
class Spread {
 public:
  /// `blocks(origin)` tells where that rank's blocks lie on this one. Their sizes must be the same on all ranks.
  /// `meanwhile()` runs once, while the first messages travel.
  using Blocks = std::function<std::span<const Block>(int origin)>;
  void run(Group& group, const Blocks& blocks, const std::function<void()>& meanwhile);

 private:
  /// A message of this rank's.
  struct Step {
    int round;
    int peer;
    bool is_send;
    std::span<std::byte> bytes;
    const Block* block;
  };
  struct Chunk {
    int origin;
    int lane;  // picks the rank that carries it, on each host
    int wave;
    std::span<std::byte> bytes;
    const Block* block;
  };
  /// What is left of a rank's blocks.
  struct Origin {
    int rank;
    std::span<const Block> blocks;
    std::size_t offset = 0;  // in the first
  };

  void plan_host(const Group& group, int host, const Blocks& blocks);
  void plan(const Group& group, const Chunk& chunk, const Relay& between_hosts);

  int radix_ = 2;  // of the trees within the hosts
  std::vector<Origin> origins_;
  std::vector<Step> steps_;
};

}  // namespace dictcomm::detail
