// The one socket stack, for the rendezvous, the failure detector, PMI and the launcher.
#pragma once
#include <poll.h>

#include <chrono>
#include <map>
#include <span>
#include <string>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

#include "base/file_descriptor.hpp"
#include "transports/bootstrap/address.hpp"

namespace dictcomm::detail {

/// Sleeps until a descriptor is ready (true) or the deadline has passed (false). Signals do not cut it short;
/// an Interruption does.
bool poll_until(std::span<pollfd> descriptors, std::chrono::steady_clock::time_point deadline);

/// A stream socket, and the bytes on their way in and out. It is closed on exec, never raises SIGPIPE and never blocks
/// without a deadline. A peer's going is a return value; other failures throw std::system_error.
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
  bool send(ByteView bytes, TimePoint deadline) const;
  /// In place of send(), for those who may not wait: what cannot go now goes with a later post() or exchange().
  void post(ByteView bytes);
  std::size_t unsent_bytes() const { return outbox_.size(); }
  /// Sends what is left over, and adds up to 64 KiB to the inbox, without waiting. False once the peer has gone and
  /// all is read.
  bool exchange();
  ByteView inbox() const { return inbox_; }

  /// The first message in the inbox. `parse` takes one off the front of a ByteView, or gives an empty optional.
  template <class Parse>
  auto take(Parse parse) {
    ByteView rest = inbox_;
    auto message = parse(rest);
    inbox_.erase(inbox_.begin(), inbox_.end() - std::ssize(rest));
    return message;
  }
  /// The same, but it waits for one until the deadline, or until the peer has gone.
  template <class Parse>
  auto await(Parse parse, TimePoint deadline) {
    auto message = take(parse);
    while (!message && std::chrono::steady_clock::now() < deadline && wait(deadline) && exchange())
      message = take(parse);
    return message;
  }

  /// What exchange() or accept() is waiting for. An empty socket gives an entry that poll ignores.
  pollfd interest() const { return {fd_.get(), static_cast<short>(outbox_.empty() ? POLLIN : POLLIN | POLLOUT), 0}; }
  /// Waits for that. False if the deadline passed first.
  bool wait(TimePoint deadline) const { return wait(interest(), deadline); }

  SocketAddress local_address() const;
  /// Only a local socket can tell; false for any other.
  bool peer_is_another_user() const;
  explicit operator bool() const { return static_cast<bool>(fd_); }

 private:
  explicit Socket(int fd) : fd_(fd) {}
  static Socket open(int family);
  static bool wait(pollfd entry, TimePoint deadline) { return poll_until({&entry, 1}, deadline); }
  void set(int level, int option, int value) const;

  FileDescriptor fd_;
  Bytes inbox_;
  Bytes outbox_;
};

/// Paces the tries to reach a listener, which may start last, and keeps the latest outcome at each address.
class Dialler {
 public:
  /// An address that leads nowhere must leave time for the next one.
  static constexpr std::chrono::milliseconds kLongestDial{3000};

  /// An empty socket if that fails.
  Socket dial(const SocketAddress& address, Socket::TimePoint deadline = Socket::TimePoint::max());
  void failed(const std::string& where, const std::string& why) { outcomes_[where] = why; }
  /// Sleeps, for longer each time, or until one of `calls` is ready. False once the deadline has passed.
  bool pause(Socket::TimePoint deadline, std::span<pollfd> calls = {});
  /// "; tried ADDRESS (OUTCOME)" for each address.
  std::string tried() const;

 private:
  std::chrono::milliseconds pause_{1};
  std::map<std::string, std::string> outcomes_;
};

}  // namespace dictcomm::detail
