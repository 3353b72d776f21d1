#include <fmt/format.h>

#include <dictcomm/codec.hpp>

#include "base/copy.hpp"
#include "base/hash.hpp"
#include "serialization/dict_storage.hpp"
#include "serialization/frame.hpp"
#include "serialization/packed.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm {
namespace detail {
namespace {

constexpr std::uint64_t kEntriesWorthAnArena = 512;
// A packed frame's aliases become copies, which may take this many times its size, or this much in any case.
constexpr std::uint64_t kMostGrowth = 256;
constexpr std::uint64_t kAlwaysExpanded = std::uint64_t{256} << 20;

bool is_packed(ByteView frame) { return ByteReader(frame).get<FrameHeader>().version == kPackedFrameVersion; }

FrameHeader checked_header(ByteView frame, Origin origin) {
  if (frame.size() < sizeof(FrameHeader)) throw_corrupt("the frame is shorter than its header");
  const auto header = ByteReader(frame).get<FrameHeader>();
  if (header.magic != kFrameMagic) throw_corrupt("these bytes are not a dictcomm frame");
  if (header.version != kFrameVersion && header.version != kPackedFrameVersion) {
    throw_corrupt(fmt::format("the frame has format version {}, and this library reads up to {}", header.version,
                              kPackedFrameVersion)
                      .c_str());
  }
  const std::size_t end = sizeof header + header.structure_bytes;
  if (header.structure_bytes > frame.size() || header.data_bytes > frame.size() ||
      (header.tensors == 0 ? end : round_up(end, kAlignment)) + header.data_bytes != frame.size()) {
    throw_corrupt("the frame's length is not the one in its header");
  }
  if (origin != Origin::this_host &&
      hash_bytes(frame.subspan(offsetof(FrameHeader, structure_bytes))) != header.checksum) {
    throw_corrupt("the frame's checksum does not match");
  }
  if (header.entries > header.structure_bytes || header.tensors > header.structure_bytes / 4) {
    throw_corrupt("the frame claims more values than it has room for");
  }
  return header;
}

class FrameReader {
 public:
  FrameReader(ByteView frame, const ReadOptions& options)
      : options_(options),
        left_(checked_header(frame, options.origin)),
        structure_(frame.subspan(sizeof left_, left_.structure_bytes)) {
    if (left_.tensors == 0) return;
    const ByteView data = frame.last(left_.data_bytes);
    // One allocation holds all the tensors' states, and their data unless that stays in the frame.
    const std::size_t copied = options.owner ? 0 : data.size();
    owner_ = allocate_buffer(round_up(copied, kAlignment) + left_.tensors * sizeof(TensorState));
    next_state_ = reinterpret_cast<TensorState*>(owner_.get() + round_up(copied, kAlignment));
    if (options.owner) {
      next_data_ = const_cast<std::byte*>(data.data());
      owner_ = Buffer(std::make_shared<std::pair<Buffer, Buffer>>(owner_, options.owner), nullptr);
    } else {
      next_data_ = owner_.get();
      copy_bytes(next_data_, data.data(), copied);
    }
  }

  Dict read() {
    Dict dict = read_dict(nullptr, 1);
    if (structure_.left() != 0 || left_.entries != 0 || left_.tensors != 0 || left_.data_bytes != 0) {
      throw_corrupt("the frame holds more than its structure accounts for");
    }
    return dict;
  }

 private:
  static void spend(std::uint64_t& budget, std::uint64_t amount) {
    if (amount > budget) throw_corrupt("the frame's structure claims more than the frame holds");
    budget -= amount;
  }

  std::uint64_t read_size() {
    const std::uint64_t size = structure_.get_count();
    spend(left_.entries, size);
    return size;
  }

  template <class Text>
  static Text repeated(const Text& text) {
    if (!is_repeatable(text)) throw_corrupt("a long key or tag is repeated");
    return text;
  }

  /// With a model, the keys are that one's.
  Dict read_dict(const Dict* model, std::uint64_t depth) {
    Dict dict;
    const std::uint64_t size = model != nullptr ? model->size() : structure_.get_count();
    spend(left_.entries, size);
    if (size == 0) return dict;
    {
      DictStorage::Filler filler(dict, size, depth > 1 && is_large_ ? &arena_ : nullptr);
      if (model != nullptr) {
        for (const Dict::Entry& entry : *model)
          read_value(filler.append([&entry] { return repeated(entry.key); }), &entry.value, depth);
        return dict;
      }
      const Value* previous = nullptr;
      for (std::uint64_t i = 0; i < size; ++i) {
        Value& value = filler.append([this] { return get_key(structure_); });
        read_value(value, std::exchange(previous, &value), depth);
      }
    }
    const auto is_second = [&dict](const Dict::Entry& entry) { return dict.find(entry.key) != &entry.value; };
    if (options_.origin == Origin::unknown && std::ranges::any_of(dict, is_second))
      throw_corrupt("a dict has one key twice");
    return dict;
  }

