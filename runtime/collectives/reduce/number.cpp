#include "runtime/collectives/reduce/number.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/arithmetic.hpp"

namespace dictcomm::detail {
namespace {

/// Rounds to odd, so that rounding the result again to fewer bits is as good as rounding once.
float sticky_float(double value) {
  const auto rounded = static_cast<float>(value);
  if (!std::isfinite(value) || static_cast<double>(rounded) == value) return rounded;
  const auto bits = std::bit_cast<std::uint32_t>(rounded);
  return std::bit_cast<float>((std::abs(static_cast<double>(rounded)) > std::abs(value) ? bits - 1 : bits) | 1);
}

}  // namespace

DType promote(std::uint32_t dtypes) {
  if (std::has_single_bit(dtypes)) return static_cast<DType>(std::countr_zero(dtypes));
  const auto has = [dtypes](DType dtype) { return (dtypes >> static_cast<int>(dtype) & 1) != 0; };
  if (has(DType::f64)) return DType::f64;
  if (has(DType::f32) || (has(DType::f16) && has(DType::bf16))) return DType::f32;
  if (has(DType::bf16)) return DType::bf16;
  if (has(DType::f16) || (has(DType::f8_e4m3) && has(DType::f8_e5m2))) return DType::f16;
  if (has(DType::f8_e4m3)) return DType::f8_e4m3;
  if (has(DType::f8_e5m2)) return DType::f8_e5m2;
  // Integers are listed by width, each unsigned one just before its signed twin.
  const auto widest = static_cast<DType>(std::bit_width(dtypes) - 1);
  const bool any_signed = has(DType::i8) || has(DType::i16) || has(DType::i32) || has(DType::i64);
  if (!any_signed) return widest;
  if (has(DType::u32) || widest >= DType::u64) return DType::i64;
  if (has(DType::u16) || widest == DType::i32) return DType::i32;
  return has(DType::u8) ? DType::i16 : widest;
}

DType result_dtype(Op op, std::uint32_t dtypes) {
  if (is_logical(op)) return DType::boolean;
  const DType dtype = promote(dtypes);
  if (!is_integral(dtype) || keeps_range(op)) return dtype;
  return op == Op::mean ? DType::f64 : DType::i64;
}

void write_total(const Total& total, DType dtype, void* element) {
  with_element_type(dtype, [&]<class T>(T result) {
    const double real = total.is_exact ? static_cast<double>(total.value.exact) : total.value.real;
    if constexpr (kIsExact<T>) {
      result = narrow<T>(total.value.exact);
    } else if constexpr (kIsSmallFloat<T>) {
      result = narrow<T>(sticky_float(real));
    } else if constexpr (!kIsComplex<T>) {
      result = narrow<T>(real);
    }
    std::memcpy(element, &result, sizeof result);
  });
}

}  // namespace dictcomm::detail
