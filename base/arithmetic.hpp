#pragma once
// What a reduction does to one element: widen each rank's, combine those along the tree over ranks, narrow once.
// Host loops and device kernels both compile this, without fused multiply-add.
#include <cstdint>
#include <type_traits>

#include <dictcomm/op.hpp>

#include "base/element.hpp"

namespace dictcomm::detail {

inline constexpr Op kLastOp = Op::bit_xor;

constexpr bool is_logical(Op op) { return op == Op::any || op == Op::all; }
constexpr bool is_bitwise(Op op) { return op >= Op::bit_and; }
/// Whether a result of integers always fits their own type.
constexpr bool keeps_range(Op op) { return op == Op::min || op == Op::max || is_bitwise(op); }

/// The type that values accumulate in.
enum class Wide : std::uint8_t { truth, i64, i128, f32, f64, c64, c128 };

template <class Function>
constexpr decltype(auto) with_wide_type(Wide wide, Function&& function) {
  // clang-format off
  switch (wide) {
    case Wide::truth: return function(std::uint8_t{});
    case Wide::i64: return function(std::int64_t{});
    case Wide::i128: return function(Int128{});
    case Wide::f32: return function(float{});
    case Wide::f64: return function(double{});
    case Wide::c64: return function(Complex<float>{});
    case Wide::c128: break;
  }
  // clang-format on
  return function(Complex<double>{});
}

/// How one tensor is reduced.
struct Recipe {
  DType input;
  Wide wide;
  DType output;
  Op op;
};

/// `weighted` says that some rank's weight is not 1.
constexpr Recipe recipe_for(DType dtype, Op op, bool weighted, bool keep_dtype) {
  if (is_logical(op)) return {dtype, Wide::truth, keep_dtype ? dtype : DType::boolean, op};
  if (is_complex(dtype)) return {dtype, dtype == DType::c64 ? Wide::c64 : Wide::c128, dtype, op};
  if (!is_integral(dtype)) return {dtype, dtype == DType::f64 ? Wide::f64 : Wide::f32, dtype, op};
  const Wide exact = item_size(dtype) == 8 || op == Op::product ? Wide::i128 : Wide::i64;
  if (op == Op::mean) return {dtype, weighted ? Wide::f64 : exact, DType::f64, op};
  return {dtype, exact, keep_dtype || keeps_range(op) ? dtype : DType::i64, op};
}

/// Whether some recipe widens elements of type T to W. Those also narrow from W to T.
template <class T, class W>
inline constexpr bool kWidensTo =
    std::is_same_v<W, std::uint8_t> ? !kIsComplex<T>
    : kIsExact<T> ? std::is_same_v<W, Int128> || std::is_same_v<W, double> || std::is_same_v<W, std::int64_t>
                  : std::is_same_v<W, std::conditional_t<kIsSmallFloat<T>, float, T>>;
template <class W, class T>
inline constexpr bool kNarrowsTo =
    kIsExact<W> ? kWidensTo<T, W> || std::is_same_v<T, double> : kWidensTo<T, W> && !kIsExact<T>;

template <class F>
using FloatBits = std::conditional_t<sizeof(F) == 4, std::uint32_t, std::uint64_t>;

template <class T>
DICTCOMM_ELEMENTWISE bool is_finite(T element) {
  if constexpr (kIsComplex<T>) {
    return is_finite(element.re) && is_finite(element.im);
  } else if constexpr (kIsSmallFloat<T>) {
    return (element.bits & T::kMagnitude) < T::kFirstNonFinite;
  } else if constexpr (std::is_floating_point_v<T>) {
    constexpr auto kExponent = static_cast<FloatBits<T>>(sizeof(T) == 4 ? 0x7f800000U : 0x7ff0000000000000U);
    return (cast_bits<FloatBits<T>>(element) & kExponent) != kExponent;
  } else {
    return true;
  }
}

template <class W, class T>
DICTCOMM_ELEMENTWISE W widen(T element, double weight) {
  if constexpr (std::is_same_v<W, std::uint8_t>) {
    return promoted(element) != 0 ? 1 : 0;
  } else if constexpr (kIsComplex<W>) {
    return {widen<decltype(W::re)>(element.re, weight), widen<decltype(W::im)>(element.im, weight)};
  } else if constexpr (kIsExact<W>) {
    return static_cast<W>(promoted(element));
  } else {
    return static_cast<W>(weight) * static_cast<W>(promoted(element));
  }
}

/// Stops growing at 2^64, which no result can hold, so that a later factor of 0 still gives the exact answer.
DICTCOMM_ELEMENTWISE Int128 saturating_product(Int128 a, Int128 b) {
  __extension__ using Unsigned = unsigned __int128;
  constexpr Unsigned kLimit = Unsigned{1} << 64;
  if (a == 0 || b == 0) return 0;
  const auto x = static_cast<Unsigned>(a < 0 ? -a : a);
  const auto y = static_cast<Unsigned>(b < 0 ? -b : b);
  const auto magnitude = static_cast<Int128>(x >= kLimit || y >= kLimit || x * y > kLimit ? kLimit : x * y);
  return (a < 0) != (b < 0) ? -magnitude : magnitude;
}

template <Op O, class W>
DICTCOMM_ELEMENTWISE W combine(W a, W b) {
  constexpr bool kAdds = O == Op::sum || O == Op::mean;
  constexpr bool kLower = O == Op::min || O == Op::all;
  if constexpr (kIsComplex<W>) {
    return kAdds ? W{a.re + b.re, a.im + b.im} : W{a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  } else if constexpr (kAdds) {
    return static_cast<W>(a + b);
  } else if constexpr (is_bitwise(O)) {
    return O == Op::bit_and ? a & b : O == Op::bit_or ? a | b : a ^ b;
  } else if constexpr (O == Op::product && std::is_same_v<W, Int128>) {
    return saturating_product(a, b);
  } else if constexpr (O == Op::product) {
    return static_cast<W>(a * b);
  } else if constexpr (kIsExact<W>) {
    return (a < b) == kLower ? a : b;
  } else {
    // Taking the smaller both ways round gives a and b themselves where they are zeros or unordered. Joining their
    // bits then keeps a NaN, and puts -0 below +0. The maximum is the same on negated values.
    const W x = kLower ? a : -a;
    const W y = kLower ? b : -b;
    const W least = cast_bits<W>(cast_bits<FloatBits<W>>(x < y ? x : y) | cast_bits<FloatBits<W>>(y < x ? y : x));
    return kLower ? least : -least;
  }
}

template <class W>
inline constexpr bool kHasBitwiseOps = std::is_same_v<W, std::int64_t> || std::is_same_v<W, Int128>;

template <class W>
DICTCOMM_ELEMENTWISE W combine(Op op, W a, W b) {
  if (op == Op::sum || op == Op::mean) return combine<Op::sum>(a, b);
  if (op == Op::product) return combine<Op::product>(a, b);
  if constexpr (kHasBitwiseOps<W>) {
    if (op == Op::bit_and) return combine<Op::bit_and>(a, b);
    if (op == Op::bit_or) return combine<Op::bit_or>(a, b);
    if (op == Op::bit_xor) return combine<Op::bit_xor>(a, b);
  }
  return op == Op::min || op == Op::all ? combine<Op::min>(a, b) : combine<Op::max>(a, b);
}

template <class W>
DICTCOMM_ELEMENTWISE auto divide(W sum, double denominator) {
  if constexpr (kIsComplex<W>) {
    return W{divide(sum.re, denominator), divide(sum.im, denominator)};
  } else if constexpr (kIsExact<W>) {
    return static_cast<double>(sum) / denominator;
  } else {
    return sum / static_cast<W>(denominator);
  }
}

/// Rounds to T. Every NaN becomes the positive quiet one. An integer is cut, so ask fits() first.
template <class T, class W>
DICTCOMM_ELEMENTWISE T narrow(W wide) {
  if constexpr (kIsComplex<T>) {
    return {narrow<decltype(T::re)>(wide.re), narrow<decltype(T::im)>(wide.im)};
  } else if constexpr (kIsSmallFloat<T>) {
    return T::from_float(static_cast<float>(wide));
  } else if constexpr (std::is_same_v<T, Truth>) {
    return {static_cast<std::uint8_t>(wide)};
  } else if constexpr (kIsExact<T>) {
    return static_cast<T>(wide);
  } else {
    constexpr auto kNan = static_cast<FloatBits<T>>(sizeof(T) == 4 ? 0x7fc00000U : 0x7ff8000000000000U);
    const auto value = static_cast<T>(wide);
    return value != value ? cast_bits<T>(kNan) : value;  // NOLINT(misc-redundant-expression)
  }
}

}  // namespace dictcomm::detail
