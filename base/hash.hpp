#pragma once
#include <cstdint>

#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail {

/// XXH3, 64 bits.
std::uint64_t hash_bytes(ByteView bytes);

/// Folds `next` into a running hash. For a given `hash`, different `next` never collide.
constexpr std::uint64_t mix_hash(std::uint64_t hash, std::uint64_t next) {
  const std::uint64_t product = (hash ^ next) * 0x9e3779b97f4a7c15U + 1;
  return product ^ product >> 29;
}

}  // namespace dictcomm::detail
