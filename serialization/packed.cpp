#include "serialization/packed.hpp"

#include <set>

#include "serialization/frame.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail::packed {
namespace {

using Kind = Value::Kind;

const Value& carrier_of(const Dict& dict) {
  const Value* value = dict.find(kWholeKey);
  if (value == nullptr || dict.size() != 1 || value->tag() != kTag) throw_corrupt("a packed dict holds no stream");
  return value->untagged();
}

ByteView stream_in(const Value& carrier) {
  const auto is_tensor = [](const Value& item) { return item.kind() == Kind::tensor; };
  if (carrier.kind() != Kind::list || carrier.as<List>().empty() || !std::ranges::all_of(carrier.as<List>(), is_tensor))
    throw_corrupt("a packed value is no list of tensors");
  const auto& stream = carrier.as<List>()[0].as<Tensor>();
  if (!stream.device().is_host() || !stream.is_contiguous()) throw_corrupt("a packed value's stream cannot be read");
  return {data_of(stream), stream.byte_size()};
}

class Expander {
 public:
  Expander(const Value& carrier, const Limits& limits) : source_(carrier), limits_(limits) {}

  Value run() {
    ByteReader reader = source_.steps();
    Value value = read(reader, 0);
    if (reader.left() != 0) throw_corrupt("a stream holds more than one value");
    return value;
  }

 private:
  /// Aliases can multiply a short stream beyond any memory.
  void spend(std::uint64_t entries, std::uint64_t bytes) {
    entries_ += entries;
    bytes_ += bytes + entries * sizeof(Value);
    if (entries_ > limits_.max_entries) throw_too_many(limits_.max_entries);
    if (bytes_ > limits_.max_bytes) throw_too_large(limits_.max_bytes);
  }

  ByteView copied(ByteView bytes) {
    spend(0, bytes.size());
    return bytes;
  }

  Value bytes_value(ByteView bytes) {
    copied(bytes);
    return Bytes(bytes.begin(), bytes.end());
  }

  Value tagged(std::string_view tag, Value value) {
    spend(0, sizeof(Value) + tag.size());
    return Value::tagged(tag, std::move(value));
  }

  Value read(ByteReader& reader, std::uint64_t depth) {
    // A tag, which the limit does not count, may lie above each container.
    if (depth / 2 > limits_.max_depth) throw_too_deep(limits_.max_depth);
    check_stack();
    const std::uint64_t offset = source_.offset_of(reader);
    const auto code = reader.get<std::uint8_t>();
    const bool is_shared = (code & kShared) != 0;
    if ((code & kReplaced) != 0 || (is_shared && !open_.insert(offset).second))
      throw Error(Errc::invalid_argument, "an object contains itself, which only its own language can hold");
    Value value = read_step(static_cast<Step>(code & kStepBits), reader, depth + 1);
    if (is_shared) open_.erase(offset);
    return value;
  }

  Value read_step(Step step, ByteReader& reader, std::uint64_t depth) {
    switch (step) {
      case Step::null:
        return {};
      case Step::no:
      case Step::yes:
        return step == Step::yes;
      case Step::integer:
        return unzigzag(reader.get_count());
      case Step::real:
        return reader.get<double>();
      case Step::text:
        return text_of(copied(reader.get_block()));
      case Step::bytes:
        return bytes_value(reader.get_block());
      case Step::list:
        return read_items(reader, depth);
      case Step::tuple:
        return tagged(kTupleTag, read_items(reader, depth));
      case Step::record:
        return read_record(reader, depth);
      case Step::pairs:
        return read_pairs(reader, depth);
      case Step::tensor: {
        const std::uint64_t group = reader.get_count();
        const Tensor& tensor = source_.tensor(reader.get_count());
        return group == 0 ? tensor : tagged(source_.tag(group - 1), tensor);
      }
      case Step::tagged: {
        const std::string_view tag = source_.tag(reader.get_count());
        return tagged(tag, read(reader, depth));
      }
      case Step::pickled:
        spend(2, 0);
        return tagged(kPickledTag, List{reader.get_count() & INT64_MAX, bytes_value(source_.pickle())});
      case Step::alias: {
        ByteReader original = source_.steps(reader.get_count());
        if (ByteReader(original).get<std::uint8_t>() == static_cast<std::uint8_t>(Step::alias))
          throw_corrupt("an alias points to another");
        return read(original, depth - 1);
      }
      default:
        throw_corrupt("a stream has a step of no known kind");
    }
  }

