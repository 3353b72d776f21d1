#pragma once
// Users' Cereal types inside values, and dictcomm's types inside users' Cereal types.
#include <exception>
#include <string_view>
#include <typeinfo>

#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>

#include <dictcomm/archive.hpp>
#include <dictcomm/codec.hpp>
#include <dictcomm/value.hpp>

namespace dictcomm {
namespace detail {

DICTCOMM_API Value make_object(const std::type_info& type, ByteView bytes);

template <class T>
void save_bytes(const T& object, ByteWriter& writer) {
  OutputArchive archive(writer);
  archive(object);
  archive.finish();
}

template <class T>
void load_bytes(T& object, ByteView bytes) {
  try {
    InputArchive archive(bytes);
    archive(object);
    archive.finish();
  } catch (const cereal::Exception& error) {
    throw_corrupt(error.what());
  }
}

template <class T>
T load_object(const Value& value) {
  T object{};
  load_bytes(object, object_bytes(value, typeid(T)));
  return object;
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
  return detail::make_object(typeid(T), writer.view());
}

template <detail::OneOf<Dict, Value, Tensor> T>
void CEREAL_SAVE_FUNCTION_NAME(OutputArchive& archive, const T& value) {
  archive.writer().put_block(encode(Dict{{0, value}}));
}

template <detail::OneOf<Dict, Value, Tensor> T>
void CEREAL_LOAD_FUNCTION_NAME(InputArchive& archive, T& value) {
  Dict wrapper = decode(archive.reader().get_block());
  if constexpr (std::same_as<T, Value>) {
    value = std::move(wrapper.at(0));
  } else {
    value = std::move(wrapper.at(0).as<T>());
  }
}

}  // namespace dictcomm
