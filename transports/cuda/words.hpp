#pragma once
// How kernels load, store and sum 16 bytes at a time.
#include "transports/cuda/work.hpp"

namespace dictcomm::detail {

template <class Unit>
DICTCOMM_ELEMENTWISE Words load_units(const std::byte* from, unsigned bytes) {
  Words words{0, 0};
  for (unsigned at = 0; at < bytes; at += sizeof(Unit)) {
    const std::uint64_t unit = std::uint64_t{*reinterpret_cast<const Unit*>(from + at)} << at % 8 * 8;
    words = {at < 8 ? words.low | unit : words.low, at < 8 ? 0 : words.high | unit};
  }
  return words;
}

template <class Unit>
DICTCOMM_ELEMENTWISE void store_units(std::byte* to, Words words, unsigned bytes) {
  for (unsigned at = 0; at < bytes; at += sizeof(Unit))
    *reinterpret_cast<Unit*>(to + at) = static_cast<Unit>((at < 8 ? words.low : words.high) >> at % 8 * 8);
}

/// The bits that are set in the address or the length of an access, below those of a whole one.
DICTCOMM_ELEMENTWISE unsigned misfit(const std::byte* data, unsigned bytes) {
  return (static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(data)) | bytes) % sizeof(Words);
}

/// Of 1 to 16 bytes, and zeros after them. It is one vector load if they are all, and aligned.
DICTCOMM_ELEMENTWISE Words load_words(const std::byte* from, unsigned bytes) {
  if (misfit(from, bytes) == 0) return *reinterpret_cast<const Words*>(from);
  return misfit(from, bytes) % 4 == 0 ? load_units<std::uint32_t>(from, bytes) : load_units<std::uint8_t>(from, bytes);
}

DICTCOMM_ELEMENTWISE void store_words(std::byte* to, Words words, unsigned bytes) {
  if (misfit(to, bytes) == 0) {
    *reinterpret_cast<Words*>(to) = words;
  } else {
    misfit(to, bytes) % 4 == 0 ? store_units<std::uint32_t>(to, words, bytes)
                               : store_units<std::uint8_t>(to, words, bytes);
  }
}

/// Their share of a checksum, which is a wrapping sum. Each word is mixed with its position, by a bijection, so any
/// change to one word shows, and zeros, repeats and reorderings are as unlikely to pass as noise is.
DICTCOMM_ELEMENTWISE std::uint64_t checksum_share(Words words, std::uint64_t position) {
  const auto mix = [](std::uint64_t word, std::uint64_t place) {
    word += (place + 1) * 0x9e3779b97f4a7c15U;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93U;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93U;
    return word ^ word >> 32;
  };
  return mix(words.low, 2 * position) + mix(words.high, 2 * position + 1);
}

}  // namespace dictcomm::detail
