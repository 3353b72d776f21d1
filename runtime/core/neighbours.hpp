#pragma once
#include <vector>

#include "runtime/core/group.hpp"
#include "transports/shm/neighbour.hpp"

namespace dictcomm::detail {

/// Maps the mailboxes of the ranks on this host, and gives those ranks; or none, if this one reaches none of them.
/// All ranks call this together, and talk within their hosts only.
std::vector<Neighbour> meet_neighbours(Group& group);

}  // namespace dictcomm::detail
