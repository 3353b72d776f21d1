#pragma once
#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

namespace dictcomm::detail {

/// The bytes in the UTF-8 character that starts the text; 0 if it is cut short, overlong, a surrogate or too high.
inline std::size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const std::size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  unsigned code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const unsigned lowest = length == 4 ? 0x10000 : length == 3 ? 0x800 : 0x80;
  return code < lowest || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff) ? 0 : length;
}

/// A JSON string. Each byte that is not UTF-8 becomes U+FFFD.
inline std::string json_string(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    if (length == 0) {
      json += "\\ufffd";
    } else if (static_cast<unsigned char>(text[0]) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(text[0]));
    } else {
      if (text[0] == '"' || text[0] == '\\') json += '\\';
      json += text.substr(0, length);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return json + '"';
}

}  // namespace dictcomm::detail
