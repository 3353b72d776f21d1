#pragma once
#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {

/// Where rank 0 listens: on the addresses that the meeting point can mean, and on others only by its leeway.
class Listeners {
 public:
  using Clock = std::chrono::steady_clock;

  /// Waits, until the meeting's deadline, for the name to resolve. Throws `bootstrap`.
  explicit Listeners(Meeting& meeting);

  const std::vector<Socket>& sockets() const { return sockets_; }
  std::uint16_t port() const { return port_; }
  /// When open_if_due() will add the host's other addresses.
  Clock::time_point opens_at() const { return opens_at_; }
  void open_if_due();
  void close() {
    sockets_.clear();
    lock_ = {};
    opens_at_ = Clock::time_point::max();
  }

 private:
  std::vector<Socket> sockets_;
  Socket lock_;  // keeps a second job with the same meeting point from taking its spare port
  std::uint16_t port_ = 0;
  Clock::time_point opens_at_ = Clock::time_point::max();
};

}  // namespace dictcomm::detail::rendezvous
