// Between hosts, rank 0 picks a port and a token and invites the others through the launcher's PMIx or PMI.
#pragma once
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "transports/bootstrap/launchers.hpp"

namespace dictcomm::detail {

struct Invitation {
  std::string token{};
  std::uint16_t port = 0;
  std::vector<std::string> hosts{};  ///< rank 0's addresses, without brackets or a port

  /// "TOKEN PORT ADDRESS..."
  std::string text() const;
};

std::optional<Invitation> parse_invitation(const std::string& text);

/// Fills in `placement.point`, and its token if it has none. A process uses its carrier only the first time, and rank 0
/// keeps the port from then on. Throws `bootstrap`.
void place_by_invitation(Placement& placement, std::chrono::steady_clock::time_point deadline);

}  // namespace dictcomm::detail
