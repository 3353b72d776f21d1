#pragma once
#include <string>
#include <vector>

#include "transports/bootstrap/address.hpp"

namespace dictcomm::detail {

std::string host_name();

/// Equal for processes that share a running kernel, a host name and a loopback interface.
std::string host_identity();

/// Equal for processes that have the same network interfaces, whatever their host names.
std::string network_identity();

struct InterfaceAddress {
  std::string interface;
  SocketAddress address;  ///< with port 0
};

/// The addresses that another host might reach: those of running interfaces, without loopback and IPv6's link-local
/// ones. Each interface's IPv4 addresses come before its IPv6 ones.
std::vector<InterfaceAddress> outside_addresses();
/// Those; then loopback, for hosts that are only containers.
std::vector<SocketAddress> host_addresses();
/// What to listen on so as to be reached at each of them: "::" or "0.0.0.0".
std::string any_host_address();

}  // namespace dictcomm::detail
