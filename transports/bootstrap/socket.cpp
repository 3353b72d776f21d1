#include "transports/bootstrap/socket.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

#include "base/waiting.hpp"

namespace dictcomm::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kLongestPause{100};

[[noreturn]] void fail(int error = errno) { throw std::system_error(error, std::generic_category()); }

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

bool poll_until(std::span<pollfd> descriptors, Clock::time_point deadline) {
  do {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(Interruption::check(deadline) - Clock::now()).count();
    const int ready =
        poll(descriptors.data(), descriptors.size(), static_cast<int>(std::clamp<std::int64_t>(left, 0, INT_MAX)));
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) fail();
  } while (Clock::now() < deadline);
  return false;
}

void Socket::set(int level, int option, int value) const {
  if (setsockopt(fd_.get(), level, option, &value, sizeof value) != 0) fail();
}

Socket Socket::open(int family) {
  const int fd = ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) fail();
  Socket socket(fd);
  if (family != AF_UNIX) {  // accepted sockets inherit these options
    socket.set(SOL_SOCKET, SO_REUSEADDR, 1);
    socket.set(IPPROTO_TCP, TCP_NODELAY, 1);
    // The end of a socket is taken for a death, so the kernel must not end one because the network is down.
    socket.set(IPPROTO_TCP, TCP_USER_TIMEOUT, INT_MAX);
  }
  return socket;
}

Socket Socket::listen(const SocketAddress& address) {
  Socket socket = open(address.family());
  if (bind(socket.fd_.get(), address.get(), address.length) != 0 || ::listen(socket.fd_.get(), SOMAXCONN) != 0) fail();
  return socket;
}

Socket Socket::connect(const SocketAddress& address, TimePoint deadline) {
  Socket socket = open(address.family());
  const int fd = socket.fd_.get();
  if (::connect(fd, address.get(), address.length) != 0) {
    if (errno != EINPROGRESS) fail();
    if (!wait({fd, POLLOUT, 0}, deadline)) fail(ETIMEDOUT);
    int error = 0;
    socklen_t length = sizeof error;
    if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length) != 0) fail();
    if (error != 0) fail(error);
  }
  // While nobody listens, the kernel may pick that very port for this end, and TCP then connects it to itself.
  if (address.family() != AF_UNIX && socket.local_address() == address) fail(ECONNREFUSED);
  return socket;
}

Socket Socket::duplicate(int fd) {
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) fail();
  return Socket(copy);
}

Socket Socket::accept() const {
  const int fd = accept4(fd_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  // Any other error belongs to the connection that was waiting, not to the listener.
  if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) fail();
  return Socket(fd);
}

bool Socket::send(ByteView bytes, TimePoint deadline) const {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(fd_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(sent));
    } else if (!would_block() || Clock::now() >= deadline || !wait({fd_.get(), POLLOUT, 0}, deadline)) {
      return false;
    }
  }
  return true;
}

void Socket::post(ByteView bytes) {
  outbox_.insert(outbox_.end(), bytes.begin(), bytes.end());
  if (outbox_.empty()) return;
  const ssize_t sent = ::send(fd_.get(), outbox_.data(), outbox_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) outbox_.erase(outbox_.begin(), outbox_.begin() + sent);
}

bool Socket::exchange() {
  post({});
  std::byte chunk[64 << 10];
  const ssize_t received = recv(fd_.get(), chunk, sizeof chunk, MSG_DONTWAIT);
  if (received < 0) return would_block();
  inbox_.insert(inbox_.end(), chunk, chunk + received);
  return received > 0;
}

SocketAddress Socket::local_address() const {
  SocketAddress address;
  if (getsockname(fd_.get(), address.get(), &address.length) != 0) fail();
  return address;
}

bool Socket::peer_is_another_user() const {
  if (local_address().family() != AF_UNIX) return false;
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(fd_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) fail();
  return peer.uid != geteuid();
}

Socket Dialler::dial(const SocketAddress& address, Clock::time_point deadline) {
  try {
    return Socket::connect(address, std::min(Clock::now() + kLongestDial, deadline));
  } catch (const std::system_error& error) {
    failed(address.text(), error.code().message());
    return {};
  }
}

bool Dialler::pause(Clock::time_point deadline, std::span<pollfd> calls) {
  poll_until(calls, std::min(Clock::now() + pause_, deadline));
  pause_ = std::min(2 * pause_, kLongestPause);
  return Clock::now() < deadline;
}

std::string Dialler::tried() const {
  std::string text;
  for (const auto& [where, outcome] : outcomes_) text += fmt::format("; tried {} ({})", where, outcome);
  return text;
}

}  // namespace dictcomm::detail
