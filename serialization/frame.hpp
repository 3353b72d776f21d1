#pragma once
// A frame is a header, the dict's structure, and then its tensors' data. docs/format.md has the layout.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/value.hpp>

#include "base/buffer_pool.hpp"

namespace dictcomm::detail {

inline constexpr std::uint32_t kFrameMagic = 0x46544344;  // "DCTF"
inline constexpr std::uint32_t kFrameVersion = 1;
inline constexpr std::uint32_t kPackedFrameVersion = 2;  // of a stored frame whose dict is packed
inline constexpr std::uint64_t kDefaultMaxDepth = 128;

struct FrameHeader {
  std::uint32_t magic;
  std::uint32_t version;
  std::uint64_t checksum;  // of every later byte of the frame
  std::uint64_t structure_bytes;
  std::uint64_t data_bytes;
  std::uint64_t entries;  // of all dicts and lists
  std::uint64_t tensors;  // those whose data is in the frame
};

/// Where a tensor's data is. Only frames between ranks leave it out, for the caller to move from where it lies.
enum class Storage : std::uint8_t { in_frame, detached_host, detached_device };

/// Two kinds beyond Value's, which only frames between ranks have. Each takes the keys or the tag of the value's
/// model, so that a structure which repeats is described once. docs/format.md says which value that is.
inline constexpr auto kRepeatedKeys = static_cast<Value::Kind>(10);
inline constexpr auto kRepeatedTag = static_cast<Value::Kind>(11);

/// Longer text is always spelt out, so that a frame stays a measure of what it takes to hold its dict.
inline bool is_repeatable(std::string_view text) { return text.size() <= 128; }
inline bool is_repeatable(const Key& key) { return key.is_integer() || is_repeatable(key.text()); }

/// The model of a list's first item, given that of the list. Either may be null.
inline const Value* first_item(const Value* model) {
  const bool has_items = model != nullptr && model->kind() == Value::Kind::list && !model->as<List>().empty();
  return has_items ? model->as<List>().data() : nullptr;
}

/// These throw `limit_exceeded`.
[[noreturn]] void throw_too_deep(std::uint64_t max_depth);
[[noreturn]] void throw_too_many(std::uint64_t max_entries);
[[noreturn]] void throw_too_large(std::uint64_t max_bytes);

inline void put_key(ByteWriter& writer, const Key& key) {
  if (key.is_integer()) {
    const std::int64_t integer = key.integer();
    std::memcpy(write_count(writer.extend(1 + sizeof integer), 0), &integer, sizeof integer);
    return;
  }
  const std::string_view text = key.text();
  std::byte* const next =
      write_count(writer.extend(kLongestCount + std::max(text.size(), Key::kInline)), text.size() + 1);
  // A fixed size needs no call, and a short key has that much room behind its text.
  text.size() <= Key::kInline ? std::memcpy(next, text.data(), Key::kInline)
                              : std::memcpy(next, text.data(), text.size());
  writer.end_at(next + text.size());
}

inline Key get_key(ByteReader& reader) {
  const std::uint64_t code = reader.get_count();
  return code == 0 ? Key(reader.get<std::int64_t>()) : Key(text_of(reader.take(code - 1)));
}

struct WriteOptions {
  std::uint64_t max_depth = kDefaultMaxDepth;
  /// Contiguous host tensors of this size are detached, and so are all device tensors. Nothing is, by default.
  std::size_t detach_bytes = SIZE_MAX;
  /// Planning copies the structure, with its strings and bytes. It stops before that alone would pass these.
  std::uint64_t max_entries = UINT64_MAX;
  std::uint64_t max_bytes = UINT64_MAX;
  bool has_checksum = true;  ///< false only for a frame that is to be read as Origin::this_host
  bool repeats = false;      ///< whether it may have kRepeatedKeys and kRepeatedTag
};

/// Writes frames in two steps, so that the caller can learn the size and then choose the memory.
class FrameWriter {
 public:
  /// The dict must stay as it is until write(). Throws `limit_exceeded`.
  void plan(const Dict& dict, const WriteOptions& options);
  std::size_t size() const { return data_start() + data_bytes_; }
  std::uint64_t entries() const { return entries_; }
  std::span<const Tensor* const> detached() const { return detached_; }
  std::size_t detached_bytes() const { return detached_bytes_; }
  /// Fills size() bytes.
  void write(std::byte* frame) const;

 private:
  struct Source {
    const std::byte* data;  // null unless it is contiguous and on the host
    std::size_t bytes;
    const Tensor* tensor;
  };

  std::size_t data_start() const;
  void count_entries(std::size_t count);
  void add(const Dict& dict, const Dict* model, std::uint64_t depth);
  void add(const Value& value, const Value* model, std::uint64_t depth);
  void add(const Tensor& tensor);
  void add_other(const Value& value, const Value* model, std::uint64_t depth);

  WriteOptions options_;
  ByteWriter structure_;
  std::vector<Source> in_frame_;
  std::vector<const Tensor*> detached_;
  std::size_t data_bytes_ = 0;
  std::size_t detached_bytes_ = 0;
  std::uint64_t entries_ = 0;
};

/// Who wrote a frame. A rank gives no key twice in a dict, so none needs to be looked up, and a frame that has only
/// been copied within this host's memory needs no checksum. One of unknown origin must be of the stored format.
enum class Origin { unknown, peer, this_host };

struct ReadOptions {
  std::uint64_t max_depth = kDefaultMaxDepth;
  /// The frame's memory, if tensors may be views into it. Otherwise their data is copied.
  Buffer owner{};
  Origin origin = Origin::unknown;
  /// Makes each detached tensor, in order. Without it, a frame that has one is corrupt.
  std::function<Tensor(DType, const Shape&, Storage)> make_detached{};
};

/// Checks every length before it allocates. Throws `corrupt_data`.
Dict read_frame(ByteView frame, const ReadOptions& options);

/// A frame that holds everything.
Bytes encode_frame(const Dict& dict, std::uint32_t version = kFrameVersion);

}  // namespace dictcomm::detail
