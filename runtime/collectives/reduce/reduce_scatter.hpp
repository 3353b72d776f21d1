#pragma once
#include <cstddef>
#include <span>
#include <vector>

#include "runtime/collectives/reduce/chunks.hpp"
#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// Reduces large host tensors in chunks. One round's results go out together with the next one's inputs.
class ReduceScatter {
 public:
  /// Adds only the findings in this rank's own chunks.
  void run(Group& group, std::span<const TensorJob> jobs, Findings& findings);

 private:
  void post(Group& group, int peer);

  Round incoming_;  // whose inputs move in this round
  Round reduced_;   // whose results do
  std::vector<ByteView> inputs_;
  std::vector<ByteView> results_;
  std::vector<ByteView> parts_;
  std::vector<const std::byte*> operands_;
};

}  // namespace dictcomm::detail
