#pragma once
#include <cstddef>
#include <span>
#include <vector>

#include "runtime/collectives/reduce/stripes.hpp"
#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// Reduces large host tensors by stripes. One stripe's results go out in the round in which the next one comes in.
class ReduceScatter {
 public:
  /// Adds only the findings in this rank's own pieces.
  void run(Group& group, std::span<const TensorJob> jobs, Findings& findings);

 private:
  void post(Group& group, int peer);

  Stripe incoming_;  // whose inputs move in this round
  Stripe reduced_;   // whose results do
  std::vector<ByteView> inputs_;
  std::vector<ByteView> results_;
  std::vector<ByteView> parts_;
  std::vector<const std::byte*> operands_;
};

}  // namespace dictcomm::detail
