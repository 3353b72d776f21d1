#pragma once
#include <poll.h>

#include <chrono>
#include <cstddef>
#include <span>

#include <dictcomm/bytes.hpp>

#include "base/file_descriptor.hpp"
#include "transports/bootstrap/address.hpp"

namespace dictcomm::detail {

/// Sleeps until a descriptor is ready (true) or the deadline has passed (false). Signals do not cut it short;
/// an Interruption does.
bool poll_until(std::span<pollfd> descriptors, std::chrono::steady_clock::time_point deadline);

/// A stream socket that is closed on exec, never raises SIGPIPE and never blocks without a deadline.
/// A peer's going is a return value; other failures throw std::system_error.
class Socket {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  Socket() = default;
  static Socket listen(const SocketAddress& address);
  static Socket connect(const SocketAddress& address, TimePoint deadline);
  /// A second descriptor for a socket that others own. Its mode, blocking or not, stays as they have it.
  static Socket duplicate(int fd);
  /// The next waiting connection, or an empty socket.
  Socket accept() const;

  /// False if the peer has gone or the deadline has passed. Some of the bytes may have been sent.
  bool send(std::span<const std::byte> bytes, TimePoint deadline) const;
  /// Appends up to 64 KiB of what has arrived, without waiting. False once the peer has gone and all is read.
  bool receive(Bytes& buffer) const;
  /// Waits for poll's `events`. False if the deadline passed first.
  bool wait(short events, TimePoint deadline) const;

  SocketAddress local_address() const;
  /// Only a local socket can tell; false for any other.
  bool peer_is_another_user() const;

  /// An empty socket gives an entry that poll ignores.
  pollfd readable() const { return {fd_.get(), POLLIN, 0}; }
  explicit operator bool() const { return static_cast<bool>(fd_); }

 private:
  explicit Socket(int fd) : fd_(fd) {}
  static Socket open(int family);
  void set(int level, int option, int value) const;

  FileDescriptor fd_;
};

}  // namespace dictcomm::detail
