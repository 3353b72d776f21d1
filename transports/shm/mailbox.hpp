#pragma once
// The layout of a rank's shared memory: a Doorbell, its EagerSlots, then a Mailbox for each peer.
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace dictcomm::detail {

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
