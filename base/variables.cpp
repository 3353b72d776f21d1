#include "base/variables.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <span>

namespace dictcomm::detail {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

constexpr Unit kNoUnit[] = {{"", 1}};
constexpr Unit kByteUnits[] = {{"", 1},         {"b", 1},        {"byte", 1},    {"bytes", 1},    {"k", 0x1p10},
                               {"kib", 0x1p10}, {"kb", 1e3},     {"m", 0x1p20},  {"mib", 0x1p20}, {"mb", 1e6},
                               {"g", 0x1p30},   {"gib", 0x1p30}, {"gb", 1e9},    {"t", 0x1p40},   {"tib", 0x1p40},
                               {"tb", 1e12},    {"ki", 0x1p10},  {"mi", 0x1p20}, {"gi", 0x1p30},  {"ti", 0x1p40}};
constexpr Unit kTimeUnits[] = {{"", 1e3},        {"ms", 1},        {"s", 1e3},      {"sec", 1e3},     {"second", 1e3},
                               {"seconds", 1e3}, {"m", 6e4},       {"min", 6e4},    {"minute", 6e4},  {"minutes", 6e4},
                               {"h", 3.6e6},     {"hr", 3.6e6},    {"hour", 3.6e6}, {"hours", 3.6e6}, {"d", 8.64e7},
                               {"day", 8.64e7},  {"days", 8.64e7}, {"secs", 1e3},   {"mins", 6e4},    {"hrs", 3.6e6},
                               {"msec", 1}};

// A number times its unit, from 0 to `most`. A long double holds every 64-bit integer exactly.
std::optional<long double> parse_quantity(std::string_view text, std::span<const Unit> units, long double most) {
  const std::string terminated(trim(text));  // libstdc++ 12's from_chars calls strlen on what starts like "inf"
  text = terminated;
  long double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{}) return std::nullopt;
  std::string name(trim(text.substr(static_cast<std::size_t>(end - text.data()))));
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  const auto unit = std::find_if(units.begin(), units.end(), [&](const Unit& each) { return each.name == name; });
  if (unit == units.end()) return std::nullopt;
  number *= unit->factor;
  return number >= 0 && number <= most ? std::optional(number) : std::nullopt;
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return "";
  return text.substr(first, text.find_last_not_of(kSpaces) - first + 1);
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return std::string(trim(value != nullptr ? value : ""));
}

std::optional<std::uint64_t> parse_count(std::string_view text) {
  const auto count = parse_quantity(text, kNoUnit, UINT64_MAX);
  if (!count || *count != std::floor(*count)) return std::nullopt;
  return static_cast<std::uint64_t>(*count);
}

std::optional<std::uint64_t> parse_bytes(std::string_view text) {
  const auto bytes = parse_quantity(text, kByteUnits, UINT64_MAX);
  if (!bytes) return std::nullopt;
  return static_cast<std::uint64_t>(std::round(*bytes));
}

std::optional<std::chrono::milliseconds> parse_duration(std::string_view text) {
  const auto milliseconds = parse_quantity(text, kTimeUnits, INT64_MAX);
  if (!milliseconds) return std::nullopt;
  return std::chrono::milliseconds(std::llround(*milliseconds));
}

}  // namespace dictcomm::detail
