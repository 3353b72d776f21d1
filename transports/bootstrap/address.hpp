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

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  /// In network byte order. IPv4 and IPv6 keep it at the same place.
  in_port_t& port() { return reinterpret_cast<sockaddr_in*>(&storage)->sin_port; }
  bool is_loopback() const;
  /// "10.0.0.1:29500", "[::1]:29500" or "@name".
  std::string text() const;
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

}  // namespace dictcomm::detail
