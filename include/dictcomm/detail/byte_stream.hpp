#pragma once
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include <dictcomm/error.hpp>

namespace dictcomm::detail {

static_assert(std::endian::native == std::endian::little && sizeof(std::size_t) == 8,
              "dictcomm's formats need a 64-bit little-endian host");

using ByteView = std::span<const std::byte>;

inline ByteView bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(ByteView bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }
constexpr std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

inline constexpr std::size_t kLongestCount = 10;

/// Seven bits to a byte, lowest first. Returns the end.
inline std::byte* write_count(std::byte* next, std::uint64_t count) {
  for (; count >= 0x80; count >>= 7) *next++ = static_cast<std::byte>(count | 0x80);
  *next = static_cast<std::byte>(count);
  return next + 1;
}

/// Not cleared. The library's idle buffers give way before this throws std::bad_alloc.
DICTCOMM_API std::unique_ptr<std::byte[]> allocate_bytes(std::size_t size);

/// Appends to a growing buffer that can be used again.
class ByteWriter {
 public:
  /// Appends `size` bytes for the caller to fill before the next append.
  std::byte* extend(std::size_t size) {
    if (size > capacity_ - size_) grow(size);
    size_ += size;
    return data_.get() + (size_ - size);
  }
  void append(ByteView bytes) {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
  }
  template <class T>
  requires std::is_trivially_copyable_v<T>
  void put(const T& value) { std::memcpy(extend(sizeof(T)), &value, sizeof(T)); }
  void put_count(std::uint64_t count) { end_at(write_count(extend(kLongestCount), count)); }
  void put_block(ByteView bytes) {
    put_count(bytes.size());
    append(bytes);
  }
  void put_text(std::string_view text) { put_block(bytes_of(text)); }
  void align(std::size_t unit) {
    const std::size_t gap = round_up(size_, unit) - size_;
    if (gap != 0) std::memset(extend(gap), 0, gap);
  }

  /// Keeps the memory unless it is large.
  void clear() {
    size_ = 0;
    if (capacity_ > kKeptBytes) *this = {};
  }
  void truncate(std::size_t size) { size_ = size; }
  /// Gives back what was not needed of the last extend().
  void end_at(const std::byte* end) { size_ = static_cast<std::size_t>(end - data_.get()); }
  std::size_t size() const { return size_; }
  std::byte* data() { return data_.get(); }
  ByteView view() const { return {data_.get(), size_}; }

 private:
  static constexpr std::size_t kKeptBytes = std::size_t{32} << 20;

  __attribute__((noinline)) void grow(std::size_t more) {
    const std::size_t capacity = std::max({size_ + more, 2 * capacity_, std::size_t{256}});
    std::unique_ptr<std::byte[]> larger = allocate_bytes(capacity);
    if (size_ != 0) std::memcpy(larger.get(), data_.get(), size_);
    data_ = std::move(larger);
    capacity_ = capacity;
  }

  std::unique_ptr<std::byte[]> data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

[[noreturn]] __attribute__((noinline)) inline void throw_corrupt(const char* what) {
  throw Error(Errc::corrupt_data, std::string("corrupt data: ") + what);
}

/// Reads what a ByteWriter wrote. Reading past the end throws `corrupt_data`.
class ByteReader {
 public:
  explicit ByteReader(ByteView bytes) : begin_(bytes.data()), next_(begin_), end_(begin_ + bytes.size()) {}

  ByteView take(std::size_t size) {
    if (size > left()) throw_corrupt("a length reaches past the end");
    next_ += size;
    return {next_ - size, size};
  }
  template <class T>
  requires std::is_trivially_copyable_v<T> T get() {
    T value;
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }
  /// One byte that holds an enumerator up to `last`.
  template <class T>
  T get_enum(T last) {
    const auto number = get<std::uint8_t>();
    if (number > static_cast<int>(last)) throw_corrupt("an unknown type code");
    return static_cast<T>(number);
  }
  std::uint64_t get_count() {
    if (next_ != end_ && *next_ < std::byte{0x80}) [[likely]]
      return static_cast<std::uint64_t>(*next_++);
    std::uint64_t count = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const std::uint64_t part = get<std::uint8_t>();
      if (shift == 63 && part > 1) break;
      count |= (part & 0x7f) << shift;
      if (part < 0x80) return count;
    }
    throw_corrupt("a length of more than 64 bits");
  }
  ByteView get_block() { return take(get_count()); }
  std::string_view get_text() { return text_of(get_block()); }
  void align(std::size_t unit) {
    const auto position = static_cast<std::size_t>(next_ - begin_);
    take(round_up(position, unit) - position);
  }
  std::size_t left() const { return static_cast<std::size_t>(end_ - next_); }
  ByteView rest() const { return {next_, left()}; }

 private:
  const std::byte* begin_;
  const std::byte* next_;
  const std::byte* end_;
};

}  // namespace dictcomm::detail
