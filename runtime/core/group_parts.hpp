#pragma once
#include <functional>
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
  std::shared_ptr<FailureDetector> detector{};  ///< likewise; it passes on to the Group of the survivors
  TimeSource* clock = &real_time();
  /// A transport for the survivors, which shares nothing with any other. Its peers are yet to be set.
  std::function<std::unique_ptr<Transport>(const World&)> open_transport{};
};

}  // namespace dictcomm::detail
