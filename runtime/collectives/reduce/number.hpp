#pragma once
// Single numbers, which ranks may give in different types.
#include <cstdint>

#include <dictcomm/op.hpp>

#include "base/element.hpp"

namespace dictcomm::detail {

/// One bit for each DType that is an integer or bool.
inline constexpr std::uint32_t kIntegerDTypes = (2U << static_cast<int>(DType::i64)) - 1;

/// The type that holds all the dtypes whose bits are set: floats beat integers, which beat bool, and the wider wins.
DType promote(std::uint32_t dtypes);

/// The type of a reduction's result.
DType result_dtype(Op op, std::uint32_t dtypes);

/// A result before it is rounded to a type.
struct Total {
  bool is_exact;
  Scalar value;
};

/// Rounds once, to one element of `dtype`. An integer dtype needs an exact total that fits.
void write_total(const Total& total, DType dtype, void* element);

}  // namespace dictcomm::detail
