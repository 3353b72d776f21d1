#pragma once
#include <memory>

#include "base/clock.hpp"
#include "runtime/core/world.hpp"
#include "transports/membership/failure_detector.hpp"
#include "transports/transport.hpp"

namespace dictcomm::detail {

/// What a Group is made of. connect() passes in the real ones, and the simulator its own.
struct GroupParts {
  World world;
  std::unique_ptr<Transport> transport{};       ///< none in a world of one
  std::unique_ptr<FailureDetector> detector{};  ///< likewise
  TimeSource* clock = &real_time();
};

}  // namespace dictcomm::detail
