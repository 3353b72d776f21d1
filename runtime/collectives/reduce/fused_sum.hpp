#pragma once
#include <cstddef>
#include <span>

#include "base/arithmetic.hpp"

namespace dictcomm::detail {

inline constexpr std::size_t kMaxFusedInputs = 8;

/// Adds 2 to kMaxFusedInputs inputs along the tree, divides and narrows, all in one pass and to the bits of the plain
/// loops. The output may be exactly one of the inputs. It leaves the rest untouched where a sum is not finite, or if
/// there is less than one vector, and returns the number of elements done.
using FusedSum = std::size_t (*)(std::span<const std::byte* const> inputs, std::byte* output, std::size_t count,
                                 double denominator);

/// Null unless this is a sum or mean of f64, f32, f16 or bf16, on a processor with AVX2.
FusedSum fused_sum_for(const Recipe& recipe);

}  // namespace dictcomm::detail
