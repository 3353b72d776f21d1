#pragma once
#include <chrono>
#include <cstdint>
#include <vector>

#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {

/// Where rank 0 listens: on the addresses that the meeting point can mean, and on others only by its leeway.
class Listeners {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  /// Waits, until the meeting's deadline, for the name to resolve. Throws `bootstrap`.
  explicit Listeners(Meeting& meeting);

  const std::vector<Socket>& sockets() const { return sockets_; }
  std::uint16_t port() const { return port_; }
  /// When open_if_due() will add the host's other addresses.
  TimePoint opens_at() const { return opens_at_; }
  void open_if_due();
  void close();

 private:
  std::vector<Socket> sockets_;
  Socket lock_;  // keeps a second job with the same meeting point from taking its spare port
  std::uint16_t port_ = 0;
  TimePoint opens_at_ = TimePoint::max();
};

}  // namespace dictcomm::detail::rendezvous
