#include "transports/bootstrap/host.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>

namespace dictcomm::detail {

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string host_identity() { return host_name() + ' ' + network_identity(); }

std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return boot + ' ' + std::to_string(network.st_ino);
}

std::vector<InterfaceAddress> outside_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<InterfaceAddress> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      if ((entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
      if (family == AF_INET6 && reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_scope_id != 0) continue;
      const std::size_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      found.push_back({entry->ifa_name, SocketAddress::from(entry->ifa_addr, length)});
    }
  }
  return found;
}

std::vector<SocketAddress> host_addresses() {
  std::vector<SocketAddress> addresses;
  for (const InterfaceAddress& outside : outside_addresses()) addresses.push_back(outside.address);
  addresses.push_back(numeric_address("127.0.0.1"));
  return addresses;
}

std::string any_host_address() {
  // An IPv6 listener takes IPv4 callers too, but a kernel without IPv6 cannot make one.
  const auto is_ipv6 = [](const SocketAddress& address) { return address.family() == AF_INET6; };
  return std::ranges::any_of(host_addresses(), is_ipv6) ? "::" : "0.0.0.0";
}

}  // namespace dictcomm::detail
