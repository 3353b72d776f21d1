#pragma once
#include <optional>

#include "tests/simulator/scenario.hpp"

namespace dictcomm::sim {

/// What one step came to on one rank.
struct Outcome {
  Time began;
  Time ended = kNever;  ///< if it hangs
  std::optional<Error> error{};
  std::string wrong{};  ///< how its result differs from the serial loop's
  std::uint64_t rounds = 0;
  std::uint64_t bytes_sent = 0;
  Traffic traffic{};

  bool has_result() const { return ended != kNever && !error; }
  bool is_fatal() const { return error && !error->recoverable(); }
};

struct Record {
  /// By rank, then by step. A rank that died or exited has only those that it finished.
  std::vector<std::vector<Outcome>> outcomes;
  bool has_ended = false;
  Time struck = kNever;  ///< when the fault did
  bool has_given_garbage = false;
  std::vector<std::string> breaches;
  std::uint64_t fingerprint = 0;
};

/// Runs each rank as a fiber, with a real Communicator over the simulated network.
Record run(const Scenario& scenario);

}  // namespace dictcomm::sim
