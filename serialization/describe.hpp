#pragma once
// Keys and types as they appear in messages.
#include <string>
#include <string_view>

#include <dictcomm/value.hpp>

namespace dictcomm::detail {

/// In double quotes, with quotes, backslashes, control characters and bytes that are not UTF-8 escaped.
std::string quote(std::string_view text);
std::string demangle(const std::string& type_name);
std::string_view name(Value::Kind kind);

std::string describe(const Key& key);                   // "loss", in quotes, or 7
std::string describe(const Path& path);                 // "train"/"loss"
std::string describe(const Shape& shape);               // [30,8]
std::string describe(DType dtype, const Shape& shape);  // f32[30,8]
std::string describe(const Value& value);               // its type: f32[30,8], list[3], string

/// Throws `invalid_argument`, which names both.
[[noreturn]] void misread(const Value& value, std::string_view wanted);

}  // namespace dictcomm::detail
