#pragma once
#include <memory>
#include <optional>

#include "transports/bootstrap/address.hpp"
#include "transports/membership/failure_detector.hpp"

namespace dictcomm::detail {

/// The failure detector over sockets, which one quiet thread serves. The kernel reports the end of a socket for a
/// killed process too, reaped or not. exit() says goodbye for it, and a forked child closes its copies of the sockets.
///
/// All ranks call this together. `likely` is an address that is known to reach this host. Throws `bootstrap`, or the
/// error of a rank that is already gone.
std::unique_ptr<FailureDetector> make_socket_detector(const Roster& roster, const std::optional<SocketAddress>& likely);

}  // namespace dictcomm::detail
