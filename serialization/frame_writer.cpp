#include <fmt/format.h>

#include "base/copy.hpp"
#include "base/hash.hpp"
#include "serialization/dict_storage.hpp"
#include "serialization/frame.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kLookAhead = 8;
constexpr std::size_t kPrefetchedBytes = 1024;
constexpr std::size_t kCachedBytes = std::size_t{256} << 10;

/// Runs ahead of the walk through a large dict, and asks for the memory behind its values: first for an inner dict's
/// entries, and then, when those have arrived, for what they point to.
class Scout {
 public:
  explicit Scout(const Dict& dict) {
    if (dict.size() < kSmallestScouted) return;
    near_ = std::next(dict.begin(), kLookAhead / 2);
    far_ = std::next(dict.begin(), kLookAhead);
  }

  void advance() {
    if (far_ == Iterator()) return;
    prefetch((far_++)->value);
    const Value& value = (near_++)->value;
    if (value.kind() != Value::Kind::dict || value.as<Dict>().size() >= kSmallestScouted) return;
    for (const Dict::Entry& entry : value.as<Dict>()) prefetch(entry.value);
  }

 private:
  using Iterator = Dict::Iterator<const Dict::Entry>;
  static constexpr std::size_t kSmallestScouted = 64;

  static void prefetch(const Value& value) {
    const auto lines = [](const void* start, std::size_t bytes) {
      for (std::size_t at = 0; start != nullptr && at < bytes; at += kAlignment)
        __builtin_prefetch(static_cast<const char*>(start) + at);
      asm volatile("");  // or g++ drops the calls of a function that only prefetches
    };
    if (value.kind() == Value::Kind::tensor) lines(&TensorAccess::state(value.as<Tensor>()), sizeof(TensorState) + 32);
    if (value.kind() == Value::Kind::dict)
      lines(DictStorage::of(value.as<Dict>()), sizeof(DictStorage) + 4 * sizeof(DictNode));
  }

  Iterator near_;
  Iterator far_;
};

[[noreturn]] void throw_uncountable() {
  throw Error(Errc::limit_exceeded, "the dict's tensors hold more than 2^62 bytes");
}

// A view with stride 0 can claim any size, so totals stop short of wrapping around.
void add_bytes(std::size_t& total, std::size_t more) {
  total += round_up(more, kAlignment);
  if (total > SIZE_MAX / 4) throw_uncountable();
}

/// Whether a value has the keys or the tag of its model, which may be null.
bool is_repeat(const Value& value, const Value* model) {
  if (model == nullptr || model->kind() != value.kind()) return false;
  if (value.kind() == Value::Kind::tagged) return value.tag() == model->tag() && is_repeatable(value.tag());
  return std::ranges::equal(value.as<Dict>(), model->as<Dict>(), [](const Dict::Entry& a, const Dict::Entry& b) {
    return a.key == b.key && is_repeatable(a.key);
  });
}

}  // namespace

void throw_too_deep(std::uint64_t max_depth) {
  throw Error(Errc::limit_exceeded, fmt::format("values are nested deeper than max_depth, which is {}", max_depth));
}

void throw_too_many(std::uint64_t max_entries) {
  throw Error(Errc::limit_exceeded, fmt::format("there are more values than max_entries, which is {}", max_entries));
}

void throw_too_large(std::uint64_t max_bytes) {
  throw Error(Errc::limit_exceeded, fmt::format("there are more bytes than max_bytes, which is {}", max_bytes));
}

void FrameWriter::plan(const Dict& dict, const WriteOptions& options) {
  options_ = options;
  structure_.clear();
  in_frame_.clear();
  detached_.clear();
  data_bytes_ = detached_bytes_ = entries_ = 0;
  add(dict, nullptr, 1);
}

void FrameWriter::count_entries(std::size_t count) {
  entries_ += count;
  if (entries_ > options_.max_entries) throw_too_many(options_.max_entries);
}

/// With a model, whose keys are the same, only the values are written.
void FrameWriter::add(const Dict& dict, const Dict* model, std::uint64_t depth) {
  count_entries(dict.size());
  if (model == nullptr) structure_.put_count(dict.size());
  Scout scout(dict);
  auto counterpart = model != nullptr ? model->begin() : dict.end();
  const Value* previous = nullptr;
  for (const auto& [key, value] : dict) {
    scout.advance();
    if (model == nullptr) put_key(structure_, key);
    add(value, model != nullptr ? &(counterpart++)->value : std::exchange(previous, &value), depth);
  }
}

inline void FrameWriter::add(const Value& value, const Value* model, std::uint64_t depth) {
  value.kind() == Value::Kind::tensor ? add(value.as<Tensor>()) : add_other(value, model, depth);
}

