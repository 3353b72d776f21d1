// Between hosts, rank 0 picks a port and a token and invites the others through the launcher's PMIx.
#pragma once
#include <chrono>

#include "transports/bootstrap/launchers.hpp"

namespace dictcomm::detail {

/// Fills in `placement.point`, and its token if it has none. A process uses PMIx only the first time, and rank 0 keeps
/// the port from then on. Throws `bootstrap`.
void place_through_pmix(Placement& placement, std::chrono::steady_clock::time_point deadline);

}  // namespace dictcomm::detail
