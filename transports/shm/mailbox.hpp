#pragma once
// The layout of a rank's shared memory: a Doorbell, its EagerSlots, then a Mailbox for each peer.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace dictcomm::detail {

/// Plain stores wake no sleeper, so a rank says here that it sleeps, and whoever changes a mailbox of its rings.
struct alignas(128) Doorbell {
  std::atomic<std::uint32_t> sleeping;
  std::atomic<std::uint32_t> closed;

  /// Needs a full fence between it and the stores that it announces.
  void ring() {
    if (sleeping.load(std::memory_order_relaxed) != 0 && sleeping.exchange(0) != 0) {
      syscall(SYS_futex, &sleeping, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }

  /// Sleeps unless `has_work()`, which is asked once ringers can see the flag.
  template <class HasWork>
  void sleep(std::chrono::milliseconds limit, HasWork has_work) {
    sleeping.exchange(1);
    const timespec time{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
    if (!has_work()) syscall(SYS_futex, &sleeping, FUTEX_WAIT, 1, &time, nullptr, 0);
    sleeping.store(0, std::memory_order_relaxed);
  }
};

/// What one rank holds of its link to one peer: the words that it writes, and half of the buffers that both use.
///
/// A message takes as many buffers as it needs, in turn. The receiver keeps a buffer for its own next message: writing
/// to lines that it has just read is several times cheaper than taking lines from the other core's cache. It gives
/// back only those that it has too many of.
struct Mailbox {
  static constexpr std::size_t kBuffers = 8;
  static constexpr std::size_t kLinkBuffers = 2 * kBuffers;
  static constexpr std::size_t kBufferBytes = std::size_t{72} << 10;  ///< a power of two fits with its headers

  /// Announces a full buffer. An unread slot holds a buffer, so there are never too many.
  struct alignas(64) Slot {
    std::atomic<std::uint64_t> number;  ///< counts from 1, and is written last
    std::uint64_t message_bytes;
    std::uint8_t buffer;
  };

  Slot slots[kLinkBuffers];
  alignas(128) std::atomic<std::uint64_t> given_back;  ///< a count
  std::uint8_t returns[kLinkBuffers];                  ///< a ring of the buffers given back
  alignas(128) std::byte buffers[kBuffers][kBufferBytes];
};

}  // namespace dictcomm::detail
