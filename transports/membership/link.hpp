#pragma once
#include <optional>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "transports/bootstrap/socket.hpp"
#include "transports/membership/messages.hpp"

namespace dictcomm::detail::control {

/// One control socket. Nothing here blocks, so a stopped peer holds up nobody.
class Link {
 public:
  explicit Link(Socket socket) : socket_(std::move(socket)), process_(socket_.interest().fd) {}

  void send(const Message& message);
  /// Sends what is left over, and appends what has come. False once the peer has gone, or has sent nonsense.
  bool exchange(std::vector<Message>& received, int world_size);
  pollfd interest() const { return socket_.interest(); }
  const PeerProcess& process() const { return process_; }

 private:
  Socket socket_;
  PeerProcess process_;
};

/// What the others need in order to dial a rank.
struct Contact {
  Secret secret;
  std::vector<SocketAddress> addresses;  ///< the likeliest first
};

Bytes write_contact(const Contact& contact);
/// Throws `corrupt_data`.
Contact read_contact(ByteView bytes);

/// Where a rank takes control links: a local socket, and in a job on several hosts a TCP port too.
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

struct Dialled {
  std::optional<Link> link;       ///< welcomed on both sides
  std::vector<Message> received;  ///< since the welcome
  bool is_gone = false;           ///< without a link: nothing listens there any more
  std::string tried;              ///< without a link: each address, and what came of it
};

/// Tries each of the addresses once, for at most `patience` each.
Dialled dial(const Contact& contact, bool same_host, int from, int world_size, std::chrono::milliseconds patience);

}  // namespace dictcomm::detail::control
