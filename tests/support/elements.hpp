// Reads and writes tensor elements by arithmetic of its own, so that expected values owe nothing to the library.
#pragma once
#include <cstddef>
#include <limits>
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace dictcomm::test {

/// Holds every value of every real dtype exactly.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

enum class Family { boolean, unsigned_integer, signed_integer, real, complex };

struct Format {
  DType dtype;
  Family family;
  int bytes;              // of one component
  int fraction_bits = 0;  // of a floating-point component

  int components() const { return family == Family::complex ? 2 : 1; }
  bool floating() const { return family >= Family::real; }
};

const std::vector<Format>& formats();
const Format& format_of(DType dtype);

/// A complex element has two components, any other one. They are numbered in row-major order, whatever the strides.
std::size_t component_count(const Tensor& tensor);
std::byte* component_address(const Tensor& tensor, std::size_t index);
Exact component(const Tensor& tensor, std::size_t index);
/// Rounds to nearest, ties to even. Any NaN becomes the positive quiet one.
void set_component(const Tensor& tensor, std::size_t index, Exact value);

/// A contiguous tensor that repeats `values` until it is full.
Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<Exact>& values);

}  // namespace dictcomm::test