  List read_items(ByteReader& reader, std::uint64_t depth) {
    const std::uint64_t length = Source::read_length(reader);
    spend(length, 0);
    List items(length);
    const Step first = length != 0 ? ByteReader(reader).get<Step>() : Step::null;
    if (first == Step::integers || first == Step::reals) reader.take(1);
    if (first == Step::integers) {
      const Integers column(reader, length);
      for (std::size_t i = 0; i < length; ++i) items[i] = column[i];
    } else {
      for (Value& item : items) item = first == Step::reals ? reader.get<double>() : read(reader, depth);
    }
    return items;
  }

  Dict read_record(ByteReader& reader, std::uint64_t depth) {
    Dict dict;
    for (const std::string_view name : source_.names(reader.get_count())) {
      spend(1, sizeof(DictNode) + name.size());
      dict[name] = read(reader, depth);
    }
    return dict;
  }

  Value read_pairs(ByteReader& reader, std::uint64_t depth) {
    const std::uint64_t length = Source::read_length(reader);
    spend(length, length * sizeof(DictNode));
    List pairs(2 * length);
    bool has_plain_keys = true;
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      pairs[i] = read(reader, depth);
      has_plain_keys &= i % 2 != 0 || pairs[i].kind() == Kind::string || pairs[i].kind() == Kind::integer;
    }
    if (!has_plain_keys) return tagged(kPairsTag, std::move(pairs));
    Dict dict;
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const Value& key = pairs[i];
      dict[key.kind() == Kind::string ? Key(key.as<std::string_view>()) : Key(key.as<std::int64_t>())] =
          std::move(pairs[i + 1]);
    }
    return dict;
  }

  const Source source_;
  const Limits limits_;
  std::uint64_t entries_ = 0;
  std::uint64_t bytes_ = 0;
  std::set<std::uint64_t> open_;  // the shared objects that are being read
};

}  // namespace

Source::Source(const Value& value) {
  const ByteView stream = stream_in(value);
  tensors_ = std::span(value.as<List>()).subspan(1);
  const std::uint64_t names_offset = ByteReader(stream).get<Header>().names_offset;
  ByteReader reader(stream);
  steps_ = reader.take(names_offset);
  for (pickle_ = reader.get_block(); reader.left() != 0; starts_.push_back(names_.size())) {
    for (std::uint64_t count = read_length(reader); count > 0; --count) names_.push_back(reader.get_text());
  }
}

std::string_view Source::tag(std::uint64_t group) const {
  if (names(group).size() != 1) throw_corrupt("a tag is not one name");
  return names(group)[0];
}

const Tensor& Source::tensor(std::uint64_t index) const {
  if (index >= tensors_.size()) throw_corrupt("a step refers to a tensor that is not there");
  return tensors_[index].as<Tensor>();
}

const Value& stream_of(const Dict& dict) {
  stream_in(carrier_of(dict));
  return carrier_of(dict).as<List>()[0];
}

Header header_of(const Dict& dict) { return ByteReader(stream_in(carrier_of(dict))).get<Header>(); }

Dict expand(const Dict& dict, const Limits& limits) {
  Value value = Expander(carrier_of(dict), limits).run();
  if (value.kind() == Kind::dict && !value.as<Dict>().contains(kWholeKey)) return std::move(value).as<Dict>();
  Dict whole;
  whole[kWholeKey] = std::move(value);
  return whole;
}

}  // namespace dictcomm::detail::packed
