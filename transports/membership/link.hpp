#pragma once
#include <optional>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "transports/bootstrap/contact.hpp"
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

struct Dialled {
  std::optional<Link> link;       ///< welcomed on both sides
  std::vector<Message> received;  ///< since the welcome
  bool is_gone = false;           ///< without a link: nothing listens there any more
  std::string tried;              ///< without a link: each address, and what came of it
};

/// Tries each of the addresses once, for at most `patience` each.
Dialled dial(const Contact& contact, bool same_host, int from, int world_size, std::chrono::milliseconds patience);

/// Sends a dialler's side of the greeting and then `messages` to the first address that takes the call, and hangs up.
void leave_word(const Contact& contact, bool same_host, int from, const std::vector<Message>& messages,
                std::chrono::milliseconds patience);

}  // namespace dictcomm::detail::control
