#pragma once
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <dictcomm/error.hpp>

// Which C++ types count as numbers and text, and their checked conversions.
namespace dictcomm::detail {

template <class T, class... U>
concept OneOf = (std::same_as<T, U> || ...);
template <class T>
concept Integer = std::integral<T> && !OneOf<T, bool, char, wchar_t, char8_t, char16_t, char32_t>;
template <class T>
concept Text = std::convertible_to<const T&, std::string_view> && !std::is_null_pointer_v<T>;
template <class T>
concept Number = Integer<T> || std::floating_point<T>;

template <Integer T>
std::int64_t checked_int64(T number) {
  if (!std::in_range<std::int64_t>(number)) {
    throw Error(Errc::invalid_argument, std::to_string(number) + " does not fit a signed 64-bit integer");
  }
  return static_cast<std::int64_t>(number);
}

template <Text T>
std::string_view checked_text(const T& text) {
  if constexpr (std::is_pointer_v<T>) {
    if (text == nullptr) throw Error(Errc::invalid_argument, "a null pointer was given as text");
  }
  return text;
}

}  // namespace dictcomm::detail