  /// `value` is null, so it is built in place. Its model may be null.
  __attribute__((always_inline)) void read_value(Value& value, const Value* model, std::uint64_t depth) {
    Value::Kind kind = structure_.get_enum(last_kind_);
    if (kind == Value::Kind::tensor) return read_tensor(value);
    if (kind > Value::Kind::tagged) {
      kind = kind == kRepeatedKeys ? Value::Kind::dict : Value::Kind::tagged;
      if (model == nullptr || model->kind() != kind) throw_corrupt("a value repeats one of another kind");
    } else if (kind != Value::Kind::list) {
      model = nullptr;
    }
    read_other(kind, value, model, depth);
  }

  /// A dict or a tagged value has a model only if it repeats that.
  void read_other(Value::Kind kind, Value& value, const Value* model, std::uint64_t depth) {
    using Kind = Value::Kind;
    const auto set = [&value](auto&& content) { new (&value) Value(std::forward<decltype(content)>(content)); };

    if (kind >= Kind::list && depth >= options_.max_depth) throw_corrupt("values are nested too deeply");
    switch (kind) {
      case Kind::null:
      case Kind::tensor:
        return;
      case Kind::boolean:
        return set(structure_.get_enum(true));
      case Kind::integer:
        return set(structure_.get<std::int64_t>());
      case Kind::real:
        return set(structure_.get<double>());
      case Kind::string:
        return set(structure_.get_text());
      case Kind::bytes: {
        const ByteView bytes = structure_.get_block();
        return set(Bytes(bytes.begin(), bytes.end()));
      }

      case Kind::list:
        set(List(read_size()));
        model = first_item(model);
        for (Value& item : value.as<List>()) read_value(item, std::exchange(model, &item), depth + 1);
        return;
      case Kind::dict:
        return set(read_dict(model != nullptr ? &model->as<Dict>() : nullptr, depth + 1));
      case Kind::tagged: {
        const std::string_view name = model != nullptr ? repeated(model->tag()) : structure_.get_text();
        Value inner;
        read_value(inner, model != nullptr ? &model->untagged() : nullptr, depth + 1);
        return set(Value::tagged(name, std::move(inner)));
      }
    }
  }

  __attribute__((always_inline)) void read_tensor(Value& value) {
    ByteReader reader = structure_;  // a copy stays in registers
    const DType dtype = reader.get_enum(static_cast<DType>(kDTypeCount - 1));
    const Storage storage = reader.get_enum(last_storage_);
    const std::uint64_t dimensions = reader.get_count();
    if (dimensions > kMaxDimensions) throw_corrupt("a tensor has too many dimensions");
    for (std::size_t d = 0; d < dimensions; ++d) extents_[d] = static_cast<std::int64_t>(reader.get_count());
    structure_ = reader;
    const std::span<const std::int64_t> shape(extents_, dimensions);
    const auto count = element_count(shape);
    if (!count) throw_corrupt("a tensor has an impossible shape");
    std::byte* const data = next_data_;
    if (storage == Storage::in_frame) {
      const std::size_t padded = round_up(*count * item_size(dtype), kAlignment);
      spend(left_.tensors, 1);
      spend(left_.data_bytes, padded);
      next_data_ += padded;
    }
    // The states are never destroyed, so none may own an allocation.
    if (storage != Storage::in_frame || dimensions > Shape::kInline)
      return read_unusual_tensor(value, dtype, shape, storage, data);
    const auto* state = new (next_state_++) TensorState(data, *count, dtype, shape);
    new (&value) Value(TensorAccess::make({owner_, state}));
  }

  __attribute__((noinline)) void read_unusual_tensor(Value& value, DType dtype, std::span<const std::int64_t> shape,
                                                     Storage storage, std::byte* data) {
    value = storage == Storage::in_frame ? Tensor::view(data, dtype, shape, {}, {}, owner_)
                                         : options_.make_detached(dtype, shape, storage);
  }

  const ReadOptions& options_;
  FrameHeader left_;  // its counts go down as the structure uses them up
  ByteReader structure_;
  const bool is_large_ = left_.entries >= kEntriesWorthAnArena;
  DictStorage::Arena arena_;
  const Value::Kind last_kind_ = options_.origin == Origin::unknown ? Value::Kind::tagged : kRepeatedTag;
  const Storage last_storage_ = options_.make_detached ? Storage::detached_device : Storage::in_frame;
  Buffer owner_;  // of all its tensors
  TensorState* next_state_ = nullptr;
  std::byte* next_data_ = nullptr;
  std::int64_t extents_[kMaxDimensions];
};

}  // namespace

Dict read_frame(ByteView frame, const ReadOptions& options) { return FrameReader(frame, options).read(); }

Dict packed::decode(std::span<const std::byte> frame) {
  Dict dict = read_frame(frame, {});
  if (is_packed(frame)) header_of(dict);  // the checksum does not cover the version
  return dict;
}

}  // namespace detail

Dict decode(std::span<const std::byte> frame) {
  Dict dict = detail::read_frame(frame, {});
  if (!detail::is_packed(frame)) return dict;
  const std::uint64_t room = std::max(detail::kMostGrowth * frame.size(), detail::kAlwaysExpanded);
  return detail::packed::expand(dict, {detail::kDefaultMaxDepth, UINT64_MAX, room});
}

}  // namespace dictcomm
