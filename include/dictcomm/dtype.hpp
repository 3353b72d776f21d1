#pragma once
#include <bit>
#include <complex>
#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include <dictcomm/export.hpp>

namespace dictcomm {

/// A tensor's element type. Frames store these numbers, so new ones go last.
enum class DType { boolean, u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32, f64, c64, c128, f8_e4m3, f8_e5m2 };

constexpr std::size_t item_size(DType dtype) {
  constexpr unsigned char kSizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 8, 16, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr std::string_view name(DType dtype) {
  constexpr std::string_view kNames[] = {"bool", "u8",   "i8",  "u16", "i16", "u32",  "i32",     "u64",    "i64",
                                         "f16",  "bf16", "f32", "f64", "c64", "c128", "f8_e4m3", "f8_e5m2"};
  return kNames[static_cast<int>(dtype)];
}

namespace detail {

inline constexpr int kDTypeCount = static_cast<int>(DType::f8_e5m2) + 1;

constexpr bool is_integral(DType dtype) { return dtype <= DType::i64; }  // bool too
constexpr bool is_complex(DType dtype) { return dtype == DType::c64 || dtype == DType::c128; }

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::same_as<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::integral<T> && sizeof(T) <= 8) {
    return static_cast<DType>(1 + 2 * std::countr_zero(sizeof(T)) + (std::is_signed_v<T> ? 1 : 0));
  } else if constexpr (std::same_as<T, float>) {
    return DType::f32;
  } else if constexpr (std::same_as<T, double>) {
    return DType::f64;
  } else if constexpr (std::same_as<T, std::complex<float>>) {
    return DType::c64;
  } else {
    static_assert(std::same_as<T, std::complex<double>>, "no DType has this element type; use Tensor::view");
    return DType::c128;
  }
}

}  // namespace detail
}  // namespace dictcomm
