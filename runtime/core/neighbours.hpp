#pragma once
#include <vector>

#include "runtime/core/group.hpp"
#include "transports/shm/neighbour.hpp"

namespace dictcomm::detail {

/// Maps the mailboxes of the ranks on this host, in blocks of SharedSettings::mapped_ranks, and gives this rank's
/// block. It is empty if the rank reaches none of them. All ranks call this together, and talk within their blocks
/// only.
std::vector<Neighbour> meet_neighbours(Group& group);

}  // namespace dictcomm::detail
