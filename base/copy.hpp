#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace dictcomm::detail {

/// A memcpy without its trap: glibc hands large copies to `rep movsb`, which on AMD's processors is twenty times slower
/// if the destination is just ahead of the source within a page.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  constexpr std::size_t kPiece = 2048;  // below glibc's threshold
  if (size > kPiece &&
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from) - 1) % 4096 < 63) {
    for (; size > kPiece; to += kPiece, from += kPiece, size -= kPiece) std::memmove(to, from, kPiece);  // not inlined
  }
  std::memcpy(to, from, size);
}

/// From this size on, a result would push itself out of the caches before anybody reads it.
inline constexpr std::size_t kUncachedBytes = std::size_t{16} << 20;

/// Copies one part of `total` bytes. If those are too many for the caches, it writes straight to memory, and so
/// saves reading what it is about to overwrite.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size, [[maybe_unused]] std::size_t total) {
#ifdef __x86_64__
  constexpr std::size_t kLine = 64;
  if (total >= kUncachedBytes && size >= 2 * kLine) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    std::memcpy(to, from, head);
    for (to += head, from += head, size -= head; size >= kLine; to += kLine, from += kLine, size -= kLine) {
      for (int i = 0; i < 4; ++i) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
      }
    }
    _mm_sfence();
  }
#endif
  copy_bytes(to, from, size);
}

}  // namespace dictcomm::detail
