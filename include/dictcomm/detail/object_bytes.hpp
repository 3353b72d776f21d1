#pragma once
// What Value needs in order to hold objects, without Cereal.
#include <string_view>
#include <typeinfo>

#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm {

/// Specialise this to store and send a type under a name of your own, which outlasts renaming or moving it:
///
///     template <> inline constexpr std::string_view dictcomm::kObjectName<Progress> = "trainer.Progress";
template <class T>
inline constexpr std::string_view kObjectName{};

namespace detail {

struct ObjectType {
  const std::type_info* info;
  std::string_view name;  ///< empty unless the user has given one
};

template <class T>
ObjectType object_type() {
  return {&typeid(T), kObjectName<T>};
}

/// An object as its archive wrote it.
struct ObjectBytes {
  ByteView bytes;
  bool is_version_1 = false;  ///< with a count for each size
};

}  // namespace detail
}  // namespace dictcomm
