#include "transports/bootstrap/address.hpp"

#include <fmt/format.h>
#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include <dictcomm/error.hpp>

#include "base/variables.hpp"

namespace dictcomm::detail {
namespace {

// An abstract name follows a zero byte, and ends where the address does.
constexpr std::size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;
static_assert(kNameOffset + MeetingPoint::kLongestLocalName == sizeof(sockaddr_un));

std::string host_and_port(std::string_view host, std::string_view port) {
  return host.find(':') == std::string_view::npos ? fmt::format("{}:{}", host, port)
                                                  : fmt::format("[{}]:{}", host, port);
}

// A name, an IPv4 address, or an IPv6 address with perhaps a zone, such as "fe80::1%eth0".
bool is_host(std::string_view host) {
  const std::string_view marks = host.find(':') == std::string_view::npos ? ".-_" : ".-_:%";
  return !host.empty() && std::ranges::all_of(host, [marks](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           marks.find(c) != std::string_view::npos;
  });
}

}  // namespace

SocketAddress SocketAddress::from(const void* address, std::size_t length) {
  SocketAddress copy;
  copy.length = static_cast<socklen_t>(std::min(length, sizeof copy.storage));
  std::memcpy(&copy.storage, address, copy.length);
  return copy;
}

SocketAddress SocketAddress::at_port(std::uint16_t port) const {
  SocketAddress copy = *this;
  if (family() != AF_UNIX) reinterpret_cast<sockaddr_in*>(&copy.storage)->sin_port = htons(port);
  return copy;
}

bool SocketAddress::is_loopback() const {
  if (family() == AF_INET6) return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_addr);
  return family() == AF_INET &&
         ntohl(reinterpret_cast<const sockaddr_in*>(&storage)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

std::string SocketAddress::text() const {
  if (family() == AF_UNIX) {
    const std::string_view bytes(reinterpret_cast<const char*>(&storage), length);
    return fmt::format("@{}", bytes.substr(std::min(kNameOffset, bytes.size())));
  }
  char host[NI_MAXHOST] = "?";
  char port[NI_MAXSERV] = "?";
  getnameinfo(get(), length, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return host_and_port(host, port);
}

std::string MeetingPoint::text() const { return is_local() ? "@" + name : host_and_port(name, std::to_string(port)); }

std::optional<MeetingPoint> parse_meeting_point(std::string_view text) {
  text = trim(text);
  if (text.starts_with('@')) {
    if (text.size() == 1 || text.size() - 1 > MeetingPoint::kLongestLocalName) return std::nullopt;
    return MeetingPoint{std::string(text.substr(1))};
  }
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = trim(text.substr(0, colon));
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = trim(host.substr(1, host.size() - 2));
  if (!is_host(host) || (!bracketed && host.find(':') != std::string_view::npos)) return std::nullopt;
  const auto port = parse_count(text.substr(colon + 1));
  if (!port || *port == 0 || *port > UINT16_MAX) return std::nullopt;
  return MeetingPoint{std::string(host), static_cast<std::uint16_t>(*port)};
}

std::string first_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    if (list.front() == '[') {
      const std::size_t end = list.find(']');
      if (end == std::string_view::npos) return "";
      host += list.substr(1, list.find_first_of("-,]") - 1);
      list.remove_prefix(end);
    } else {
      host += list.front();
    }
    list.remove_prefix(1);
  }
  return is_host(host) && host.find(':') == std::string::npos ? host : "";
}

std::vector<SocketAddress> resolve(const MeetingPoint& point) {
  if (point.is_local()) {
    SocketAddress address;
    address.storage.ss_family = AF_UNIX;
    char* name = reinterpret_cast<char*>(&address.storage) + kNameOffset;
    address.length = static_cast<socklen_t>(kNameOffset + point.name.copy(name, MeetingPoint::kLongestLocalName));
    return {address};
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(point.name.c_str(), std::to_string(point.port).c_str(), &hints, &found)) {
    throw Error(Errc::bootstrap, fmt::format("cannot look up the host \"{}\": {}", point.name, gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const SocketAddress address = SocketAddress::from(each->ai_addr, each->ai_addrlen);
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
  }
  return addresses;
}

}  // namespace dictcomm::detail
