// The form in which a language binding sends its objects: one stream of steps, and the tensors beside it. Unlike a
// tree of Values it can share and hold cycles, and a small object costs it no allocation. docs/format.md has the
// layout.
#pragma once
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <dictcomm/value.hpp>

namespace dictcomm::detail::packed {

/// Anything but a dict travels as a dict with this one key. So does a dict that has this key, and a packed value.
inline constexpr std::string_view kWholeKey = "<value>";
/// On a list of the stream, which is a u8 tensor on the host, and then the tensors.
inline constexpr std::string_view kTag = "packed";

// The tags that some steps get in a tree of Values.
inline constexpr std::string_view kTupleTag = "tuple";
inline constexpr std::string_view kPairsTag = "dict.pairs";
inline constexpr std::string_view kPickledTag = "pickle.item";

/// Stored frames hold these numbers.
enum class Step : std::uint8_t {
  null,
  no,
  yes,
  integer,
  real,
  text,
  bytes,
  list,
  tuple,
  record,  ///< a dict whose keys are a group of names
  pairs,   ///< any other dict
  tensor,
  tagged,
  pickled,
  alias,     ///< the object whose step lies at some offset
  integers,  ///< all the items of a list or a tuple, as a column
  reals
};
inline constexpr std::uint8_t kStepBits = 0x3f;
/// On the step of an object that has an alias.
inline constexpr std::uint8_t kShared = 0x80;
/// On that of one which is immutable and contains itself. An alias to the inner copy follows, and takes its place.
inline constexpr std::uint8_t kReplaced = 0x40;

/// The start of a stream. The limits of a call apply to the first two.
struct Header {
  std::uint64_t entries;
  std::uint64_t depth;
  std::uint64_t names_offset;
};

constexpr std::uint64_t zigzag(std::int64_t integer) {
  return static_cast<std::uint64_t>(integer) << 1 ^ static_cast<std::uint64_t>(integer >> 63);
}
constexpr std::int64_t unzigzag(std::uint64_t code) { return static_cast<std::int64_t>(code >> 1 ^ (0 - (code & 1))); }

/// A column of integers, all 1, 2, 4 or 8 bytes wide.
class Integers {
 public:
  Integers(ByteReader& reader, std::uint64_t count) : width_(reader.get<std::uint8_t>()) {
    if (!std::has_single_bit(width_) || width_ > 8) throw_corrupt("a column has an impossible width");
    data_ = reader.take(count * width_).data();
  }
  std::int64_t operator[](std::size_t i) const {
    return width_ == 4   ? at<std::int32_t>(i)
           : width_ == 2 ? at<std::int16_t>(i)
           : width_ == 1 ? at<std::int8_t>(i)
                         : at<std::int64_t>(i);
  }

 private:
  template <class T>
  std::int64_t at(std::size_t i) const {
    T integer;
    std::memcpy(&integer, data_ + i * sizeof integer, sizeof integer);
    return integer;  // NOLINT(bugprone-signed-char-misuse)
  }

  std::size_t width_;
  const std::byte* data_;
};

/// The parts of a packed value, which must outlive this. All of it throws `corrupt_data`.
class DICTCOMM_API Source {
 public:
  /// Of what kTag wraps.
  explicit Source(const Value& value);

  /// At the first step, or at an alias's.
  ByteReader steps(std::uint64_t offset = sizeof(Header)) const {
    if (offset < sizeof(Header) || offset > steps_.size()) throw_corrupt("an alias points outside its stream");
    return ByteReader(steps_.subspan(offset));
  }
  std::uint64_t offset_of(const ByteReader& reader) const { return steps_.size() - reader.left(); }
  /// Of a container, each of whose items takes a byte at least.
  static std::uint64_t read_length(ByteReader& reader) {
    const std::uint64_t length = reader.get_count();
    if (length > reader.left()) throw_corrupt("a container claims more items than its stream holds");
    return length;
  }

  std::size_t groups() const { return starts_.size() - 1; }
  std::span<const std::string_view> names(std::uint64_t group) const {
    if (group >= groups()) throw_corrupt("a step refers to names that are not there");
    return std::span(names_).subspan(starts_[group], starts_[group + 1] - starts_[group]);
  }
  std::string_view tag(std::uint64_t group) const;
  const Tensor& tensor(std::uint64_t index) const;
  /// One pickle of a list of all the objects that `pickled` steps stand for.
  ByteView pickle() const { return pickle_; }

 private:
  std::span<const Value> tensors_;
  ByteView steps_;
  ByteView pickle_;
  std::vector<std::string_view> names_;
  std::vector<std::size_t> starts_{0};
};

/// As the functions of <dictcomm/codec.hpp>, for a dict that is packed. The second leaves it so.
DICTCOMM_API Bytes encode(const Dict& dict);
DICTCOMM_API Dict decode(std::span<const std::byte> frame);

}  // namespace dictcomm::detail::packed