void FrameWriter::add_other(const Value& value, const Value* model, std::uint64_t depth) {
  using Kind = Value::Kind;
  if (value.kind() >= Kind::list && depth >= options_.max_depth) throw_too_deep(options_.max_depth);
  if (value.kind() >= Kind::dict && options_.repeats && is_repeat(value, model)) {
    structure_.put(static_cast<std::uint8_t>(value.kind() == Kind::dict ? kRepeatedKeys : kRepeatedTag));
    return value.kind() == Kind::dict ? add(value.as<Dict>(), &model->as<Dict>(), depth + 1)
                                      : add(value.untagged(), &model->untagged(), depth + 1);
  }
  structure_.put(static_cast<std::uint8_t>(value.kind()));
  switch (value.kind()) {
    case Kind::null:
    case Kind::tensor:
      return;
    case Kind::boolean:
      return structure_.put(static_cast<std::uint8_t>(ValueAccess::bits(value)));
    case Kind::integer:
    case Kind::real:
      return structure_.put(ValueAccess::bits(value));
    case Kind::string:
    case Kind::bytes:
      if (structure_.size() + ValueAccess::bytes(value).size() > options_.max_bytes)
        throw_too_large(options_.max_bytes);
      return structure_.put_block(ValueAccess::bytes(value));

    case Kind::list:
      count_entries(value.as<List>().size());
      structure_.put_count(value.as<List>().size());
      model = first_item(model);
      for (const Value& item : value.as<List>()) add(item, std::exchange(model, &item), depth + 1);
      return;
    case Kind::dict:
      return add(value.as<Dict>(), nullptr, depth + 1);
    case Kind::tagged:
      structure_.put_text(value.tag());
      return add(value.untagged(), nullptr, depth + 1);
  }
}

inline void FrameWriter::add(const Tensor& tensor) {
  const TensorState& state = TensorAccess::state(tensor);
  const std::size_t bytes = tensor.byte_size();
  const bool is_plain = state.device.is_host() && state.strides.empty();
  Storage storage = Storage::in_frame;
  if (is_plain ? bytes >= options_.detach_bytes : !state.device.is_host() && options_.detach_bytes != SIZE_MAX) {
    storage = is_plain ? Storage::detached_host : Storage::detached_device;
    detached_.push_back(&tensor);
    add_bytes(detached_bytes_, bytes);
  } else {
    in_frame_.push_back({is_plain ? data_of(tensor) : nullptr, bytes, &tensor});
    add_bytes(data_bytes_, bytes);
  }
  const std::span<const std::int64_t> shape = state.shape;
  const std::uint8_t head[] = {static_cast<std::uint8_t>(Value::Kind::tensor), static_cast<std::uint8_t>(state.dtype),
                               static_cast<std::uint8_t>(storage), static_cast<std::uint8_t>(shape.size())};
  static_assert(kMaxDimensions < 0x80, "their count takes one byte");
  std::byte* next = structure_.extend(sizeof head + shape.size() * kLongestCount);
  std::memcpy(std::exchange(next, next + sizeof head), head, sizeof head);
  for (const std::int64_t extent : shape) next = write_count(next, static_cast<std::uint64_t>(extent));
  structure_.end_at(next);
}

std::size_t FrameWriter::data_start() const {
  const std::size_t end = sizeof(FrameHeader) + structure_.size();
  return in_frame_.empty() ? end : round_up(end, kAlignment);
}

void FrameWriter::write(std::byte* frame) const {
  FrameHeader header{kFrameMagic, kFrameVersion, 0, structure_.size(), data_bytes_, entries_, in_frame_.size()};
  std::byte* next = frame + data_start();
  // Padding is zero, so that equal dicts give equal frames and no stale memory leaves the process.
  if (!in_frame_.empty()) std::memset(next - kAlignment, 0, kAlignment);
  std::memcpy(frame, &header, sizeof header);
  std::memcpy(frame + sizeof header, structure_.view().data(), structure_.size());
  const std::span<const Source> sources = in_frame_;
  const bool is_cached = data_bytes_ < kCachedBytes;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    // Many small tensors lie scattered, and each would be a cache miss or two.
    if (!is_cached && i + kLookAhead < sources.size() && sources[i + kLookAhead].data != nullptr) {
      const auto [data, bytes, tensor] = sources[i + kLookAhead];
      for (std::size_t at = 0; at < std::min(bytes, kPrefetchedBytes); at += kAlignment) __builtin_prefetch(data + at);
    }
    const auto [data, bytes, tensor] = sources[i];
    if (bytes == 0) continue;
    const std::size_t padded = round_up(bytes, kAlignment);
    std::memset(next + padded - kAlignment, 0, kAlignment);
    if (data != nullptr) {
      copy_bytes(next, data, bytes);
    } else {
      tensor->device().is_host() ? pack(*tensor, next) : pack(readable(*tensor), next);
    }
    next += padded;
  }
  if (!options_.has_checksum) return;
  header.checksum = hash_bytes({frame + offsetof(FrameHeader, structure_bytes), next});
  std::memcpy(frame, &header, sizeof header);
}

Bytes encode_frame(const Dict& dict, std::uint32_t version) {
  FrameWriter writer;
  writer.plan(dict, {});
  Bytes frame(writer.size());
  writer.write(frame.data());
  std::memcpy(frame.data() + offsetof(FrameHeader, version), &version, sizeof version);
  return frame;
}

}  // namespace dictcomm::detail
