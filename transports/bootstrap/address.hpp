#pragma once
#include <netinet/in.h>
#include <sys/socket.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dictcomm::detail {

/// Something to bind or connect to.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof(sockaddr_storage);

  /// Takes no more bytes than an address can have.
  static SocketAddress from(const void* address, std::size_t length);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  // IPv4 and IPv6 keep the port at the same place. A local socket has none, and at_port() leaves it as it is.
  std::uint16_t port() const { return ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port); }
  SocketAddress at_port(std::uint16_t port) const;
  bool is_loopback() const;
  /// "10.0.0.1:29500", "[::1]:29500" or "@name".
  std::string text() const;
  bool operator==(const SocketAddress& other) const { return text() == other.text(); }
};

/// A meeting point as the user wrote it: a host and a TCP port, or a name in Linux's abstract socket namespace.
struct MeetingPoint {
  static constexpr std::size_t kLongestLocalName = 107;

  std::string name;
  std::uint16_t port = 0;  // 0 for a local socket

  bool is_local() const { return port == 0; }
  std::string text() const;
};

/// How far the ranks may stray from a meeting point. Only MASTER_ADDR:MASTER_PORT has any, as it is meant for torch,
/// which may hold that port, and which listens on all addresses whatever the name.
struct Leeway {
  std::uint16_t spare_port = 0;  ///< for when the point's own port is taken
  bool shuns_own_port = false;   ///< as it is known to be taken
  /// If the name means only loopback on rank 0's host: how long until rank 0 listens on its other addresses too.
  std::optional<std::chrono::milliseconds> opens_after{};
};

/// "host:port", "[IPv6 address]:port" or "@name".
std::optional<MeetingPoint> parse_meeting_point(std::string_view text);

/// The first host of a list such as Slurm's "gpu[07-09,12]-ib,login". Empty if there is none.
std::string first_host(std::string_view list);

/// At least one address, without repeats. Blocks for as long as the system's resolver does. Throws `bootstrap`.
std::vector<SocketAddress> resolve(const MeetingPoint& point);
/// An address such as "::", with port 0.
inline SocketAddress numeric_address(const std::string& host) { return resolve({host, 1}).front().at_port(0); }

}  // namespace dictcomm::detail
