#pragma once
#include <cstddef>

namespace dictcomm::detail {

/// One of the ranks of a host that have mailboxes for each other.
struct Neighbour {
  int rank;
  std::byte* memory;  ///< null unless it and this rank have both attached the other's
};

}  // namespace dictcomm::detail
