#include "serialization/describe.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <bit>
#include <cstdlib>
#include <memory>

#include "serialization/object.hpp"
#include "serialization/stack.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

/// The length of the printable character that `text` starts with, or 0.
std::size_t printable_length(std::string_view text) {
  const auto byte = [text](std::size_t at) { return static_cast<unsigned char>(text[at]); };
  if (byte(0) < 0x80) return byte(0) >= 0x20 && byte(0) != 0x7f ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(byte(0)));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = byte(0) & (0x7fU >> length);
  for (std::size_t at = 1; at < length; ++at) {
    if (byte(at) >> 6 != 2) return 0;
    code = code << 6 | (byte(at) & 0x3fU);
  }
  constexpr std::uint32_t kSmallest[] = {0xa0, 0x800, 0x10000};
  return code >= kSmallest[length - 2] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

}  // namespace

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (text[0] == '"' || text[0] == '\\') quoted += '\\';
    quoted += length != 0 ? text.substr(0, length) : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return quoted + '"';
}

std::string demangle(const std::string& type_name) {
  const std::unique_ptr<char, void (*)(void*)> readable(
      abi::__cxa_demangle(type_name.c_str(), nullptr, nullptr, nullptr), std::free);
  return readable ? readable.get() : quote(type_name);
}

std::string_view name(Value::Kind kind) {
  constexpr std::string_view kNames[] = {"null",  "bool",   "integer", "real", "string",
                                         "bytes", "tensor", "list",    "dict", "tagged"};
  return kNames[static_cast<int>(kind)];
}

std::string describe(const Key& key) { return key.is_integer() ? std::to_string(key.integer()) : quote(key.text()); }

std::string describe(const Path& path) {
  std::string text;
  for (const Key& key : path.keys()) text += (text.empty() ? "" : "/") + describe(key);
  return text;
}

std::string describe(const Shape& shape) {
  std::string text;
  for (const std::int64_t extent : shape) text += (text.empty() ? "" : ",") + std::to_string(extent);
  return '[' + text + ']';
}

std::string describe(DType dtype, const Shape& shape) { return std::string(name(dtype)) + describe(shape); }

std::string describe(const Value& value) {
  if (ValueAccess::is_object(value)) return "object " + describe_object_tag(value.tag());
  switch (value.kind()) {
    case Value::Kind::tensor:
      return describe(value.as<Tensor>().dtype(), value.as<Tensor>().shape());
    case Value::Kind::list:
      return fmt::format("list[{}]", value.as<List>().size());
    case Value::Kind::tagged:
      check_stack();
      return describe(value.untagged()) + " tagged " + quote(value.tag());
    default:
      return std::string(name(value.kind()));
  }
}

void misread(const Value& value, std::string_view wanted) {
  throw Error(Errc::invalid_argument, fmt::format("a value that is {} was read as {}", describe(value), wanted));
}

}  // namespace dictcomm::detail
