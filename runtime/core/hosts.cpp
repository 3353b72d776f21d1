#include "runtime/core/hosts.hpp"

#include <algorithm>
#include <numeric>

namespace dictcomm::detail {

Hosts::Hosts(std::span<const int> hosts) : hosts_(hosts), ranks_(hosts.size()), starts_(std::ranges::max(hosts) + 2) {
  for (const int host : hosts) largest_ = std::max(largest_, ++starts_[host]);
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int rank = static_cast<int>(hosts.size()); rank-- > 0;) ranks_[--starts_[hosts[rank]]] = rank;
}

int Hosts::position(int rank) const {
  const std::span<const int> ranks = ranks_on(of(rank));
  return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
}

}  // namespace dictcomm::detail
