// Frames, Cereal objects and packed streams.
#include <optional>
#include <sstream>

#include <cereal/types/memory.hpp>
#include <cereal/types/optional.hpp>

#include "base/hash.hpp"
#include "serialization/frame.hpp"
#include "serialization/packed.hpp"
#include "serialization/tensor_access.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/support/user_types.hpp"

namespace dictcomm::fuzz {
namespace {

using detail::FrameHeader;

enum class Mode : std::uint8_t {
  whole,      ///< a frame
  in_parts,   ///< its counts and its structure, from which the lengths follow, so that insertions get past them
  from_peer,  ///< the same, read as between ranks
  object,     ///< of version 1, which has no checksum before Cereal reads it
  packed      ///< the length of a stream's steps, and all that follows its header
};

struct Checkpoint {
  test::Progress progress;
  std::vector<bool> frozen;
  std::optional<double> extra;
  std::vector<std::shared_ptr<test::Schedule>> schedules;
  std::unique_ptr<Checkpoint> previous;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(progress, frozen, extra, schedules, previous);
  }
};

Bytes with_checksum(Bytes frame) {
  if (frame.size() < sizeof(FrameHeader)) return frame;
  const std::uint64_t checksum = detail::hash_bytes(ByteView(frame).subspan(offsetof(FrameHeader, structure_bytes)));
  std::memcpy(&frame[offsetof(FrameHeader, checksum)], &checksum, sizeof checksum);
  return frame;
}

Bytes assemble(ByteReader parts) {
  FrameHeader header{detail::kFrameMagic, detail::kFrameVersion, 0, 0, 0, parts.get_count(), parts.get_count()};
  header.data_bytes = parts.get<std::uint8_t>() * detail::kAlignment;
  header.structure_bytes = parts.left();
  ByteWriter frame;
  frame.put(header);
  frame.append(parts.rest());
  if (header.tensors != 0) frame.align(detail::kAlignment);
  std::memset(frame.extend(header.data_bytes), 1, header.data_bytes);
  return with_checksum(copy_of(frame.view()));
}

Bytes take_apart(Mode mode, const Dict& dict) {
  detail::FrameWriter writer;
  writer.plan(dict, {.detach_bytes = mode == Mode::from_peer ? 16 : SIZE_MAX, .repeats = mode == Mode::from_peer});
  Bytes frame(writer.size());
  writer.write(frame.data());
  ByteReader reader(frame);
  const auto header = reader.get<FrameHeader>();
  ByteWriter parts;
  parts.put_count(header.entries);
  parts.put_count(header.tensors);
  parts.put(static_cast<std::uint8_t>(header.data_bytes / detail::kAlignment));
  parts.append(reader.take(header.structure_bytes));
  return seed(static_cast<unsigned>(mode), parts.view());
}

void read_whole(const Bytes& frame) {
  const Dict dict = decode(frame);
  try {
    const Bytes again = detail::encode_frame(dict);
    require(again.size() <= frame.size(), "a decoded dict is larger than its frame");
    require(detail::encode_frame(decode(again)) == again, "a round trip changed a dict");
    std::ostringstream() << dict;
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
}

void read_from_peer(const Bytes& frame) {
  detail::ReadOptions options{.owner = detail::allocate_buffer(frame.size()), .origin = detail::Origin::peer};
  options.make_detached = [](DType dtype, const Shape& shape, detail::Storage /*storage*/) {
    const auto count = detail::element_count(shape);
    require(count.has_value(), "a detached tensor has an impossible shape");
    if (*count > 256) return Tensor::empty(dtype, {0});
    Tensor tensor = Tensor::empty(dtype, shape);
    std::fill_n(detail::data_of(tensor), tensor.byte_size(), std::byte{0});
    return tensor;
  };
  std::copy(frame.begin(), frame.end(), options.owner.get());
  const Dict dict = detail::read_frame({options.owner.get(), frame.size()}, options);
  for (const auto& entry : dict) require(dict.contains(entry.key), "a key cannot be looked up");
  detail::encode_frame(Dict(dict));
}

void read_packed(ByteReader parts) {
  namespace packed = detail::packed;
  ByteWriter stream;
  stream.put(packed::Header{0, 0, sizeof(packed::Header) + parts.get_count()});
  stream.append(parts.rest());
  const List tensors{Tensor::view(stream.data(), DType::u8, {stream.size()}), Tensor::from({1.0, 2.0})};
  const Dict dict = packed::expand({{packed::kWholeKey, Value::tagged(packed::kTag, tensors)}}, {32, 4096, 1 << 20});
  std::ostringstream() << dict;
}

/// ({"id": [1, 2]}, the same again, {"a": tensor}, a pickled leaf, tagged 0.5)
Bytes packed_seed() {
  using enum detail::packed::Step;
  ByteWriter steps;
  const auto put = [&steps](auto... bytes) { (steps.put(static_cast<std::uint8_t>(bytes)), ...); };
  put(tuple, 5, static_cast<unsigned>(record) | detail::packed::kShared, 0, list, 2, integers, 1, 1, 2);
  put(alias, sizeof(detail::packed::Header) + 2, pairs, 1, text, 1, 'a', tensor, 1, 0, pickled, 0, tagged, 0, real);
  steps.put(0.5);
  ByteWriter parts;
  parts.put_count(steps.size());
  parts.append(steps.view());
  parts.put_text("pickle");
  parts.put_count(1);
  parts.put_text("id");
  return seed(static_cast<unsigned>(Mode::packed), parts.view());
}

void run(ByteView input) {
  ByteReader reader(input);
  switch (reader.get_enum(Mode::packed)) {
    case Mode::whole:
      return read_whole(with_checksum(copy_of(reader.rest())));
    case Mode::in_parts:
      return read_whole(assemble(reader));
    case Mode::from_peer:
      return read_from_peer(assemble(reader));
    case Mode::packed:
      return read_packed(reader);
    case Mode::object:
      Checkpoint checkpoint;
      return detail::load_bytes(checkpoint, {reader.rest(), true});
  }
}

/// In version 1, by hand, as nothing writes that any more.
void write_checkpoint(ByteWriter& out, bool is_full) {
  constexpr std::uint32_t kFirstTime = 1U << 31;
  out.put(3);
  out.put(true);
  out.put_text("note");
  out.put_count(1);
  out.put_text("loss");
  out.put_count(2);
  out.put(std::array{1.F, 2.F});
  out.put_count(2);
  out.put(std::array{true, false, false});  // `frozen`, and that `extra` is not empty
  out.put(0.5);
  out.put_count(is_full ? 3 : 0);
  if (is_full) {
    out.put(kFirstTime | 1);
    out.put_text("dictcomm::test::ConstantSchedule");
    out.put(kFirstTime | 1);
    out.put(0.1);
    out.put(std::array{1U, 1U, 0U});  // the same one again, and a null
  }
  out.put(is_full);
  if (is_full) write_checkpoint(out, false);
}

std::vector<Bytes> seeds() {
  std::vector<Dict> dicts = {
      {},
      {{"loss", 0.5}, {7, true}, {"step", 12}, {"none", nullptr}, {"a key too long to be held inline", "text"}},
      {{"list", List{1, Bytes(3), Dict{{"x", List{}}}}}, {"tuple", Value::tagged("tuple", List{1.0, 2})}},
      {{"images", List(3, Dict{{"boxes", Value::tagged("torch", List(2, Dict{{1, 2}}))}, {"id", 7}})}},
      {{"many", List(600, Dict{{"", nullptr}})}}};
  for (int dtype = 0; dtype < static_cast<int>(detail::kDTypeCount); ++dtype) {
    static constexpr std::uint64_t kZeros[12]{};
    const auto tensor = [dtype](const Shape& shape) { return Tensor::view(kZeros, static_cast<DType>(dtype), shape); };
    dicts.push_back({{"matrix", tensor({2, 3})}, {"scalar", tensor({})}, {"empty", tensor({0, 4})}});
  }
  std::vector<Bytes> all{packed_seed()};
  for (const Dict& dict : dicts) {
    all.push_back(seed(static_cast<unsigned>(Mode::whole), detail::encode_frame(dict)));
    for (const Mode mode : {Mode::in_parts, Mode::from_peer}) all.push_back(take_apart(mode, dict));
  }

  for (const bool is_full : {false, true}) {
    ByteWriter object;
    write_checkpoint(object, is_full);
    all.push_back(seed(static_cast<unsigned>(Mode::object), object.view()));
  }
  return all;
}

}  // namespace

const Target frames{run, seeds};

}  // namespace dictcomm::fuzz
