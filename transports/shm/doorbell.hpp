// How a rank that sleeps learns of a store to shared memory.
#pragma once
#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <system_error>

#include "base/file_descriptor.hpp"

namespace dictcomm::detail {

/// Wakes a rank that awaits the network too, as nothing sleeps on a futex and a descriptor at once.
class WakeSocket {
 public:
  /// The family, and the six bytes that the kernel picks.
  using Name = std::uint64_t;

  /// Throws std::system_error.
  WakeSocket() : fd_(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
    const sockaddr any{AF_UNIX, {}};
    socklen_t length = sizeof name_;
    if (!fd_ || bind(fd(), &any, sizeof any.sa_family) != 0 ||
        getsockname(fd(), reinterpret_cast<sockaddr*>(&name_), &length) != 0)
      throw std::system_error(errno, std::generic_category(), "a local socket");
  }

  int fd() const { return fd_.get(); }
  Name name() const { return name_; }
  void wake(Name other) const { sendto(fd(), "", 1, 0, reinterpret_cast<const sockaddr*>(&other), sizeof other); }
  /// Takes one wake-up, if there is any.
  void clear() const {
    char ignored = 0;
    recv(fd(), &ignored, 1, 0);
  }

 private:
  FileDescriptor fd_;
  Name name_ = 0;
};

/// Plain stores wake no sleeper, so a rank says here that it sleeps, and whoever changes a mailbox of its rings.
/// In a group, either all ranks have a WakeSocket or none has.
struct alignas(128) Doorbell {
  std::atomic<std::uint32_t> sleeping;
  std::atomic<std::uint32_t> closed;
  std::atomic<WakeSocket::Name> socket;

  /// Needs a full fence between it and the stores that it announces.
  void ring(const WakeSocket* own) {
    if (sleeping.load(std::memory_order_relaxed) == 0 || sleeping.exchange(0) == 0) return;
    if (own != nullptr) return own->wake(socket);
    syscall(SYS_futex, &sleeping, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  /// Runs `block()` unless `has_work()`, which is asked once ringers can see the flag.
  template <class HasWork, class Block>
  void sleep(HasWork has_work, Block block) {
    sleeping.exchange(1);
    if (!has_work()) block();
    sleeping.store(0, std::memory_order_relaxed);
  }

  /// The `block` of a rank with no socket.
  void await_ring(std::chrono::milliseconds limit) {
    const timespec time{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
    syscall(SYS_futex, &sleeping, FUTEX_WAIT, 1, &time, nullptr, 0);
  }
};

}  // namespace dictcomm::detail
