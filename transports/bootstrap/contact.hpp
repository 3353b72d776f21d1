// Sockets at which a rank takes calls from others of its job, and what they need to know for that.
#pragma once
#include <array>
#include <optional>
#include <vector>

#include "transports/bootstrap/socket.hpp"

namespace dictcomm::detail {

/// A listener's, which only its own job has been told.
using Secret = std::array<std::uint64_t, 2>;

struct Contact {
  Secret secret;
  std::vector<SocketAddress> addresses;  ///< the likeliest first

  /// Those for a caller on the same host, or on another.
  std::vector<SocketAddress> addresses_for(bool same_host) const;
};

Bytes write_contact(const Contact& contact);
/// Throws `corrupt_data`.
Contact read_contact(ByteView bytes);

/// A local socket, and in a job on several hosts a TCP port too.
class Listener {
 public:
  /// Throws std::system_error.
  explicit Listener(bool single_host);

  const Secret& secret() const { return secret_; }
  std::vector<Socket>& sockets() { return sockets_; }
  /// `likely` is an address that is known to reach this host.
  Contact contact(const std::optional<SocketAddress>& likely) const;

 private:
  Secret secret_;
  std::vector<Socket> sockets_;
};

}  // namespace dictcomm::detail
