#pragma once
#include <concepts>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <dictcomm/detail/concepts.hpp>
#include <dictcomm/export.hpp>

namespace dictcomm {

/// A dict's key: an integer, or text of any bytes. The integer 1 and the text "1" differ.
class DICTCOMM_API Key {
 public:
  static constexpr std::size_t kInline = 39;  ///< text of up to this many bytes takes no allocation

  /// Throws `invalid_argument` above INT64_MAX.
  template <detail::Integer T>
  Key(T integer) {
    set_integer(detail::checked_int64(integer));
  }
  template <detail::Text T>
  Key(const T& text) {
    set_text(detail::checked_text(text));
  }
  Key(const Key& other) noexcept : rep_(other.rep_) {
    if (rep_.size == kLong) [[unlikely]]
      retain();
  }
  Key& operator=(Key other) noexcept {
    std::swap(rep_, other.rep_);
    return *this;
  }
  ~Key() {
    if (rep_.size == kLong) [[unlikely]]
      release();
  }

  bool is_integer() const { return rep_.size == kInteger; }
  /// These two throw `invalid_argument` for a key of the other kind. The text lives as long as the key.
  std::int64_t integer() const;
  std::string_view text() const { return rep_.size < kLong ? std::string_view(rep_.bytes, rep_.size) : long_text(); }
  std::uint64_t hash() const { return rep_.hash; }

  friend bool operator==(const Key& a, const Key& b) {
    if (same_bytes(a.rep_, b.rep_)) [[likely]]
      return true;
    return a.rep_.hash == b.rep_.hash && a.rep_.size == kLong && b.rep_.size == kLong && a.text() == b.text();
  }

 private:
  static constexpr unsigned char kLong = 254;
  static constexpr unsigned char kInteger = 255;
  struct LongText;
  // Short text lies here with zeros after it, so that copying and comparing need no length and no pointer.
  struct Rep {
    std::uint64_t hash;
    char bytes[kInline];  // or an integer, or a pointer to a shared LongText
    unsigned char size;
  };

  static bool same_bytes(const Rep& a, const Rep& b) {
    using Words = std::uint64_t __attribute__((vector_size(16)));  // memcmp would take a branch for each word
    const auto differing = [&](std::size_t at) {
      Words left;
      Words right;
      std::memcpy(&left, reinterpret_cast<const char*>(&a) + at, sizeof left);
      std::memcpy(&right, reinterpret_cast<const char*>(&b) + at, sizeof right);
      return left ^ right;
    };
    static_assert(sizeof(Rep) == 48);
    const Words bits = differing(0) | differing(16) | differing(32);
    return (bits[0] | bits[1]) == 0;
  }

  void set_integer(std::int64_t integer);
  void set_text(std::string_view text);
  void set_long_text(std::string_view text);
  LongText* shared() const;
  std::string_view long_text() const;
  void retain() const noexcept;
  void release() noexcept;

  Rep rep_{};
};

/// Keys from the top down; an integer key also selects a list's item. Text is never split at a slash.
class Path {
 public:
  template <class T>
  requires std::convertible_to<const T&, Key> Path(const T& key) : keys_{Key(key)} {}
  Path(std::initializer_list<Key> keys) : keys_(keys) {}
  explicit Path(std::span<const Key> keys) : keys_(keys.begin(), keys.end()) {}

  std::span<const Key> keys() const { return keys_; }
  friend bool operator==(const Path&, const Path&) = default;

 private:
  std::vector<Key> keys_;
};

/// Text is quoted and escaped; a path reads "train"/"loss".
DICTCOMM_API std::ostream& operator<<(std::ostream& out, const Key& key);
DICTCOMM_API std::ostream& operator<<(std::ostream& out, const Path& path);

}  // namespace dictcomm
