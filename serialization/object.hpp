#pragma once
// How an object is stored in a Value. docs/format.md has the layout.
#include <string>
#include <string_view>

#include <dictcomm/detail/object_bytes.hpp>

namespace dictcomm::detail {

/// An object's tag is this, and then its type's name in the Itanium ABI, on which g++ and clang agree; or `=` and the
/// name that the user gave it.
inline constexpr std::string_view kObjectTag = "cereal:";

std::string object_tag(ObjectType type);
/// The type's name, for people.
std::string describe_object_tag(std::string_view tag);

}  // namespace dictcomm::detail
