#include "serialization/object.hpp"

#include <fmt/format.h>

#include <dictcomm/object.hpp>

#include "base/hash.hpp"
#include "serialization/describe.hpp"
#include "serialization/stack.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

// Version 1 has no header.
struct ObjectHeader {
  static constexpr std::uint64_t kVersion2 = 0x02a7'4a42'4f43'44d9;  // "\xd9DCOBJ\xa7", and the version

  std::uint64_t magic;
  std::uint64_t checksum;  // Cereal trusts what it reads, and the bytes of a Value are anybody's to change
};

}  // namespace

std::string object_tag(ObjectType type) {
  return type.name.empty() ? fmt::format("{}{}", kObjectTag, type.info->name())
                           : fmt::format("{}={}", kObjectTag, type.name);
}

std::string describe_object_tag(std::string_view tag) {
  tag.remove_prefix(kObjectTag.size());
  return tag.starts_with('=') ? quote(tag.substr(1)) : demangle(std::string(tag));
}

Value make_object(ObjectType type, ByteView bytes) {
  const ObjectHeader header{ObjectHeader::kVersion2, hash_bytes(bytes)};
  Bytes stored;
  stored.reserve(sizeof header + bytes.size());
  for (const ByteView part : {ByteView(std::as_bytes(std::span(&header, 1))), bytes})
    stored.insert(stored.end(), part.begin(), part.end());
  return Value::tagged(object_tag(type), std::move(stored));
}

ObjectBytes object_bytes(const Value& value, ObjectType type) {
  const Value* object = &value;
  while (object->untagged().kind() == Value::Kind::tagged) object = &object->untagged();
  // It may have been stored before its type was given a name.
  if (!ValueAccess::is_object(*object) ||
      (object->tag().substr(kObjectTag.size()) != type.info->name() && object->tag() != object_tag(type))) {
    misread(value, describe_object_tag(object_tag(type)));
  }
  const ByteView stored = object->as<Bytes>();
  if (stored.size() < sizeof ObjectHeader::kVersion2 ||
      ByteReader(stored).get<std::uint64_t>() != ObjectHeader::kVersion2) {
    return {stored, true};
  }
  ByteReader reader(stored);
  const auto header = reader.get<ObjectHeader>();
  if (header.checksum != hash_bytes(reader.rest())) throw_corrupt("an object's checksum does not match");
  return {reader.rest()};
}

std::streamsize ObjectSink::xsputn(const char* data, std::streamsize size) {
  check_stack();
  writer_.append(bytes_of({data, static_cast<std::size_t>(size)}));
  return size;
}

__thread Deferments* Deferments::current = nullptr;
__thread ObjectSource* ObjectSource::version_1_source = nullptr;

ObjectSource::ObjectSource(ObjectBytes object) : object_(object), reader_(object.bytes) {
  if (object.is_version_1) version_1_source = this;
}

ObjectSource::~ObjectSource() { version_1_source = outer_; }

// A frame's size is then announced as a size, and that as a number.
void ObjectSource::expect(Next next) { next_ = std::max(next_, next); }

std::streamsize ObjectSource::xsgetn(char* data, std::streamsize size) {
  check_stack();
  const auto length = static_cast<std::size_t>(size);
  const Next next = object_.is_version_1 ? std::exchange(next_, Next::unknown) : Next::other;
  if (next == Next::unknown && length == sizeof(cereal::size_type)) {
    throw Error(Errc::invalid_argument,
                "this object has format version 1, and code that has not seen <dictcomm/archive.hpp> cannot load that; "
                "include it in each source file that uses cereal::BinaryInputArchive");
  }
  if (next >= Next::size) {
    // Cereal resizes a container before it reads the items. Version 1 has at least a byte for each.
    const std::uint64_t count = reader_.get_count();
    if (count > (next == Next::size ? object_.bytes.size() - items_ : reader_.left()))
      throw_corrupt("a container claims more items than there are bytes");
    if (next == Next::size) items_ += count;
    std::memcpy(data, &count, std::min(length, sizeof count));
  } else if (next == Next::boolean) {
    *data = static_cast<char>(reader_.get_enum(true));
  } else if (length != 0) {
    std::memcpy(data, reader_.take(length).data(), length);
  }
  return size;
}

void ObjectSource::finish(bool has_run_deferments) const {
  const bool may_have_more = object_.is_version_1 && (has_run_deferments || items_ == object_.bytes.size());
  if (reader_.left() != 0 && !may_have_more) throw_corrupt("an object loaded fewer bytes than were saved");
}

}  // namespace dictcomm::detail
