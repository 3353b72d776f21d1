#pragma once
// Users' Cereal types inside values, and dictcomm's types inside users' Cereal types.
#include <concepts>
#include <memory>
#include <string>
#include <vector>

#include <cereal/external/base64.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>

#include <dictcomm/archive.hpp>
#include <dictcomm/codec.hpp>
#include <dictcomm/value.hpp>

// From <cereal/types/memory.hpp>, which is slow to compile, and which any user of load_and_construct includes.
namespace cereal::memory_detail {
template <class Archive, class T>
struct LoadAndConstructLoadWrapper;
}

namespace dictcomm {
namespace detail {

DICTCOMM_API Value make_object(ObjectType type, ByteView bytes);

template <class T>
void save_bytes(const T& object, ByteWriter& writer) {
  ObjectSink sink(writer);
  std::ostream stream(&sink);
  OutputArchive archive(stream);
  pass_through(archive, object);
}

template <class T>
void load_bytes(T& object, ObjectBytes bytes) {
  try {
    ObjectSource source(bytes);
    source.finish(pass_through(source.archive(), object));
  } catch (const cereal::Exception& error) {
    throw_corrupt(error.what());
  }
}

/// Makes the object as Cereal would behind a pointer: by a default constructor, which may be private, or by
/// load_and_construct. For a type with neither, there is Value::load_into.
template <class T>
T load_new(ObjectBytes bytes) {
  if constexpr (std::default_initializable<T>) {
    T object{};
    load_bytes(object, bytes);
    return object;
  } else if constexpr (cereal::traits::has_load_and_construct<T, InputArchive>::value) {
    alignas(T) std::byte room[sizeof(T)];
    cereal::memory_detail::LoadAndConstructLoadWrapper<InputArchive, T> maker(reinterpret_cast<T*>(room));
    load_bytes(maker, bytes);
    const std::unique_ptr<T, void (*)(T*)> object(maker.construct.ptr(), [](T* made) { made->~T(); });
    return std::move(*object);
  } else {
    const std::unique_ptr<T> object(cereal::access::construct<T>());
    load_bytes(*object, bytes);
    return std::move(*object);
  }
}

template <class T>
T load_object(const Value& value) {
  return load_new<T>(object_bytes(value, object_type<T>()));
}

/// Loads one of `count` objects, which come in order.
template <class T>
void load_next(std::vector<T>& objects, std::size_t position, std::size_t count, ByteView bytes) {
  if constexpr (std::move_constructible<T>) {
    objects.push_back(load_new<T>({bytes}));
  } else {
    if (objects.empty()) objects = std::vector<T>(count);
    load_bytes(objects[position], {bytes});
  }
}

}  // namespace detail

template <class T>
Value Value::object(const T& object) {
  detail::ByteWriter writer;
  try {
    detail::save_bytes(object, writer);
  } catch (const cereal::Exception& error) {
    throw Error(Errc::invalid_argument, error.what());
  }
  return detail::make_object(detail::object_type<T>(), writer.view());
}

template <class T>
void Value::load_into(T& object) const {
  detail::load_bytes(object, detail::object_bytes(*this, detail::object_type<T>()));
}

// In any archive these three are one frame: as bytes, or in an archive of text as base64.

template <class Archive, detail::OneOf<Dict, Value, Tensor> T>
void CEREAL_SAVE_FUNCTION_NAME(Archive& archive, const T& value) {
  const Bytes frame = encode(Dict{{0, value}});
  if constexpr (cereal::traits::is_text_archive<Archive>::value) {
    const auto* first = reinterpret_cast<const unsigned char*>(frame.data());
    archive(cereal::make_nvp("frame", cereal::base64::encode(first, frame.size())));
  } else {
    archive(cereal::make_size_tag(cereal::size_type{frame.size()}), cereal::binary_data(frame.data(), frame.size()));
  }
}

template <class Archive, detail::OneOf<Dict, Value, Tensor> T>
void CEREAL_LOAD_FUNCTION_NAME(Archive& archive, T& value) {
  std::string frame;
  if constexpr (std::same_as<Archive, InputArchive>)
    detail::ObjectSource::announce(archive, detail::ObjectSource::Next::frame_size);
  archive(cereal::make_nvp("frame", frame));
  if constexpr (cereal::traits::is_text_archive<Archive>::value) frame = cereal::base64::decode(frame);
  Dict wrapper = decode(detail::bytes_of(frame));
  if constexpr (std::same_as<T, Value>) {
    value = std::move(wrapper.at(0));
  } else {
    value = std::move(wrapper.at(0).as<T>());
  }
}

}  // namespace dictcomm
