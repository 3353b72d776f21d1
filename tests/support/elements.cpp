#include "tests/support/elements.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace dictcomm::test {
namespace {

// The layout of a floating-point component. f8_e4m3 has no infinity, and its one NaN has every bit set.
struct Layout {
  explicit Layout(const Format& format)
      : fraction_bits(format.fraction_bits),
        lowest_exponent(2 - (1 << (8 * format.bytes - 2 - fraction_bits))),
        has_infinity(format.dtype != DType::f8_e4m3),
        sign(1ULL << (8 * format.bytes - 1)),
        unit(1ULL << fraction_bits),
        past_finite(has_infinity ? sign - unit : sign - 1),
        nan(past_finite | unit / 2) {}

  int fraction_bits, lowest_exponent;
  bool has_infinity;
  std::uint64_t sign, unit, past_finite, nan;
};

Exact decode_float(const Layout& layout, std::uint64_t bits) {
  const std::uint64_t magnitude = bits & (layout.sign - 1);
  const Exact sign = (bits & layout.sign) != 0 ? -1 : 1;
  if (magnitude >= layout.past_finite) {
    return layout.has_infinity && magnitude == layout.past_finite ? sign * kInf : kNan;
  }
  const std::uint64_t binade = std::max<std::uint64_t>(magnitude / layout.unit, 1) - 1;
  return sign * std::ldexp(static_cast<Exact>(magnitude - binade * layout.unit),
                           layout.lowest_exponent + static_cast<int>(binade) - layout.fraction_bits);
}

std::uint64_t encode_float(const Layout& layout, Exact value) {
  if (std::isnan(value)) return layout.nan;
  const std::uint64_t sign = std::signbit(value) ? layout.sign : 0;
  if (value == 0) return sign;
  Exact magnitude = kInf;
  if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), layout.lowest_exponent);
    magnitude = std::nearbyint(std::ldexp(std::fabs(value), layout.fraction_bits - exponent)) +
                static_cast<Exact>(exponent - layout.lowest_exponent) * layout.unit;
  }
  if (magnitude < layout.past_finite) return sign | static_cast<std::uint64_t>(magnitude);
  return layout.has_infinity ? sign | layout.past_finite : layout.nan;
}

}  // namespace

const std::vector<Format>& formats() {
  static const std::vector<Format> kFormats{
      {DType::boolean, Family::boolean, 1},    {DType::u8, Family::unsigned_integer, 1},
      {DType::i8, Family::signed_integer, 1},  {DType::u16, Family::unsigned_integer, 2},
      {DType::i16, Family::signed_integer, 2}, {DType::u32, Family::unsigned_integer, 4},
      {DType::i32, Family::signed_integer, 4}, {DType::u64, Family::unsigned_integer, 8},
      {DType::i64, Family::signed_integer, 8}, {DType::f16, Family::real, 2, 10},
      {DType::bf16, Family::real, 2, 7},       {DType::f32, Family::real, 4, 23},
      {DType::f64, Family::real, 8, 52},       {DType::c64, Family::complex, 4, 23},
      {DType::c128, Family::complex, 8, 52},   {DType::f8_e4m3, Family::real, 1, 3},
      {DType::f8_e5m2, Family::real, 1, 2}};
  return kFormats;
}

const Format& format_of(DType dtype) { return formats().at(static_cast<std::size_t>(dtype)); }

std::size_t component_count(const Tensor& tensor) {
  std::size_t count = format_of(tensor.dtype()).components();
  for (const std::int64_t extent : tensor.shape()) count *= extent;
  return count;
}

std::byte* component_address(const Tensor& tensor, std::size_t index) {
  const Format& format = format_of(tensor.dtype());
  const Strides& strides = tensor.strides();
  auto rest = static_cast<std::int64_t>(index) / format.components();
  auto offset = static_cast<std::int64_t>(index) % format.components();
  for (std::size_t axis = tensor.shape().size(); axis-- > 0; rest /= tensor.shape()[axis]) {
    offset += rest % tensor.shape()[axis] * strides[axis] * format.components();
  }
  return static_cast<std::byte*>(tensor.raw_data()) + offset * format.bytes;
}

Exact component(const Tensor& tensor, std::size_t index) {
  const Format& format = format_of(tensor.dtype());
  std::uint64_t bits = 0;
  std::memcpy(&bits, component_address(tensor, index), format.bytes);
  if (format.floating()) return decode_float(Layout(format), bits);
  const bool negative = format.family == Family::signed_integer && (bits >> (8 * format.bytes - 1)) != 0;
  return static_cast<Exact>(bits) - (negative ? std::ldexp(Exact{1}, 8 * format.bytes) : 0);
}

void set_component(const Tensor& tensor, std::size_t index, Exact value) {
  const Format& format = format_of(tensor.dtype());
  const std::uint64_t bits = format.floating() ? encode_float(Layout(format), value)
                             : value < 0       ? static_cast<std::uint64_t>(static_cast<std::int64_t>(value))
                                               : static_cast<std::uint64_t>(value);
  std::memcpy(component_address(tensor, index), &bits, format.bytes);
}

Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<Exact>& values) {
  Tensor tensor = Tensor::empty(dtype, shape);
  for (std::size_t i = 0, count = component_count(tensor); i < count; ++i) {
    set_component(tensor, i, values.at(i % values.size()));
  }
  return tensor;
}

}  // namespace dictcomm::test
