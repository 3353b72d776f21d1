#pragma once
#include "runtime/core/world.hpp"

namespace dictcomm::detail {

/// A communicator's use of the process's pools. It sets their size, and the last one to go empties them. Until the next
/// comes, the host results that the program still holds are then freed as they are dropped.
class PoolUse {
 public:
  explicit PoolUse(const World& world);
  PoolUse(const PoolUse&) = delete;
  PoolUse& operator=(const PoolUse&) = delete;
  ~PoolUse();
};

}  // namespace dictcomm::detail
