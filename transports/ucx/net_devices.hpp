#pragma once
#include <set>
#include <string>
#include <vector>

#include "transports/bootstrap/host.hpp"

namespace dictcomm::detail {

/// A value for UCX_NET_DEVICES that has every RDMA port, and every interface but the spare ones: bridges, and those
/// whose address another host of the job has too. UCX would send into such an interface, and never hear back.
/// Empty if none is spare, or if all are. `taken_elsewhere` holds the SocketAddress::text() of the other hosts.
std::string choose_net_devices(const std::vector<InterfaceAddress>& own, const std::set<std::string>& taken_elsewhere);

/// Whether this host has one of Amazon's Elastic Fabric Adapters.
bool has_efa();

}  // namespace dictcomm::detail
