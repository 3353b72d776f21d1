#pragma once
// The C++ type behind each DType, and the conversions of the floats that C++ has no type for.
// Host loops and device kernels both compile this, which is why they give the same bits.
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <dictcomm/dtype.hpp>

#ifdef __CUDACC__
#define DICTCOMM_ELEMENTWISE __host__ __device__ __forceinline__
#else
#define DICTCOMM_ELEMENTWISE inline __attribute__((always_inline))
#endif

namespace dictcomm::detail {

__extension__ using Int128 = __int128;

template <class To, class From>
DICTCOMM_ELEMENTWISE To cast_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// A bool element. Any byte but 0 is true, where a C++ bool would be undefined.
struct Truth {
  std::uint8_t byte;
};

template <class T>
struct Complex {
  T re, im;
};

/// A float of 8 or 16 bits. Without infinities, only the code of all ones is NaN, and overflow gives that.
/// The conversions select and do not branch, so that loops over them vectorise.
template <class Bits, int ExponentBits, bool HasInfinity = true>
struct SmallFloat {
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kMantissaBits = kWidth - 1 - ExponentBits;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr std::uint32_t kMagnitude = (1U << (kWidth - 1)) - 1;
  static constexpr std::uint32_t kFirstNonFinite =
      HasInfinity ? kMagnitude >> kMantissaBits << kMantissaBits : kMagnitude;
  static constexpr std::uint32_t kNan = HasInfinity ? kFirstNonFinite | 1U << (kMantissaBits - 1) : kMagnitude;
  static constexpr std::uint32_t kRebias = std::uint32_t{127 - kBias} << 23;
  // A float whose last place is worth this type's smallest subnormal.
  static constexpr std::uint32_t kSubnormalScale = std::uint32_t{128 - kBias + kShift} << 23;

  DICTCOMM_ELEMENTWISE float to_float() const {
    if constexpr (ExponentBits == 8) {
      return cast_bits<float>(std::uint32_t{bits} << 16);
    } else {
      const std::uint32_t magnitude = bits & kMagnitude;
      const float subnormal = cast_bits<float>(kSubnormalScale + magnitude) - cast_bits<float>(kSubnormalScale);
      const std::uint32_t is_subnormal = magnitude < 1U << kMantissaBits ? ~0U : 0U;
      std::uint32_t wide = (magnitude << kShift) + kRebias;
      wide = (cast_bits<std::uint32_t>(subnormal) & is_subnormal) | (wide & ~is_subnormal);
      wide |= magnitude >= kFirstNonFinite ? 0x7f800000U : 0U;
      return cast_bits<float>(wide | (bits & ~kMagnitude) << (32 - kWidth));
    }
  }

  /// Rounds to nearest, ties to even. Every NaN becomes the positive quiet one.
  DICTCOMM_ELEMENTWISE static SmallFloat from_float(float value) {
    const auto wide = cast_bits<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    std::uint32_t narrow = (magnitude - kRebias + (1U << (kShift - 1)) - 1 + (magnitude >> kShift & 1)) >> kShift;
    if constexpr (ExponentBits != 8) {
      const float subnormal = cast_bits<float>(magnitude) + cast_bits<float>(kSubnormalScale);
      const std::uint32_t is_subnormal = magnitude < kRebias + (1U << 23) ? ~0U : 0U;
      narrow = narrow < kFirstNonFinite ? narrow : kFirstNonFinite;
      narrow = ((cast_bits<std::uint32_t>(subnormal) - kSubnormalScale) & is_subnormal) | (narrow & ~is_subnormal);
    }
    const bool is_nan = HasInfinity ? static_cast<std::int32_t>(magnitude) > 0x7f800000 : narrow == kNan;
    return {static_cast<Bits>(is_nan ? kNan : narrow | (wide >> (32 - kWidth) & ~kMagnitude))};
  }

  Bits bits;
};

using Float16 = SmallFloat<std::uint16_t, 5>;
using BFloat16 = SmallFloat<std::uint16_t, 8>;
using Float8E4M3 = SmallFloat<std::uint8_t, 4, false>;
using Float8E5M2 = SmallFloat<std::uint8_t, 5>;

template <class T>
inline constexpr bool kIsSmallFloat = false;
template <class Bits, int ExponentBits, bool HasInfinity>
inline constexpr bool kIsSmallFloat<SmallFloat<Bits, ExponentBits, HasInfinity>> = true;
template <class T>
inline constexpr bool kIsComplex = false;
template <class T>
inline constexpr bool kIsComplex<Complex<T>> = true;
template <class T>
inline constexpr bool kIsExact = std::is_integral_v<T> || std::is_same_v<T, Int128> || std::is_same_v<T, Truth>;

/// An element as a C++ number, without loss.
template <class T>
DICTCOMM_ELEMENTWISE auto promoted(T element) {
  if constexpr (kIsSmallFloat<T>) {
    return element.to_float();
  } else if constexpr (std::is_same_v<T, Truth>) {
    return static_cast<std::uint8_t>(element.byte != 0);
  } else {
    return element;
  }
}

/// Calls `function` with a zero of the dtype's element type.
template <class Function>
constexpr decltype(auto) with_element_type(DType dtype, Function&& function) {
  // clang-format off
  switch (dtype) {
    case DType::boolean: return function(Truth{});
    case DType::u8: return function(std::uint8_t{});
    case DType::i8: return function(std::int8_t{});
    case DType::u16: return function(std::uint16_t{});
    case DType::i16: return function(std::int16_t{});
    case DType::u32: return function(std::uint32_t{});
    case DType::i32: return function(std::int32_t{});
    case DType::u64: return function(std::uint64_t{});
    case DType::i64: return function(std::int64_t{});
    case DType::f16: return function(Float16{});
    case DType::bf16: return function(BFloat16{});
    case DType::f32: return function(float{});
    case DType::f64: return function(double{});
    case DType::c64: return function(Complex<float>{});
    case DType::c128: return function(Complex<double>{});
    case DType::f8_e4m3: return function(Float8E4M3{});
    case DType::f8_e5m2: break;
  }
  // clang-format on
  return function(Float8E5M2{});
}

/// Whether an element of the exact type T can hold `value`.
template <class T>
DICTCOMM_ELEMENTWISE bool fits(Int128 value) {
  if constexpr (std::is_same_v<T, Truth>) {
    return value == 0 || value == 1;
  } else {
    return static_cast<T>(value) == value;
  }
}

/// One real element in both forms. `exact` is 0 for a float.
struct Scalar {
  Int128 exact;
  double real;
};

inline Scalar read_scalar(DType dtype, const void* element) {
  return with_element_type(dtype, [element]<class T>(T value) {
    memcpy(&value, element, sizeof(T));
    if constexpr (kIsComplex<T>) {
      return Scalar{0, static_cast<double>(value.re)};
    } else {
      return Scalar{kIsExact<T> ? static_cast<Int128>(promoted(value)) : 0, static_cast<double>(promoted(value))};
    }
  });
}

inline bool fits(DType dtype, Int128 value) {
  return with_element_type(dtype, [value]<class T>(T /*zero*/) {
    if constexpr (kIsExact<T>) return fits<T>(value);
    return true;
  });
}

}  // namespace dictcomm::detail
