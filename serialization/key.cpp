#include <atomic>
#include <string>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <dictcomm/key.hpp>

#include "base/hash.hpp"
#include "serialization/describe.hpp"

namespace dictcomm {

struct Key::LongText {
  std::atomic<std::size_t> owners;
  const std::string text;
};

void Key::set_integer(std::int64_t integer) {
  std::memcpy(rep_.bytes, &integer, sizeof integer);
  rep_.size = kInteger;
  rep_.hash = detail::mix_hash(kInteger, detail::mix_hash(0, static_cast<std::uint64_t>(integer)));
}

__attribute__((flatten)) void Key::set_text(std::string_view text) {
  const std::size_t size = text.size();
  if (size > sizeof rep_.bytes) return set_long_text(text);
  rep_.hash = XXH3_64bits(text.data(), size);
  rep_.size = static_cast<unsigned char>(size);
  // Pieces of a fixed size, which may overlap, need no call.
  const auto copy = [&](std::size_t at, std::size_t piece) { std::memcpy(rep_.bytes + at, text.data() + at, piece); };
  if (size >= 16) {
    copy(0, 16);
    if (size > 32) copy(16, 16);
    copy(size - 16, 16);
  } else if (size >= 8) {
    copy(0, 8);
    copy(size - 8, 8);
  } else if (size >= 4) {
    copy(0, 4);
    copy(size - 4, 4);
  } else {
    for (std::size_t at = 0; at < size; ++at) copy(at, 1);
  }
}

__attribute__((noinline)) void Key::set_long_text(std::string_view text) {
  rep_.hash = detail::hash_bytes(detail::bytes_of(text));
  const void* pointer = new LongText{1, std::string(text)};
  std::memcpy(rep_.bytes, static_cast<const void*>(&pointer), sizeof pointer);
  rep_.size = kLong;
}

Key::LongText* Key::shared() const {
  void* pointer = nullptr;
  std::memcpy(static_cast<void*>(&pointer), rep_.bytes, sizeof pointer);
  return static_cast<LongText*>(pointer);
}

void Key::retain() const noexcept { shared()->owners.fetch_add(1, std::memory_order_relaxed); }

void Key::release() noexcept {
  if (shared()->owners.fetch_sub(1, std::memory_order_acq_rel) == 1) delete shared();
}

std::int64_t Key::integer() const {
  if (!is_integer()) throw Error(Errc::invalid_argument, "the key " + detail::quote(text()) + " is not an integer");
  std::int64_t integer = 0;
  std::memcpy(&integer, rep_.bytes, sizeof integer);
  return integer;
}

std::string_view Key::long_text() const {
  if (is_integer()) throw Error(Errc::invalid_argument, "the key " + std::to_string(integer()) + " is not text");
  return shared()->text;
}

}  // namespace dictcomm
