#pragma once
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail {

inline constexpr std::size_t kCacheLine = 64;

/// Where a rank writes a short message that is for all its peers, who read it in place.
///
/// Two slots suffice, and nobody says that it has read one: a rank writes message n + 2 only after it has seen every
/// peer's message n + 1, which a peer writes only after it is done with n.
class EagerSlots {
 public:
  static constexpr std::size_t kCapacity = 4080;

  /// Of an eager message beyond kCapacity, only the size is written.
  void write(std::uint64_t number, ByteView message) {
    Slot& slot = slots_[number % 2];
    if (message.size() <= kFirstLineBytes) {
      std::memcpy(slot.data, message.data(), message.size());
    } else if (message.size() <= kCapacity) {
      // Readers keep taking back the line that they poll, so that one is written last, and in one go.
      std::memcpy(slot.data + kFirstLineBytes, message.data() + kFirstLineBytes, message.size() - kFirstLineBytes);
      std::memcpy(slot.data, message.data(), kFirstLineBytes);
    }
    slot.size = message.size();
    slot.number.store(number, std::memory_order_release);
  }

  bool has(std::uint64_t number) const { return slots_[number % 2].number.load(std::memory_order_acquire) == number; }

  /// An eager message that is there; empty if it did not fit.
  ByteView read(std::uint64_t number) const {
    const Slot& slot = slots_[number % 2];
    const std::size_t size = slot.size;
    for (std::size_t line = 1, lines = lines_of(size); line < lines; ++line) __builtin_prefetch(line_at(number, line));
    return {slot.data, size <= kCapacity ? size : 0};
  }

  /// Takes a coming message's lines from their last readers.
  void prepare(std::uint64_t number, std::size_t size) const {
    for (std::size_t line = 0, lines = lines_of(size); line < lines; ++line) {
#ifdef __x86_64__
      asm volatile("prefetchw %0" : : "m"(*line_at(number, line)));  // the builtin needs a compiler flag
#else
      __builtin_prefetch(line_at(number, line), 1);
#endif
    }
  }

 private:
  static constexpr std::size_t kFirstLineBytes = 48;

  struct alignas(2 * kCacheLine) Slot {
    std::atomic<std::uint64_t> number;  // counts from 1, and is written last
    std::uint64_t size;
    std::byte data[kCapacity];
  };

  static std::size_t lines_of(std::size_t size) {
    return size <= kCapacity ? (offsetof(Slot, data) + size + kCacheLine - 1) / kCacheLine : 1;
  }
  const std::byte* line_at(std::uint64_t number, std::size_t line) const {
    return reinterpret_cast<const std::byte*>(&slots_[number % 2]) + line * kCacheLine;
  }

  Slot slots_[2];
};

}  // namespace dictcomm::detail
